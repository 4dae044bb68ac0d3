"""`ODEExperiment`: simulate the user's vector field, and assemble a formula along the way."""

from collections.abc import Callable, Mapping, Sequence

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import ArrayLike, Float, PyTree

from jid.formula.expression import Functions
from jid.formula.formula import check_names, parse
from jid.formula.parsing import Vocabulary
from jid.integrate.blocks import Integrator, Place, require_success
from jid.integrate.flow import Field, Flow, initial_state
from jid.integrate.lobatto import LobattoBlock
from jid.integrate.scheme import Scheme
from jid.ode import cells
from jid.ode.sampled import sampled_system, sweep_for
from jid.ode.sampling import Sampling
from jid.ode.statistics import Statistics
from jid.ode.weak_form import WeakForm
from jid.runtime.arrays import changed, interval, is_traced, require_x64, whole_number
from jid.runtime.caching import jit
from jid.runtime.compiling import is_outermost
from jid.runtime.serial import serial, serially
from jid.runtime.vector.primitive import on_each_device, vectorised
from jid.samples import sines
from jid.samples.line import MIN_SAMPLES
from jid.samples.samples import Samples
from jid.solver.system import LinearSystem

MAX_STEPS, MAX_SAMPLES = 2**18, 10_000_000
DEFAULT_SAMPLES = 1_025
_ROUGH_RTOL = 1e-6


