"""`ODEExperiment`: simulate the user's vector field, and assemble a formula along the way."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import ArrayLike, Float, PyTree

from jid.formula.expression import Functions, Name
from jid.formula.formula import check_names, parse
from jid.formula.parsing import Vocabulary
from jid.ode.adaptive import Integrator
from jid.ode.flow import Field, Flow, initial_state
from jid.ode.lobatto import Block
from jid.ode.planning import plan
from jid.ode.scheme import Scheme
from jid.ode.tally import Ledger, Tally
from jid.runtime.arrays import interval, is_traced, require_x64, whole_number
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.devices import Devices
from jid.samples import sines
from jid.samples.line import MIN_SAMPLES
from jid.samples.samples import Samples
from jid.solver.experiment import Stage
from jid.solver.system import LinearSystem

Module = TypeVar("Module", bound=eqx.Module)

_SEARCH_RTOL = 1e-7
MAX_SAMPLES = 10_000_000
_LEAST_DEFAULT_SAMPLES = 1_024
_SAMPLES_PER_WAVENUMBER = 16
_MOST_NOISY_ROWS = 1_024
# The phase that the fastest test function may turn through in one block.
_BLOCK_PHASE = 3.0


class ODEExperiment(eqx.Module):
    """A pure function from an input to the weak form of `formula` along its trajectory.

    Args:
        field: `field(t, state, args)`, as in diffrax. The state is an array or any pytree.
        formula: Written in the `states`, the `signals` and the time `t`.
        states: A name for each entry of the state. A dict state is matched by key.
        span: The start and end times.
        setup: `setup(input) -> (initial_state, args)`. Without it, the input is the initial state.
        args: Passed to `field` when there is no `setup`.
        signals: Further variables by name, each `signal(t, state, args)`, such as a forcing.
        functions: The caller's own elementwise functions, by the name used in `formula`.
        solver: Any diffrax solver for ODEs; `diffrax.Dopri8()` by default.
        rtol: The integration error to aim for, relative to the size of each state.
        max_steps: A trial that needs more steps than this fails.
        samples: Assemble from this many even samples, as from a real record.
        test_functions: Use exactly this many of the paper's sines.
    """

    field: Field
    setup: Callable[[PyTree], tuple[PyTree, PyTree]] | None
    args: PyTree
    signals: dict[str, Field]
    functions: dict[str, Callable[..., Array]]
    span: Float[Array, " 2"]
    scheme: Scheme
    formula: str = eqx.field(static=True)
    ledger: Ledger = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    samples: int | None = eqx.field(static=True)
    test_functions: int | None = eqx.field(static=True)

    # `jax.jit(experiment)` needs a hash, which a module that holds arrays does not have.
    __hash__ = object.__hash__

    def __init__(
        self,
        field: Field,
        formula: str,
        states: Sequence[str],
        span: tuple[ArrayLike, ArrayLike],
        *,
        setup: Callable[[PyTree], tuple[PyTree, PyTree]] | None = None,
        args: PyTree = None,
        signals: Mapping[str, Field] | None = None,
        functions: Functions | None = None,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float | None = None,
        max_steps: int = 2**18,
        samples: int | None = None,
        test_functions: int | None = None,
    ) -> None:
        require_x64()
        self.signals, self.functions = dict(signals or {}), dict(functions or {})
        if not all(map(callable, [field, setup or field, *self.signals.values()])):
            raise TypeError("field and each signal must be a function of (t, state, args).")
        if setup is not None and args is not None:
            raise ValueError("Give args or setup, not both: setup(input) returns (state, args).")
        if isinstance(states, str) or len(states) == 0:
            raise ValueError('states must be a sequence of names, such as ("x", "y").')
        names = [*states, *self.signals]
        check_names(["t", *names])
        self.field, self.setup, self.formula = field, setup, formula
        # As arrays, other values of the parameters do not compile anything again.
        self.args = jax.tree.map(lambda v: np.asarray(v) if isinstance(v, float) else v, args)
        self.span = jnp.asarray(span if is_traced(span) else np.array(interval(span)), jnp.float64)
        self.scheme = Scheme(diffrax.Dopri8() if solver is None else solver, rtol)
        self.ledger = Ledger(
            parse(formula, Vocabulary(["t"], names, self.functions)), tuple(states)
        )
        self.max_steps = whole_number(max_steps, "max_steps", 1, 10**9)
        self.samples = _optional(samples, "samples", MIN_SAMPLES, MAX_SAMPLES)
        self.test_functions = _optional(test_functions, "test_functions", 1, sines.MAX_COUNT)

    def __call__(self, input: PyTree) -> LinearSystem:
        flow = self.flow(input)
        return (
            _integrated(self, flow)[0]
            if self.samples is None
            else _sampled(self, flow, self.samples)
        )

    def simulate(self, input: PyTree, samples: int | None = None) -> Samples:
        """The states and signals at even times. Outside `jit`, a failed run raises an error."""
        count = _optional(samples, "samples", MIN_SAMPLES, MAX_SAMPLES)
        count = count or self.samples or _LEAST_DEFAULT_SAMPLES + 1
        times, variables, failed = _recorded(self, self.flow(input), count)
        if not is_traced(failed) and failed:
            raise RuntimeError(
                "The simulation failed: the state blew up, or it needs more than "
                f"max_steps={self.max_steps:,} (if it is stiff, try solver=diffrax.Kvaerno5())."
            )
        return Samples({"t": times}, {name: variables[name] for name in self._names})

    def flow(self, input: PyTree) -> Flow:
        require_x64()
        start = (input, self.args) if self.setup is None else self.setup(input)
        if not isinstance(start, tuple | list) or len(start) != 2:
            raise TypeError("setup must return a pair: (initial_state, args).")
        state, args = initial_state(start[0]), start[1]
        return Flow(self.field, state, args, self.signals, self.functions, self.ledger.states)

    def stages(
        self, pilot: PyTree, lanes: int | None, devices: Devices, trials: int
    ) -> list[Stage]:
        return plan(self, pilot, lanes, devices, trials)

    def sampled(self, pilot: PyTree) -> "ODEExperiment":
        """With enough samples and sines for the typical trajectory of the `pilot` inputs."""
        if self.samples and self.test_functions:
            return self
        found = np.asarray(_wavenumbers(self, jax.tree.map(lambda leaf: leaf[:8], pilot)))
        wavenumber = np.median(found[np.isfinite(found)]) if np.isfinite(found).any() else 1.0
        needed = max(_SAMPLES_PER_WAVENUMBER * wavenumber, _LEAST_DEFAULT_SAMPLES)
        samples = self.samples or 2 ** math.ceil(math.log2(needed)) + 1
        # Noise averages out only over the rows that hold signal, so a fast signal gets them all.
        rows = min(int(sines.reach_for(jnp.array([wavenumber]))), samples // 2, _MOST_NOISY_ROWS)
        count = self.test_functions or (rows if rows > self.rows else None)
        return _changed(self, samples=samples, test_functions=count)

    def for_search(self, start: PyTree, measured: bool) -> "ODEExperiment":
        wanted = measured and self.samples is None
        chosen = self.sampled(jax.tree.map(lambda leaf: leaf[None], start)) if wanted else self
        rtol = max(self.scheme.rtol, _SEARCH_RTOL)
        return _changed(chosen, scheme=_changed(self.scheme, rtol=rtol, reverse_only=True))

    @property
    def terms(self) -> tuple[str, ...]:
        return self.ledger.formula.terms

    @property
    def rows(self) -> int:
        return self.test_functions or sines.dictionary_count(len(self.terms))

    @property
    def _names(self) -> list[str]:
        return [*self.ledger.states, *self.signals]


def _changed(module: Module, **settings: Any) -> Module:
    """A copy with other static fields, which `equinox.tree_at` does not reach."""
    changed = copy.copy(module)
    vars(changed).update(settings)
    return changed


def _optional(value: Any, what: str, least: int, most: int) -> int | None:
    return None if value is None else whole_number(value, what, least, most)


@eqx.filter_jit
def _integrated(experiment: ODEExperiment, flow: Flow) -> tuple[LinearSystem, Array]:
    """The system from integrals taken during the simulation, and the signal's wavenumber."""
    ledger, span = experiment.ledger, experiment.span
    integrator = Integrator(flow, experiment.scheme, span, experiment.max_steps)
    wanted = span[0] + (span[1] - span[0]) * ledger.fractions
    blank = Tally(
        jnp.zeros((experiment.rows, len(ledger.pieces))), ledger.survey(stop_gradient(flow.start))
    )

    def sweep_once(carry: tuple[Any, ...], first: Array) -> tuple[tuple[Any, ...], None]:
        before, failed, sweep = carry
        if experiment.test_functions is None:
            unswept = ledger.tests(span, experiment.rows, jnp.zeros(()))
            needed = ledger.sweep(stop_gradient(before), unswept)
            sweep = jnp.where(first | failed, 0.0, jnp.minimum(needed, experiment.max_steps / 32))
        tests = ledger.tests(span, experiment.rows, sweep)

        def add(tally: Tally, block: Block) -> Tally:
            values = jax.vmap(lambda t, y: jnp.stack(flow.values(ledger.integrands, t, y)))
            columns = block.weights[:, None] * values(block.times, block.states)
            integrals = tally.integrals + sum(
                tested @ (columns * (ledger.orders == order))
                for order, tested in enumerate(tests.tested(block.times - span[0]))
            )
            block = stop_gradient(block)
            survey = tally.survey.add(block.weights, block.states, block.rates)
            return Tally(integrals, survey.snap(wanted, block.times, block.states))

        runs = first | (sweep > 0)
        end, longest = jnp.where(runs, span[1], span[0]), _BLOCK_PHASE / tests.rates.max()
        position, tally = integrator.advance(integrator.start(), end, longest, blank, add)
        tally = jax.tree.map(lambda new, old: jnp.where(runs, new, old), tally, before)
        return (tally, failed | position.failed, sweep), None

    # A signal that proves too fast for the lowest sines is integrated again, against swept ones.
    passes = jnp.array([True] if experiment.test_functions else [True, False])
    (tally, failed, sweep), _ = jax.lax.scan(
        sweep_once, (blank, jnp.asarray(False), jnp.zeros(())), passes
    )
    tests = ledger.tests(span, experiment.rows, sweep)
    wavenumber = jnp.where(failed, jnp.nan, tally.survey.wavenumbers(tests.length).max())
    return ledger.system(tally, flow, span, tests, ~failed), stop_gradient(wavenumber)


@fast_compile_jit
def _wavenumbers(experiment: ODEExperiment, inputs: PyTree) -> Array:
    return jax.vmap(lambda input: _integrated(experiment, experiment.flow(input))[1])(inputs)


@eqx.filter_jit
def _recorded(
    experiment: ODEExperiment, flow: Flow, samples: int
) -> tuple[Array, dict[str, Array], Array]:
    span = experiment.span
    times = jnp.linspace(span[0], span[1], samples)
    states, failed = Integrator(flow, experiment.scheme, span, experiment.max_steps).record(times)
    names = [*flow.states, *flow.signals]
    values = jax.vmap(lambda t, y: flow.values(list(map(Name, names)), t, y))(times, states)
    variables = [jnp.where(failed, jnp.nan, variable) for variable in values]
    return times, dict(zip(names, variables, strict=True)), failed


@eqx.filter_jit
def _sampled(experiment: ODEExperiment, flow: Flow, samples: int) -> LinearSystem:
    times, variables, _ = _recorded(experiment, flow, samples)
    return Samples({"t": times}, variables).assemble(
        experiment.formula,
        functions=experiment.functions,
        inputs=list(experiment.signals),
        test_functions=experiment.test_functions,
    )
