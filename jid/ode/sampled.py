"""From even samples of a simulated trajectory to a `LinearSystem`, with or without noise.

The columns are those that `assemble` makes of the same samples. Their error need not be guessed
from their roughness, though: the vector field measures that of the clean samples, as it does
without samples, and the size of any noise is known.
"""

import math
from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.formula.expression import UserFunctions, may_have_kinks
from jid.formula.formula import Formula
from jid.integrate.flow import Flow
from jid.ode.sampling import Sampling
from jid.ode.statistics import Statistics
from jid.ode.weak_form import Integrals, WeakForm, strong_form
from jid.runtime.arrays import changed
from jid.runtime.caching import jit
from jid.runtime.devices import on_cpu
from jid.runtime.sparse import along
from jid.runtime.vector.primitive import on_each_device, vectorised
from jid.samples import sines
from jid.samples.draws import Responses, Source, has_inner_derivative, tested_responses
from jid.samples.line import line_of
from jid.samples.rule import Rule
from jid.samples.tables import Tabulated
from jid.samples.unbiased import unbiased_fields, unbiasing
from jid.solver.margins import DRAWS
from jid.solver.system import LinearSystem, Readings, Uncertainty

# The statistics are rough, and look at about this many samples.
_EXAMINED = 256


def sampled_system(
    form: WeakForm, flow: Flow, span: Array, states: Array, sampling: Sampling
) -> LinearSystem:
    count, length = sampling.samples, span[1] - span[0]
    times = span[0] + length * np.linspace(0.0, 1.0, count)
    readings = SimulatedReadings(
        tuple(flow.signals),
        form.formula,
        flow.variables(times, states),
        {},
        UserFunctions(flow.functions),
        span,
        sampling,
        None,
    )
    # A piece without any derivative has only one form, and so no error to measure.
    twofold = [piece for piece in form.checked if piece.orders[0] or has_inner_derivative([piece])]
    others = [piece for piece in twofold if piece not in form.derivatives]
    rule, twofold = readings.rule(), [*form.derivatives, *others]
    weak = _rates(sampling, states)
    if others:
        weak = jnp.hstack([weak, rule.tested(rule.fields(readings.values), others)])
    exact = [strong_form(piece).integrand for piece in twofold]
    values = jax.vmap(lambda t, y: flow.values(exact, t, y))(times, states)
    strong = along(rule.tests[0][0], jnp.stack(values), -1).T
    places = np.array([twofold.index(p) + 1 if p in twofold else 0 for p in form.checked])
    weak, strong = (jnp.pad(integral, ((0, 0), (1, 0)))[:, places] for integral in (weak, strong))
    integrals = stop_gradient(Integrals(weak, strong, _statistics(form, span, states)))

    tests = form.tests(span, sampling.rows, 0.0 if sampling.sweep is None else sampling.sweep)
    fastest = sines.round_up(integrals.statistics.wavenumbers(length).max())
    weights = tests.weights(stop_gradient(fastest), len(form.formula.terms))
    errors = changed(form.uncertainty(integrals, flow, span, tests), weights=weights)
    return changed(readings, errors=stop_gradient(errors)).system({}, {})


