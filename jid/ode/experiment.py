"""`ODEExperiment`: simulate the user's vector field, and assemble a formula along the way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
from jid.ode.adaptive import Integrator, require_success
from jid.ode.flow import Field, Flow, initial_state
from jid.ode.lobatto import Block
from jid.ode.scheme import Scheme
from jid.ode.weak_form import Integrals, WeakForm
from jid.runtime.arrays import changed, interval, is_traced, require_x64, whole_number
from jid.samples import sines
from jid.samples.assembly import record_of, requested, system_of
from jid.samples.line import MIN_SAMPLES
from jid.samples.samples import Samples
from jid.solver.system import LinearSystem

MAX_STEPS, MAX_SAMPLES = 2**18, 10_000_000
DEFAULT_SAMPLES = 1_025
# The phase that the fastest test function may turn through in one block.
_BLOCK_PHASE = 3.0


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
        samples: Assemble from this many even samples, as from a real record.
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
        self.formula = tuple(formula) if isinstance(formula, list) else formula  # type: ignore[assignment]
        # As arrays, other values of the parameters do not compile anything again.
        self.args = jax.tree.map(lambda v: np.asarray(v) if isinstance(v, float) else v, args)
        self.span = jnp.asarray(span if is_traced(span) else np.array(interval(span)), jnp.float64)
        self.scheme = Scheme(diffrax.Dopri8() if solver is None else solver, rtol)
        parsed = parse(formula, Vocabulary(["t"], names, self.functions))
        self.form = WeakForm(parsed, tuple(states), self.scheme.implicit)
        self.max_steps = whole_number(max_steps, "max_steps", 1, 10**9)
        self.samples = _optional(samples, "samples", MIN_SAMPLES, MAX_SAMPLES)
        self.test_functions = _optional(test_functions, "test_functions", 1, sines.MAX_COUNT)

    def __call__(self, input: PyTree) -> LinearSystem:
        """Returns the `LinearSystem` of this `input`. A run that fails makes it invalid."""
        flow = self.flow(input)
        return (
            integrated(self, flow)[0]
            if self.samples is None
            else _sampled(self, flow, self.samples)
        )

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
        times, variables, failed = _recorded(self, self.flow(input), count)
        require_success(failed, self.max_steps)
        return Samples({"t": times}, {name: variables[name] for name in self._names})

    def flow(self, input: PyTree) -> Flow:
        """Returns the initial-value problem that `input` sets up."""
        require_x64()
        start = (input, self.args) if self.setup is None else self.setup(input)
        if not isinstance(start, tuple | list) or len(start) != 2:
            raise TypeError("setup must return a pair: (initial_state, args).")
        state, args = initial_state(start[0]), start[1]
        return Flow(self.field, state, args, self.signals, self.functions, self.form.states)

    @property
    def terms(self) -> tuple[str, ...]:
        """The terms of all the formulas, with `poly` written out."""
        return self.form.formula.terms

    @property
    def rows(self) -> int:
        """How many sines test a trajectory that is integrated without `samples`."""
        largest = max((len(own) for own, _ in self.form.formula.blocks), default=len(self.terms))
        return self.test_functions or sines.dictionary_count(largest)

    @property
    def _names(self) -> list[str]:
        return [*self.form.states, *self.signals]


def more_accurate(experiment: Any) -> ODEExperiment | None:
    """An `ODEExperiment` with no samples and the tightest default tolerance, if that is new."""
    if not isinstance(experiment, ODEExperiment):
        return None
    best = Scheme(diffrax.Kvaerno5() if experiment.scheme.implicit else diffrax.Dopri8(), None)
    if experiment.samples is None and experiment.scheme.rtol <= best.rtol:
        return None
    return changed(experiment, scheme=best, samples=None)


def _optional(value: Any, what: str, least: int, most: int) -> int | None:
    return None if value is None else whole_number(value, what, least, most)


@eqx.filter_jit
def integrated(experiment: ODEExperiment, flow: Flow) -> tuple[LinearSystem, Array]:
    """The system from integrals taken during the simulation, and the signal's wavenumber."""
    form, span = experiment.form, experiment.span
    integrator = Integrator(flow, experiment.scheme, span, experiment.max_steps)
    wanted = span[0] + (span[1] - span[0]) * form.fractions
    blank = Integrals(
        jnp.zeros((experiment.rows, len(form.pieces))),
        form.initial_statistics(stop_gradient(flow.start)),
    )

    def sweep_once(carry: tuple[Any, ...], first: Array) -> tuple[tuple[Any, ...], None]:
        before, failed, sweep = carry
        if experiment.test_functions is None:
            unswept = form.tests(span, experiment.rows, jnp.zeros(()))
            needed = form.sweep(stop_gradient(before), unswept)
            sweep = jnp.where(first | failed, 0.0, jnp.minimum(needed, experiment.max_steps / 32))
        tests = form.tests(span, experiment.rows, sweep)

        def add(integrals: Integrals, block: Block) -> Integrals:
            values = jax.vmap(lambda t, y: jnp.stack(flow.values(form.integrands, t, y)))
            columns = block.weights[:, None] * values(block.times, block.states)
            pieces = integrals.pieces + sum(
                tested @ (columns * (form.orders == order))
                for order, tested in enumerate(tests.tested(block.times - span[0]))
            )
            block = stop_gradient(block)
            statistics = integrals.statistics.add(block.weights, block.states, block.rates)
            return Integrals(pieces, statistics.with_snapshots(wanted, block.times, block.states))

        runs = first | (sweep > 0)
        end, longest = jnp.where(runs, span[1], span[0]), _BLOCK_PHASE / tests.rates.max()
        position, integrals = integrator.advance(integrator.start(), end, longest, blank, add)
        integrals = jax.tree.map(lambda new, old: jnp.where(runs, new, old), integrals, before)
        return (integrals, failed | position.failed, sweep), None

    # A signal that proves too fast for the lowest sines is integrated again, against swept ones.
    passes = jnp.array([True] if experiment.test_functions else [True, False])
    (integrals, failed, sweep), _ = jax.lax.scan(
        sweep_once, (blank, jnp.asarray(False), jnp.zeros(())), passes
    )
    tests = form.tests(span, experiment.rows, sweep)
    wavenumber = jnp.where(failed, jnp.nan, integrals.statistics.wavenumbers(tests.length).max())
    return form.system(integrals, flow, span, tests, ~failed), stop_gradient(wavenumber)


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
    plan = changed(
        requested(experiment.test_functions or "sines", None, 1), regular=True, simulated=True
    )
    data, inputs = Samples({"t": times}, variables), list(experiment.signals)
    record = record_of([data], experiment.formula, plan, experiment.functions, inputs=inputs)
    return system_of(record)
