"""`assemble`: the weak form of a formula on measured data of any kind."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jid.fem.nodal import NodalFields
from jid.formula.expression import Functions
from jid.samples.assembly import record_of, requested, system_of
from jid.samples.known import known_columns, known_jumps, known_plan
from jid.samples.plan import Plan
from jid.samples.samples import Samples
from jid.solver.noise import NoiseOption
from jid.solver.system import LinearSystem, stack

Run = Samples | NodalFields


def runs_of(data: Run | Sequence[Run], caller: str) -> list[Run]:
    runs = list(data) if isinstance(data, Sequence) else [data]
    if not runs or len(set(map(type, runs))) > 1 or not isinstance(runs[0], Run):
        raise TypeError(
            f"{caller} needs jid.Samples(axes, variables) or jid.NodalFields, or a list of them."
        )
    return runs


def sampled(runs: Sequence[Run]) -> list[Samples]:
    """All the runs, or none if they lie on a mesh."""
    return [run for run in runs if isinstance(run, Samples)]


def check_options(inputs: object, functions: object) -> None:
    if not isinstance(inputs, Iterable):
        raise TypeError(f"inputs is a list of variables' names, not {inputs!r}.")
    named = {} if functions is None else functions
    if not isinstance(named, Mapping) or not all(map(callable, named.values())):
        raise TypeError("functions maps names to functions, as in {'f': jnp.tanh}.")


def assemble(
    data: Run | Sequence[Run],
    formula: str | Sequence[str],
    *,
    functions: Functions | None = None,
    noise: NoiseOption = None,
    inputs: Sequence[str] = (),
    tolerance: float | None = None,
    test_functions: int | Sequence[int] | str | None = None,
    quadrature: str | None = None,
    test: str | None = None,
    plan: Plan | None = None,
) -> LinearSystem:
    """The weak form of a formula on measured data. It works under `jit`, `vmap` and `grad`.

    Args:
        data: `Samples` or `NodalFields`, or a list of runs of one kind.
        formula: `"targets ~ terms"`, or a list of such formulas, each with terms of its own.
        functions: Your own elementwise JAX functions, by the name used in the formula.
        noise: The measurement noise: a standard deviation, a share of the reading such as "2%", or
            a dict of those by name. For `Samples`, whatever has no stated size is estimated, as it
            is under "constant" and "proportional".
        inputs: Variables that were set, not measured. A `noise` that is no dict spares them.
        tolerance: A relative residual that is no misfit, for data from a coarse solver.
        test_functions: "sines", "compact", or exactly this many sines along each axis.
        quadrature: For sines: "high-order", or "simpson" as in the paper.
        test: For `NodalFields`, the field whose basis is tested against.
        plan: The choices that `jid.plan` made on a known record like this one.

    Returns:
        A `LinearSystem`, which also says how wrong its entries may be.

    Example:
        >>> t = np.linspace(0.0, 5.0, 200)
        >>> system = jid.assemble(jid.Samples({"t": t}, {"x": np.exp(-t)}), "dt(x) ~ x + x^2")
        >>> system.G.shape, np.allclose(jid.recover(system).coefficients[:, 0], [-1, 0])
        ((50, 2), True)
    """
    runs = runs_of(data, "assemble")
    check_options(inputs, functions)
    if meshes := [run for run in runs if isinstance(run, NodalFields)]:
        _refuse("NodalFields", test_functions=test_functions, quadrature=quadrature, plan=plan)
        on_mesh = functools.partial(
            NodalFields.assemble,
            functions=functions,
            noise=noise,
            inputs=inputs,
            tolerance=tolerance,
        )
        return stack([on_mesh(run, formula, test=test) for run in meshes])
    _refuse("Samples", test=test)
    grids = sampled(runs)
    if plan is None:
        plan = requested(test_functions, quadrature, len(grids[0].shape))
    elif isinstance(plan, Plan):
        _refuse("a call with a plan", test_functions=test_functions, quadrature=quadrature)
    else:
        raise TypeError("plan must be the result of jid.plan.")
    return system_of(record_of(grids, formula, plan, functions, noise, inputs, tolerance))


def plan(
    data: Samples | Sequence[Samples],
    formula: str | Sequence[str],
    *,
    functions: Functions | None = None,
    noise: NoiseOption = None,
    inputs: Sequence[str] = (),
    test_functions: int | Sequence[int] | str | None = None,
    quadrature: str | None = None,
) -> Plan:
    """Make assembly's choices once, on known values, so that traced code can follow them.

    Traced code needs this to see held inputs, repeated values and noise under an inner derivative.
    With a plan it also compiles faster, and a batch shares its test functions.

    Args:
        data, formula, functions, noise, inputs, test_functions, quadrature: As in `assemble`.

    Returns:
        A `Plan`. One made from a record with no gap or missing value serves only such records.

    Example:
        >>> t = np.linspace(0.0, 5.0, 200)
        >>> chosen = jid.plan(jid.Samples({"t": t}, {"x": np.exp(-t)}), "dt(x) ~ x")
        >>> def rate(x):
        ...     system = jid.assemble(jid.Samples({"t": t}, {"x": x}), "dt(x) ~ x", plan=chosen)
        ...     return jid.recover(system).coefficients[0, 0]
        >>> round(float(jax.jit(rate)(np.exp(-2 * t))), 9)
        -2.0
    """
    runs = sampled(runs_of(data, "plan"))
    check_options(inputs, functions)
    if not runs:
        raise TypeError("Only Samples need a plan.")
    wanted = requested(test_functions, quadrature, len(runs[0].shape))
    record = record_of(runs, formula, wanted, functions, noise, inputs)
    if record.traced:
        raise TypeError("plan needs known values: call it outside jit, and pass the result in.")
    return known_plan(record)


def columns(
    runs: Sequence[Run],
    formula: str,
    *,
    functions: Functions | None = None,
    test: str | None = None,
) -> np.ndarray:
    """[G | b] of known runs, without the cost of its error model."""
    if grids := sampled(runs):
        return known_columns(record_of(grids, formula, Plan("compact"), functions))
    system = assemble(runs, formula, functions=functions, test=test)
    return np.column_stack([system.G, system.b])


def jumps(
    runs: Sequence[Run], formula: str, functions: Functions | None, inputs: Sequence[str] = ()
) -> list[dict[str, np.ndarray]]:
    """For each known run, the times at which assembly cuts it, by the variable that jumps."""
    grids = sampled(runs)
    if not grids or len(grids[0].shape) > 1:
        return [{} for _ in runs]
    return known_jumps(record_of(grids, formula, Plan("compact"), functions, inputs=inputs))


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise TypeError(f"The option {name} does not apply to {kind}.")