class ODEExperiment(eqx.Module):
    """A pure function from an input to the weak form of `formula` along its trajectory.

    Args:
        field: `field(t, state, args)`, as in diffrax. The state is an array or any pytree.
        formula: Written in the `states`, the `signals` and the time `t`. A list of formulas gives
            each equation a dictionary of its own.
        states: A name for each entry of the state. A dict state is matched by key.
        span: The start and end times.
        setup: `setup(input) -> (initial_state, args)`. Without it, the input is the initial state.
        args: Passed to `field` when there is no `setup`.
        signals: Further variables by name, each `signal(t, state, args)`, such as a forcing.
        functions: The caller's own elementwise functions, by the name used in `formula`.
        solver: Any diffrax solver for ODEs; `diffrax.Dopri8()` by default.
        rtol: The integration error to aim for, relative to the size of each state.
        max_steps: A trial that needs more steps than this fails.
        samples: Assemble from this many even samples, as a sensor would take them.
        test_functions: Use exactly this many of the paper's sines.

    Example:
        >>> def spring(t, state, args):
        ...     return [state[1], -4 * state[0]]
        >>> experiment = jid.ODEExperiment(spring, ["dt(x) ~ v", "dt(v) ~ x"], ("x", "v"), (0, 3))
        >>> system = experiment([1.0, 0.0])
        >>> system.terms, np.round(jid.recover(system).coefficients, 6).tolist()
        (('v', 'x'), [[1.0, 0.0], [0.0, -4.0]])
    """

    field: Field
    setup: Callable[[PyTree], tuple[PyTree, PyTree]] | None
    args: PyTree
    signals: dict[str, Field]
    functions: dict[str, Callable[..., Array]]
    span: Float[Array, " 2"]
    scheme: Scheme
    formula: str | tuple[str, ...] = eqx.field(static=True)
    form: WeakForm = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    samples: int | None = eqx.field(static=True)
    test_functions: int | None = eqx.field(static=True)

    # `jax.jit(experiment)` needs a hash, which a module that holds arrays does not have.
    __hash__ = object.__hash__

    def __init__(
        self,
        field: Field,
        formula: str | Sequence[str],
        states: Sequence[str],
        span: tuple[ArrayLike, ArrayLike],
        *,
        setup: Callable[[PyTree], tuple[PyTree, PyTree]] | None = None,
        args: PyTree = None,
        signals: Mapping[str, Field] | None = None,
        functions: Functions | None = None,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float | None = None,
        max_steps: int = MAX_STEPS,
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
        self.field, self.setup = field, setup
        # As arrays, other values of the parameters do not compile anything again.
        self.args = jax.tree.map(lambda v: np.asarray(v) if isinstance(v, float) else v, args)
        self.span = jnp.asarray(span if is_traced(span) else np.array(interval(span)), jnp.float64)
        self.scheme = Scheme(diffrax.Dopri8() if solver is None else solver, rtol)
        parsed = parse(formula, Vocabulary(["t"], names, self.functions))
        self.formula = formula if isinstance(formula, str) else tuple(formula)
        self.form = WeakForm(parsed, tuple(states), self.scheme.implicit)
        self.max_steps = whole_number(max_steps, "max_steps", 1, 10**9)
        self.samples = _optional(samples, "samples", MIN_SAMPLES, MAX_SAMPLES)
        self.test_functions = _optional(test_functions, "test_functions", 1, sines.MAX_COUNT)
        if self.samples and self.rows > self.samples - 2:
            raise ValueError(f"Too few samples: {self.rows} test functions need {self.rows + 2}.")

    @serially()
    def __call__(self, input: PyTree) -> LinearSystem:
        """Returns the `LinearSystem` of this `input`. A run that fails makes it invalid."""
        flow = self.flow(input)
        if self.samples:
            return serial(_sampled)(self, flow, self.samples)
        return serial(_integrated)(self, flow)

    @serially()
    def simulate(self, input: PyTree, samples: int | None = None) -> Samples:
        """Record one trajectory.

        Args:
            input: As for a call of the experiment.
            samples: How many even times; by default the experiment's own number, or 1,025.

        Returns:
            The states and signals as `Samples`. A failure raises an error or, if traced, gives NaN.
        """
        count = _optional(samples, "samples", MIN_SAMPLES, MAX_SAMPLES)
        count = count or self.samples or DEFAULT_SAMPLES
        times, variables, failed = serial(_simulated)(self, self.flow(input), count)
        require_success(failed, self.max_steps)
        return Samples({"t": times}, {name: variables[name] for name in self._names})

    def flow(self, input: PyTree) -> Flow:
        """Returns the initial-value problem that `input` sets up."""
        require_x64()
        start = (input, self.args) if self.setup is None else self.setup(input)
        if not isinstance(start, tuple | list) or len(start) != 2:
            raise TypeError("setup must return a pair: (initial_state, args).")
        state, args = initial_state(start[0]), start[1]
        flow = Flow(self.field, state, args, self.signals, self.functions, self.form.states)
        return flow if is_outermost() else flow.off_mesh()

    @property
    def terms(self) -> tuple[str, ...]:
        """The terms of all the formulas, with `poly` written out."""
        return self.form.formula.terms

    @property
    def rows(self) -> int:
        """How many sines test a trajectory."""
        largest = max(
            (len(columns) for columns, _ in self.form.formula.blocks), default=len(self.terms)
        )
        count = sines.dictionary_count(largest)
        return self.test_functions or min(count, self.samples // 2 if self.samples else count)

    @property
    def _names(self) -> list[str]:
        return [*self.form.states, *self.signals]


def more_accurate(experiment: object) -> ODEExperiment | None:
    """An `ODEExperiment` with no samples and the tightest default tolerance, if that is new."""
    if not isinstance(experiment, ODEExperiment):
        return None
    best = Scheme(diffrax.Kvaerno5() if experiment.scheme.implicit else diffrax.Dopri8(), None)
    if experiment.samples is None and experiment.scheme.rtol <= best.rtol:
        return None
    return changed(experiment, scheme=best, samples=None)


def _optional(value: object, what: str, least: int, most: int) -> int | None:
    return None if value is None else whole_number(value, what, least, most)


@jit
@on_each_device
def _integrated(experiment: ODEExperiment, flow: Flow) -> LinearSystem:
    """The system from integrals taken during the simulation."""
    form = experiment.form
    blank = form.blank_sums(experiment.rows), form.initial_statistics(flow.start)
    # A signal that proves too fast for the lowest sines is integrated again, against swept ones.
    passes = jnp.array([True] if experiment.test_functions else [True, False])
    start = *blank, jnp.asarray(False), jnp.zeros(())
    found, _ = jax.lax.scan(
        lambda x, first: (_pass(experiment, flow, x, first), None), start, passes
    )
    return _system_of(experiment, flow, found)


# The sums of each group, the statistics, whether the run failed, and the sweep of the tests.
_Pass = tuple[list[Array], Statistics, Array, Array]


@vectorised
def _pass(experiment: ODEExperiment, flow: Flow, before: _Pass, first: Array) -> _Pass:
    form, span, (*totals, failed, sweep) = experiment.form, experiment.span, before
    if experiment.test_functions is None:
        unswept = form.tests(stop_gradient(span), experiment.rows, np.zeros(()))
        found = form.integrals(*stop_gradient(before[:2]))
        needed = form.sweep(form.rates(found.weak), found.statistics, unswept)
        sweep = jnp.where(first | failed, 0.0, jnp.minimum(needed, experiment.max_steps / 32))
    sweep = stop_gradient(sweep)
    runs, tests = first | (sweep > 0), form.tests(span, experiment.rows, sweep)
    integrator = Integrator(flow, experiment.scheme, span, experiment.max_steps)
    *new, fails = cells.integrate(integrator, form, tests, runs)
    sums, statistics = jax.tree.map(lambda *pair: jnp.where(runs, *pair), new, totals)
    return sums, statistics, failed | fails, sweep


@vectorised
def _system_of(experiment: ODEExperiment, flow: Flow, found: _Pass) -> LinearSystem:
    form, span, (sums, statistics, failed, sweep) = experiment.form, experiment.span, found
    tests = form.tests(span, experiment.rows, sweep)
    return form.system(form.integrals(sums, statistics), flow, span, tests, ~failed)


@jit
def wavenumber_of(experiment: ODEExperiment, input: PyTree) -> Array:
    """Roughly how many half-waves the fastest state of one trajectory makes; NaN if it fails."""
    last, statistics = survey(experiment, input, max(experiment.scheme.rtol, _ROUGH_RTOL))
    length = experiment.span[1] - experiment.span[0]
    return jnp.where(last.failed, jnp.nan, statistics.wavenumbers(length).max())


@jit
@vectorised
def survey(experiment: ODEExperiment, input: PyTree, rtol: float) -> tuple[Place, Statistics]:
    """Where one trajectory ends, and its sizes and speeds."""
    flow, span = experiment.flow(input), experiment.span
    integrator = Integrator(flow, changed(experiment.scheme, rtol=rtol), span, experiment.max_steps)

    def take(statistics: Statistics, _: Array, block: LobattoBlock, accepted: Array) -> Statistics:
        block = block.or_start(accepted)
        return statistics.add(block.weights, block.states, block.rates)

    last, statistics, _ = integrator.in_stretches(
        1,
        lambda _: span[1],
        (span[1] - span[0]) * cells.BLOCK_PHASE / (np.pi * experiment.rows),
        experiment.form.initial_statistics(flow.start),
        take,
        lambda statistics, _: (statistics, []),
    )
    return last, statistics


@jit
@vectorised
def recorded(experiment: ODEExperiment, flow: Flow, samples: int) -> tuple[Array, Array, Array]:
    """Even times, the states there, and whether the simulation failed; then the states are NaN."""
    span = experiment.span
    times = jnp.linspace(span[0], span[1], samples)
    states, failed = Integrator(flow, experiment.scheme, span, experiment.max_steps).record(times)
    return times, jnp.where(failed, jnp.nan, states), failed


@jit
@on_each_device
def _simulated(
    experiment: ODEExperiment, flow: Flow, samples: int
) -> tuple[Array, dict[str, Array], Array]:
    times, states, failed = recorded(experiment, flow, samples)
    return times, flow.variables(times, states), failed


@jit
@on_each_device
def _sampled(experiment: ODEExperiment, flow: Flow, samples: int) -> LinearSystem:
    form, span, rows = experiment.form, experiment.span, experiment.rows
    states, sampling = recorded(experiment, flow, samples)[1], Sampling(samples, rows, form.order)
    if experiment.test_functions is None:
        needed = sweep_for(form, span, stop_gradient(states), sampling)
        # One sweep for a whole batch keeps the test functions a shared matrix.
        sampling = changed(sampling, sweep=1.0 * eqxi.unvmap_max(needed.astype(int)))
    return sampled_system(form, flow, span, states, sampling)
