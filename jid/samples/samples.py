"""`Samples`: from measured values to a `LinearSystem`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jid.formula.expression import Derivative, Functions, Name, UserFunctions, nodes
from jid.formula.formula import Formula, expand, parse
from jid.formula.parsing import Vocabulary
from jid.runtime.arrays import is_traced, nonnegative, require_finite, require_x64, whole_number
from jid.runtime.compiling import is_outermost
from jid.samples.compact.assembly import compact_runs
from jid.samples.grid.band import choose_tests
from jid.samples.grid.grid import Grid
from jid.samples.grid.integration import RULES
from jid.samples.grid.weak_form import WeakForm
from jid.samples.line import Line, gaps
from jid.samples.sines import MAX_COUNT
from jid.samples.smoothing import smoothing_stride
from jid.samples.switching import is_staircase, is_switched
from jid.solver.sensors import sensors_among, stated_noise
from jid.solver.system import LinearSystem, stack

_MOST_CANDIDATE_VARIABLES = 14
# Past these, compact tests are far cheaper than sines, for which each length compiles anew.
_MOST_SINE_SAMPLES, _MOST_SINE_RUNS = 1 << 17, 4
_LEAST_SINE_SAMPLES = 32
_SCRAMBLED_POINTS = 100_000


class Samples(Grid):
    """Variables measured on a grid: `Samples({"t": t}, {"x": x, "y": y})`.

    Each axis increases, evenly or not. Each variable has one dimension per axis, in the order of
    the axes, or is a single number, which counts as an exact parameter. Along a single axis, NaN
    marks a missing value.
    """

    def __init__(self, axes: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
        super().__init__(axes, variables)

    @classmethod
    def from_channels(cls, channels: Mapping[str, tuple[Any, Any]], axis: str = "t") -> "Samples":
        """Variables on clocks of their own: `{"x": (times, values), "y": (times, values)}`."""
        if not isinstance(channels, Mapping) or {len(pair) for pair in channels.values()} != {2}:
            raise TypeError('from_channels takes a dict such as {"x": (times, values)}.')
        each = {n: Grid({axis: t}, {n: values}) for n, (t, values) in channels.items()}
        times = np.unique(np.concatenate([grid.coordinates[0] for grid in each.values()]))
        variables = {}
        for name, grid in each.items():
            variables[name] = np.full(len(times), np.nan, grid.values[0].dtype)
            variables[name][np.searchsorted(times, grid.coordinates[0])] = grid.values[0]
        return cls({axis: times}, variables)

    def assemble(self, formula: str, **options: Any) -> LinearSystem:
        """The weak form of `formula` on these samples. `assemble_runs` lists the options."""
        return self.assemble_runs([self], formula, **options)

    @classmethod
    def assemble_runs(
        cls,
        runs: Sequence["Samples"],
        formula: str,
        *,
        functions: Functions | None = None,
        noise: Any = None,
        inputs: Sequence[str] = (),
        test_functions: int | Sequence[int] | str | None = None,
        quadrature: str = "high-order",
        tolerance: float = 0.0,
    ) -> LinearSystem:
        """The weak form of `formula` on several runs, as one system.

        Args:
            functions: The caller's own elementwise JAX functions, by the name used in `formula`.
            noise: The standard deviation of the measurement noise: one for all variables, or a dict
                by name. Whatever is not stated is estimated from the samples.
            inputs: Variables that were set, not measured. One number for `noise` spares them.
            test_functions: "sines", "compact", or exactly this many sines along each axis.
            quadrature: For sines: "high-order", or "simpson" as in the paper.
            tolerance: A relative residual that is no misfit, for data from a coarse solver.
        """
        allowed = nonnegative(tolerance, "tolerance")
        system = cls._assembled(runs, formula, functions, noise, inputs, test_functions, quadrature)
        if not is_traced(allowed) and not allowed:
            return system
        errors = system.uncertainty
        raised = jnp.maximum(errors.allowance, allowed), jnp.maximum(errors.bias, allowed)
        return eqx.tree_at(lambda s: (s.uncertainty.allowance, s.uncertainty.bias), system, raised)

    @staticmethod
    def _assembled(
        runs: Sequence["Samples"],
        formula: str,
        functions: Functions | None,
        noise: Any,
        inputs: Sequence[str],
        test_functions: Any,
        quadrature: str,
    ) -> LinearSystem:
        if quadrature not in RULES:
            raise ValueError(f"quadrature must be one of {', '.join(RULES)}, not {quadrature!r}.")
        parsed, stated = _read(runs, formula, functions, noise, inputs)
        groups = compact_runs(runs, parsed, UserFunctions(functions), stated, inputs)

        def on_sines(counts: Any) -> list[WeakForm]:
            options = functions, inputs, counts, quadrature
            return [
                run._on_sines(parsed, own, *options) for run, own in zip(runs, stated, strict=True)
            ]

        # A function may close over a traced parameter, where no one can see it.
        traced = is_traced((runs, noise)) or bool(functions and not is_outermost())
        if test_functions == "compact":
            if traced:
                raise TypeError("Compact tests need known values; under jit, only sines serve.")
        elif traced or test_functions is not None or quadrature != "high-order":
            forms = on_sines(None if test_functions == "sines" else test_functions)
            return stack([form.assemble() for form in forms])
        elif len(runs) <= _MOST_SINE_RUNS and all(run._suits_sines(parsed, inputs) for run in runs):
            forms = on_sines(None)
            tests = [form.tests[0] for form in forms]
            # The sines follow the variables' band, but a second derivative's may be far wider.
            narrow = parsed.orders[0] > 1 and groups[0].wavenumber() > sum(t.count for t in tests)
            if not narrow and not any(each.sweep for each in tests):
                return stack([form.assemble() for form in forms])
        with jax.core.eval_context():
            return stack([group.system({}, {}) for group in groups])

    @classmethod
    def columns(cls, runs: Sequence["Samples"], formula: str, **options: Any) -> np.ndarray:
        functions = options.get("functions")
        parsed, stated = _read(runs, formula, functions, None, ())
        groups = compact_runs(runs, parsed, UserFunctions(functions), stated, ())
        return np.concatenate([group.columns({}) for group in groups])

    def scrambled(self) -> "Samples":
        """Unrelated smooth functions in the range of each variable: only identities hold there."""
        random, count = (
            np.random.default_rng(0),
            min(int(_SCRAMBLED_POINTS ** (1 / len(self.shape))), 1_000),
        )
        axes = {
            name: np.linspace(axis[0], axis[-1], count)
            for name, axis in jax.device_get(self.axes).items()
        }
        mesh = np.meshgrid(*[np.linspace(0, 1, count)] * len(axes), indexing="ij")

        def like(values: np.ndarray) -> np.ndarray:
            if values.ndim == 0:
                return values
            waves = random.uniform(-2 * np.pi, 2 * np.pi, (12, len(mesh))) * min(count / 60, 6)
            phases = np.tensordot(waves, mesh, 1).T + random.uniform(0, 2 * np.pi, 12)
            field = np.sin(phases).sum(axis=-1).T
            low, high = np.nan_to_num([np.fmin.reduce(values, None), np.fmax.reduce(values, None)])
            size = max(high - low, abs(low) / 2, abs(high) / 2) or 1.0
            return low + size * (field - field.min()) / np.ptp(field)

        variables = {name: like(np.asarray(v, float)) for name, v in self.variables.items()}
        return Samples({name: axes[name] for name in self.axis_names}, variables)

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

    def _suits_sines(self, formula: Formula, inputs: Sequence[str]) -> bool:
        """Whether this is one unbroken, fairly even series, with no switch or noisy inner slope."""
        if len(self.shape) > 1 or not _LEAST_SINE_SAMPLES <= self.shape[0] <= _MOST_SINE_SAMPLES:
            return False
        times = np.asarray(self.coordinates[0], float)
        used = (name for name in formula.names if name in self.variable_names)
        series = {n: np.asarray(self.variables[n], float) for n in used if self.variables[n].ndim}
        broken = (
            np.isnan(v).any() or is_staircase(v) or is_switched(v, n in inputs)
            for n, v in series.items()
        )
        if gaps(times).size or any(broken):
            return False
        line = Line(times, np.array([len(times)]))
        inner = [
            n
            for piece in formula.pieces
            for n in nodes(piece.integrand)
            if isinstance(n, Derivative)
        ]
        names = {node.name for each in inner for node in nodes(each) if isinstance(node, Name)}
        return not line.erratic and not any(
            smoothing_stride(line, series[n]) for n in names & set(series)
        )

    def _on_sines(
        self,
        formula: Formula,
        stated: Mapping[str, Any],
        functions: Functions | None,
        inputs: Sequence[str],
        counts: Any,
        quadrature: str,
    ) -> WeakForm:
        # Variables that the formula does not name must not steer the tests.
        names = [name for name in self.variable_names if name in formula.names]
        with jax.ensure_compile_time_eval():
            axes = {name: axis.astype(jnp.float64) for name, axis in self.axes.items()}
        grid = Grid(axes, {name: self.variables[name] for name in names or self.variable_names})
        for name in names:
            require_finite(grid.variables[name], f"For sines as tests, {name!r}")
        tests, wavenumbers = choose_tests(grid, formula, self._counts(counts))
        rule = RULES[quadrature]
        return WeakForm(grid, formula, functions or {}, tests, wavenumbers, rule, stated, inputs)

    def _counts(self, requested: Any) -> list[int] | None:
        if requested is None:
            return None
        counts = (
            list(requested)
            if isinstance(requested, list | tuple)
            else [requested] * len(self.shape)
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


def _read(
    runs: Sequence[Samples],
    formula: str,
    functions: Functions | None,
    noise: Any,
    inputs: Sequence[str],
) -> tuple[Formula, list[dict[str, Any]]]:
    """The parsed formula, which every run must be able to supply, and each run's stated noise."""
    require_x64()
    if any(axis.ndim != 1 for run in runs for axis in run.coordinates):
        raise ValueError("These Samples are a batch: call assemble under jax.vmap.")
    if len({run.axis_names for run in runs}) > 1:
        raise ValueError("All runs must have the same axes, in the same order.")
    layouts = dict.fromkeys(run.variable_names for run in runs)
    words = [Vocabulary(runs[0].axis_names, names, functions or ()) for names in layouts]
    parsed, *_ = (parse(formula, vocabulary) for vocabulary in words)
    sensors = [sensors_among(run.variable_names, inputs, run.variable_names) for run in runs]
    pairs = zip(runs, sensors, strict=True)
    return parsed, [stated_noise(noise, run.variables, names) for run, names in pairs]
