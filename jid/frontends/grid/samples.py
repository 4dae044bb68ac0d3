"""`Samples`: from measured values to a `LinearSystem`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jid.base.arrays import require_x64, whole_number
from jid.base.expression import Functions
from jid.base.formula import Formula, expand, parse
from jid.base.parsing import Vocabulary
from jid.base.readings import sensors_among, stated_noise
from jid.base.sines import MAX_COUNT
from jid.base.system import LinearSystem
from jid.frontends.grid.band import choose_tests
from jid.frontends.grid.grid import Grid
from jid.frontends.grid.integration import RULES
from jid.frontends.grid.weak_form import WeakForm

_MOST_CANDIDATE_VARIABLES = 14


class Samples(Grid):
    """Variables measured on a grid: `Samples({"t": t}, {"x": x, "y": y})`.

    Each axis increases, evenly or not. Each variable has one dimension per axis, in the order of
    the axes, or is a single number, which counts as an exact parameter.
    """

    def __init__(self, axes: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
        super().__init__(axes, variables)

    def assemble(
        self,
        formula: str,
        *,
        functions: Functions | None = None,
        noise: Any = None,
        inputs: Sequence[str] = (),
        test_functions: int | Sequence[int] | None = None,
        quadrature: str = "high-order",
    ) -> LinearSystem:
        """The weak form of `formula` on these samples.

        Args:
            functions: The caller's own elementwise JAX functions, by the name used in `formula`.
            noise: The standard deviation of the measurement noise: one for all variables, or a dict
                by name. Whatever is not stated is estimated from the samples.
            inputs: Variables that were set, not measured. One number for `noise` spares them.
            test_functions: Use exactly this many of the paper's sines, along each axis.
            quadrature: "high-order", or "simpson" as in the paper.
        """
        require_x64()
        functions = dict(functions or {})
        parsed = parse(formula, Vocabulary(self.axis_names, self.variable_names, functions))
        if quadrature not in RULES:
            raise ValueError(f"quadrature must be one of {', '.join(RULES)}, not {quadrature!r}.")
        if any(axis.ndim != 1 for axis in self.coordinates):
            raise ValueError("These Samples are a batch: call assemble under jax.vmap.")
        sensors = sensors_among(self.variable_names, inputs, self.variable_names)
        stated = stated_noise(noise, self.variables, sensors)
        grid = self._used_by(parsed)
        tests, wavenumbers = choose_tests(grid, parsed, self._counts(test_functions))
        rule = RULES[quadrature]
        return WeakForm(
            grid, parsed, functions, tests, wavenumbers, rule, stated, inputs
        ).assemble()

    def scrambled(self) -> "Samples":
        """Unrelated smooth functions in the range of each variable: only identities hold there."""
        random = np.random.default_rng(0)
        coordinates = [np.asarray(axis, dtype=float) for axis in self.coordinates]
        mesh = np.meshgrid(*((c - c[0]) / np.ptp(c) for c in coordinates), indexing="ij")
        cycles = np.minimum(np.array(self.shape) / 30, 6)

        def like(values: np.ndarray) -> np.ndarray:
            if values.ndim == 0:
                return values
            waves = random.uniform(-2 * np.pi, 2 * np.pi, (12, len(mesh))) * cycles
            phases = np.tensordot(waves, mesh, 1).T + random.uniform(0, 2 * np.pi, 12)
            field = np.sin(phases).sum(axis=-1).T
            size = max(np.ptp(values), np.abs(values).max() / 2) or 1.0
            return values.min() + size * (field - field.min()) / np.ptp(field)

        return Samples(
            self.axes, {n: like(np.asarray(v, float)) for n, v in self.variables.items()}
        )

    def candidates(self) -> list[str]:
        """Monomials, sines and spatial derivatives of the variables, simplest first."""
        names = [name for name, values in self.variables.items() if values.ndim]
        if not 0 < len(names) <= _MOST_CANDIDATE_VARIABLES:
            return ["1", *names]
        degree = 3 if len(names) <= 6 else 2
        space = [axis for axis in self.axis_names if axis != "t" and len(self.shape) > 1]
        shapes = ["d{a}({v})", "d{a}({v}, 2)", "d{a}({v}^2)", "d{a}({v}, 3)", "d{a}({v}, 4)"]
        return [
            *expand(f"poly({', '.join(names)}, degree={degree})"),
            *(shape.format(a=axis, v=name) for shape in shapes for axis in space for name in names),
            *(f"{function}({name})" for function in ("sin", "cos") for name in names),
        ]

    def _used_by(self, formula: Formula) -> Grid:
        """Only the variables that the formula names: the others must not steer the tests."""
        names = [name for name in self.variable_names if name in formula.names]
        with jax.ensure_compile_time_eval():
            axes = {name: axis.astype(jnp.float64) for name, axis in self.axes.items()}
        return Grid(axes, {name: self.variables[name] for name in names or self.variable_names})

    def _counts(self, requested: int | Sequence[int] | None) -> list[int] | None:
        if requested is None:
            return None
        counts = (
            list(requested) if isinstance(requested, Sequence) else [requested] * len(self.shape)
        )
        if len(counts) != len(self.shape):
            raise ValueError(f"test_functions needs one count, or {len(self.shape)}: one per axis.")
        counts = [whole_number(count, "test_functions", 1, MAX_COUNT) for count in counts]
        for name, samples, count in zip(self.axis_names, self.shape, counts, strict=True):
            if count > samples - 2:
                raise ValueError(
                    f"Too few samples: {count} test functions need {count + 2} along {name!r}, "
                    f"which has {samples}."
                )
        whole_number(math.prod(counts), "The product of test_functions", 1, 100_000)
        return counts
