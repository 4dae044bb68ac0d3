"""From even samples of a simulated trajectory to a `LinearSystem`, with or without noise.

The columns are those that `assemble` makes of the same samples. Their error need not be guessed
from their roughness, though: the vector field measures that of the clean samples, as it does
without samples, and the size of any noise is known.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.formula.expression import (
    Call,
    Derivative,
    Expression,
    Name,
    Piece,
    UserFunctions,
    may_have_kinks,
    nodes,
)
from jid.formula.formula import Formula
from jid.integrate.flow import Flow
from jid.ode.sampling import Sampling
from jid.ode.statistics import Statistics
from jid.ode.weak_form import Integrals, WeakForm, strong_form
from jid.runtime.arrays import changed, hashed, signs
from jid.runtime.caching import jit
from jid.runtime.sparse import along
from jid.runtime.vector.primitive import on_each_device
from jid.samples import sines
from jid.samples.line import line_of
from jid.samples.rule import Fields, Rule
from jid.samples.unbiased import correction, variance_of
from jid.solver.system import DRAWS, LinearSystem, Readings, Uncertainty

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
    twofold = [piece for piece in form.checked if piece.orders[0] or _differenced([piece])]
    others = [piece for piece in twofold if piece not in form.derivatives]
    rule, twofold = readings.rule(), [*form.derivatives, *others]
    weak = _rates(sampling, states)
    if others:
        weak = jnp.hstack([weak, readings.tested(rule, rule.fields(readings.values), others)])
    exact = [strong_form(piece).integrand for piece in twofold]
    values = jax.vmap(lambda t, y: flow.values(exact, t, y))(times, states)
    strong = length * along(rule.tests[0][0], jnp.stack(values), -1).T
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


def _differenced(pieces: Sequence[Piece]) -> bool:
    """Whether a derivative is left inside some integrand."""
    return any(isinstance(node, Derivative) for piece in pieces for node in nodes(piece.integrand))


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
        return self.formula.mix(self.tested(rule, fields, self.formula.pieces))

    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> LinearSystem:
        more = {
            n: jnp.hypot(v, self.stated[n]) if n in self.stated else v for n, v in noise.items()
        }
        return _system(
            changed(self, variables=self.variables | dict(values), stated=self.stated | more)
        )

    def rule(self, chosen: Array | None = None) -> Rule:
        """On all samples, or on the `chosen` set of the sampling's places."""
        fractions, (tests, few) = (
            np.linspace(0, 1, self.sampling.samples),
            self.sampling.operators(),
        )
        if chosen is not None:
            each = few, fractions[self.sampling.places]
            tests, fractions = jax.tree.map(lambda table: jnp.asarray(table)[chosen], each)
        line = line_of(self.span[0] + (self.span[1] - self.span[0]) * fractions)
        return Rule([line], self.formula.axes, [tests], {}, {}, self.functions.by_name, {})

    def tested(self, rule: Rule, fields: Fields, pieces: Sequence[Piece]) -> Array:
        orders = np.array([piece.orders[0] for piece in pieces])
        length = self.span[1] - self.span[0]
        return rule.tested(fields, pieces) * jnp.stack([length ** int(1 - k) for k in orders])

    def unbiased(
        self, rule: Rule, values: Mapping[str, Array], levels: Mapping[str, Any]
    ) -> Fields:
        """Each integrand, less the bias that noise of these `levels` puts into a polynomial."""
        sensors = tuple(name for name in levels if name not in self.inputs)
        fields = rule.fields(values, {variance_of(name): levels[name] ** 2 for name in sensors})

        def corrected(integrand: Expression) -> Array:
            extra = correction(integrand, sensors)
            return fields(integrand if extra is None else Call("+", (integrand, extra)))

        return corrected


@jit
@on_each_device
def _system(readings: SimulatedReadings) -> LinearSystem:
    formula, rule, errors = readings.formula, readings.rule(), readings.errors
    assert errors is not None
    fields = readings.unbiased(rule, readings.values, stop_gradient(readings.stated))
    columns = formula.mix(readings.tested(rule, fields, formula.pieces))
    if readings.stated:
        draws, bias = _responses(jax.tree.map(stop_gradient, readings))
        errors = changed(errors, draws=draws, bound=errors.bound + abs(bias))
    # The error is finite only if the simulation went well.
    system = LinearSystem.of(formula, columns, errors, jnp.isfinite(errors.bound).all())
    return system.with_readings([readings])


def _responses(readings: SimulatedReadings) -> tuple[Array, Array]:
    """Draws of the noise's error in [G | b], and its bias, found by adding that noise again.

    The tests are smooth, so a few places can stand for all samples. A difference or a kink needs
    every one.
    """
    formula, count, places = readings.formula, readings.sampling.samples, readings.sampling.places
    pieces = formula.pieces
    if _differenced(pieces) or any(may_have_kinks(piece.integrand) for piece in pieces):
        places = np.arange(count)[None]
    sets = len(places)
    arrays = jax.tree.map(lambda x: x[places] if x.ndim else x, (readings.values, readings.stated))
    bits = hashed(jnp.arange(len(readings.stated) * places.size)).reshape(-1, *places.shape)

    def change(draw: Array, turns: Sequence[float], which: Sequence[Piece]) -> Array:
        """The mean for this draw's noise times each of the `turns`."""
        # A rule keeps what it has worked out, so each loop needs its own.
        rule = readings.rule(draw % sets if sets > 1 else None)
        values, levels = jax.tree.map(lambda x: x[draw % sets] if x.ndim else x, arrays)
        noise = {n: levels[n] * signs(bits[k, draw % sets], draw) for k, n in enumerate(levels)}
        moved = ({n: values[n] + turn * noise[n] for n in noise} for turn in turns)
        before = rule.fields(values)
        afters = [readings.unbiased(rule, values | noisy, levels) for noisy in moved]

        def field(integrand: Expression) -> Array:
            if isinstance(integrand, Name):
                return noise[integrand.name]
            moves = (after(integrand) - before(integrand) for after in afters)
            # Noise may step outside a function's domain.
            finite = (jnp.where(jnp.isfinite(move), move, 0.0) for move in moves)
            return sum(finite, jnp.zeros(())) / len(turns)

        return readings.tested(rule, field, which)

    # A variable's own change is the same in every trial of a study, and so is worked out once.
    noisy = [p for p in pieces if not {*map(Name, readings.stated)}.isdisjoint(nodes(p.integrand))]
    plain = [piece for piece in noisy if isinstance(piece.integrand, Name)]
    rest = [piece for piece in noisy if piece not in plain]
    every, rows = jnp.arange(DRAWS, dtype=np.uint32), readings.sampling.rows
    draws, bias = jnp.zeros((DRAWS, rows, len(formula.columns))), jnp.zeros(())

    def columns(changes: Array, which: Sequence[Piece]) -> Array:
        """The change in [G | b] if only these pieces change."""
        order = np.array([which.index(piece) if piece in which else 0 for piece in pieces])
        return formula.mix(changes[:, order] * np.array([piece in which for piece in pieces]))

    scale = math.sqrt(sets * places.size / count)
    if plain:
        draws = jax.lax.map(lambda draw: scale * columns(change(draw, [1], plain), plain), every)
    if rest:
        means = jax.lax.map(lambda draw: change(draw, [1, -1], rest), every[:sets])

        def drawn(given: tuple[Array, Array]) -> Array:
            draw, shared = given
            return shared + scale * columns(change(draw, [1], rest) - means[draw % sets], rest)

        draws, bias = jax.lax.map(drawn, (every, draws)), columns(means.sum(axis=0), rest)
    return draws, bias
