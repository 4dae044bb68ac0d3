"""`assemble`: the weak form of a formula on measured data of any kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jid.fem.nodal import NodalFields
from jid.formula.expression import Functions
from jid.samples.samples import Samples
from jid.solver.system import LinearSystem, stack

Run = Samples | NodalFields


def runs_of(data: Run | Sequence[Run], caller: str) -> list[Any]:
    runs: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if not runs or len(set(map(type, runs))) > 1 or not isinstance(runs[0], Run):
        raise TypeError(
            f"{caller} needs jid.Samples(axes, variables) or jid.NodalFields, or a list of them."
        )
    return runs


def assemble(
    data: Run | Sequence[Run],
    formula: str | Sequence[str],
    *,
    functions: Functions | None = None,
    noise: Any = None,
    inputs: Sequence[str] = (),
    tolerance: float | None = None,
    test_functions: int | Sequence[int] | str | None = None,
    quadrature: str | None = None,
    test: str | None = None,
) -> LinearSystem:
    """The weak form of `formula` on one run, or on several stacked."""
    runs = runs_of(data, "assemble")
    shared: dict[str, Any] = {"functions": functions, "noise": noise, "inputs": inputs}
    if isinstance(runs[0], NodalFields):
        _refuse("NodalFields", test_functions=test_functions, quadrature=quadrature)
        return stack([r.assemble(formula, test=test, tolerance=tolerance, **shared) for r in runs])
    _refuse("Samples", test=test)
    return Samples.assemble_runs(
        runs,
        formula,
        test_functions=test_functions,
        quadrature=quadrature or "high-order",
        tolerance=tolerance or 0.0,
        **shared,
    )


def columns(
    runs: Sequence[Any],
    formula: str,
    *,
    functions: Functions | None = None,
    test: str | None = None,
) -> np.ndarray:
    """[G | b] of known runs, without the cost of its error model."""
    if isinstance(runs[0], Samples):
        return Samples.columns(runs, formula, functions=functions)
    system = assemble(runs, formula, functions=functions, test=test)
    return np.column_stack([system.G, system.b])


def _refuse(kind: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise TypeError(f"The option {name} does not apply to {kind}.")