def sweep_for(form: WeakForm, span: Array, states: Array, unswept: Sampling) -> Array:
    """The sweep that these samples need."""
    rates, tests = _rates(unswept, states), form.tests(span, unswept.rows, 0.0)
    needed = form.sweep(rates, _statistics(form, span, states), tests)
    return stop_gradient(jnp.nan_to_num(jnp.minimum(needed, len(states) // 2)))


def _rates(sampling: Sampling, states: Array) -> Float[Array, "rows states"]:
    """The weak derivatives. A study needs them twice, and the same lines are compiled only once."""
    return sampling.operators()[0][1] @ states


def _statistics(form: WeakForm, span: Array, states: Array) -> Statistics:
    """The rates are differences, since no faster motion shows in the samples."""
    steps, stride = len(states) - 1, max(len(states) // _EXAMINED, 1)
    before, after = states[:-1:stride], states[1::stride]
    weights = jnp.full(len(before), (span[1] - span[0]) / len(before))
    rates = (after - before) * steps / (span[1] - span[0])
    statistics = form.initial_statistics(states[0]).add(weights, after, rates)
    nearest = form.snapshot_times(np.array([0, steps])).round().astype(int)
    return statistics._replace(snapshots=states[nearest])


class SimulatedReadings(Readings):
    """The samples of one simulation, the noise `stated` for them, and their own `errors`."""

    inputs: tuple[str, ...] = eqx.field(static=True)
    formula: Formula = eqx.field(static=True)
    variables: dict[str, Array]
    stated: dict[str, Array]
    functions: UserFunctions
    span: Float[Array, " 2"]
    sampling: Sampling
    errors: Uncertainty | None

    @property
    def values(self) -> dict[str, Array]:
        return self.variables

    @property
    def noise(self) -> dict[str, Array]:
        return self.stated

    def columns(self, values: Mapping[str, Array]) -> Float[Array, "rows columns"]:
        rule = self.rule()
        fields = rule.fields(self.variables | dict(values))
        return jnp.asarray(self.formula.mix(rule.tested(fields, self.formula.pieces)))

    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> LinearSystem:
        more = {
            n: jnp.hypot(v, self.stated[n]) if n in self.stated else v for n, v in noise.items()
        }
        noisy = changed(self, variables=self.variables | dict(values), stated=self.stated | more)
        return (_noisy_system if noisy.stated else _system)(noisy).with_readings([noisy])

    def rule(self, few: bool = False) -> Rule:
        """On all samples, or on the `few` that stand for them."""
        length, (tests, sparser) = self.span[1] - self.span[0], self.sampling.operators()
        fractions = np.linspace(0, 1, self.sampling.samples)
        if few:
            tests, fractions = sparser, fractions[self.sampling.places]
        scaled = {k: Tabulated.known(table, length ** (1 - k)) for k, table in tests.items()}
        line = line_of(self.span[0] + length * fractions)
        return Rule([line], self.formula.axes, [scaled], {}, {}, self.functions.by_name, {})

    def variances(self, levels: Mapping[str, Array]) -> dict[str, Array]:
        """Of the sensors, whose polynomials are corrected for their noise."""
        return {name: level**2 for name, level in levels.items() if name not in self.inputs}


@jit
@on_each_device
def _system(readings: SimulatedReadings) -> LinearSystem:
    formula, rule, errors = readings.formula, readings.rule(), readings.errors
    assert errors is not None
    variances = readings.variances(readings.stated)
    fields = unbiased_fields(rule, readings.values, variances)
    columns = formula.mix(rule.tested(fields, formula.pieces))
    if readings.stated:
        draws, bias = _responses(jax.tree.map(stop_gradient, readings))
        errors = changed(errors, draws=draws, bound=errors.bound + jnp.abs(bias))
    # The error is finite only if the simulation went well.
    return LinearSystem.of(formula, columns, errors, jnp.isfinite(errors.bound).all())


# Drawing noise is far faster in vector code. A clean system would only compile for longer.
_noisy_system = jit(vectorised(_system))


def _responses(readings: SimulatedReadings) -> Responses:
    """The draws of the noise's error, and the bias that the correction leaves.

    The tests are smooth, so a few places can stand for all samples. A difference or a kink needs
    every one.
    """
    formula, samples, places = readings.formula, readings.sampling.samples, readings.sampling.places
    kinked = any(may_have_kinks(piece.integrand) for piece in formula.pieces)
    few = len(places) < samples and not kinked and not has_inner_derivative(formula.pieces)
    rule, values, levels = readings.rule(few), readings.values, readings.stated
    if few:
        values, levels = jax.tree.map(lambda x: x[places] if x.ndim else x, (values, levels))
    raw = formula.mix(rule.tested(rule.fields(values), formula.pieces))
    sizes: dict[Source, Array] = {n: jnp.broadcast_to(v, rule.shape) for n, v in levels.items()}
    draws, bias = tested_responses(rule, formula, values, raw, sizes, DRAWS, singly=on_cpu())
    bias += unbiasing(rule, formula, values, readings.variances(levels))
    return Responses(math.sqrt(rule.shape[0] / samples) * draws, bias)
