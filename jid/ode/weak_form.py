"""From the integrals along a simulated trajectory to a `LinearSystem` with its error.

Each derivative is integrated twice: weakly, moved onto the test function, and strongly, from the
vector field. The strong columns satisfy the true equation at any point, on or off the exact
trajectory and under any quadrature. So the difference of the two is the whole error of the weak
ones, measured rather than estimated.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.formula.expression import Derivative, Name, Piece, nodes
from jid.formula.formula import Formula
from jid.integrate.flow import Flow, State
from jid.ode.statistics import Statistics
from jid.runtime.arrays import EPS, NumArray, SameArray, golden_fractions, namespace, norm, ratio
from jid.runtime.linalg import left_inverse
from jid.samples import sines
from jid.samples.sines import Sines
from jid.solver.jacobian import slopes, term_jacobian
from jid.solver.margins import HIDDEN, SAFETY
from jid.solver.system import LinearSystem, Uncertainty

_LEAST_SNAPSHOTS = 16


class Integrals(NamedTuple):
    """A weak form's `checked` pieces against each test function, in both forms."""

    weak: Float[Array, "rows checked"]
    strong: Float[Array, "rows checked"]
    statistics: Statistics


@dataclass(frozen=True)
class WeakForm:
    """Which integrals a formula needs along a trajectory, and what they say about it."""

    formula: Formula
    states: tuple[str, ...]
    stiff: bool

    @cached_property
    def checked(self) -> tuple[Piece, ...]:
        """The formula's own pieces, then any other derivatives of the states."""
        return tuple(dict.fromkeys([*self.formula.pieces, *self.derivatives]))

    @cached_property
    def groups(self) -> list[tuple[Piece, ...]]:
        """All that is integrated: those and their strong forms. Each group is one product.

        Its pieces have one order. Those of time alone are apart, since a batch shares them.
        """

        def kind(piece: Piece) -> tuple[int, bool]:
            names = (node.name for node in nodes(piece.integrand) if isinstance(node, Name))
            return piece.orders[0], set(names) <= {"t"}

        pieces = sorted(dict.fromkeys([*self.checked, *map(strong_form, self.checked)]), key=kind)
        return [tuple(group) for _, group in itertools.groupby(pieces, kind)]

    @property
    def order(self) -> int:
        return self.groups[-1][0].orders[0]

    def values(self, flow: Flow, times: Array, states: Array) -> list[Float[Array, "nodes group"]]:
        """The integrands of each group at some nodes."""

        def of(group: tuple[Piece, ...]) -> Array:
            integrands = [piece.integrand for piece in group]
            if integrands == list(map(Name, self.states)):
                return states
            return jnp.stack(jax.vmap(partial(flow.values, integrands))(times, states), axis=1)

        return list(map(of, self.groups))

    def blank_sums(self, rows: int) -> list[Array]:
        """With the rows last, a GPU adds to them within its product."""
        return [jnp.zeros((len(group), rows)) for group in self.groups]

    def added(
        self, sums: Sequence[Array], tests: Sequence[NumArray] | NumArray, values: Sequence[Array]
    ) -> list[Array]:
        """With some `values`, each group against the weighted tests of its order."""
        return [
            total + jnp.tensordot(integrands, tests[group[0].orders[0]], (0, 1))
            for total, integrands, group in zip(sums, values, self.groups, strict=True)
        ]

    def integrals(self, sums: Sequence[Array], statistics: Statistics) -> Integrals:
        both, pieces = (self.checked, map(strong_form, self.checked)), jnp.vstack(sums).T
        weak, strong = (pieces[:, _places(sum(self.groups, ()), wanted)] for wanted in both)
        return Integrals(weak, strong, statistics)

    def snapshot_times(self, span: SameArray) -> SameArray:
        return span[0] + (span[1] - span[0]) * namespace(span).asarray(self._fractions)

    @cached_property
    def _fractions(self) -> np.ndarray:
        count = max(_LEAST_SNAPSHOTS, math.ceil(2 * len(self.formula.terms) / len(self.states)))
        # A stiff system leaves its start at once, so that says nothing about the rest.
        return golden_fractions(np.arange(count) + self.stiff)

    def tests(self, span: Array, count: int, sweep: NumArray | float) -> Sines:
        return Sines(span[1] - span[0], sweep, count, self.order)

    def rates(self, pieces: Float[Array, "... checked"]) -> Float[Array, "... states"]:
        """The states' derivatives among the `checked` pieces."""
        return pieces[..., _places(self.checked, self.derivatives)]

    def initial_statistics(self, start: State) -> Statistics:
        start, blank = stop_gradient(start), jnp.zeros_like(start)
        snapshots = jnp.broadcast_to(start, (len(self._fractions), *start.shape))
        return Statistics(start, blank, jnp.stack([blank] * 4), snapshots)

    def defect(self, integrals: Integrals, tests: Sines) -> Float[Array, ""]:
        """The largest relative error in a state's rate, beyond what rounding accounts for."""
        errors, sizes = self._state_errors(integrals)
        floor = 4 * norm(self._rounding(tests, 1)) * integrals.statistics.magnitudes
        return ratio(jnp.maximum(errors - floor, 0.0), jnp.maximum(sizes, errors)).max()

    def sweep(self, rates: Array, statistics: Statistics, tests: Sines) -> Float[Array, ""]:
        """The sweep that a trajectory needs, given its states' `rates` under tests without one."""
        length = jnp.asarray(tests.length)
        wavenumbers, variations = statistics.wavenumbers(length), statistics.variations(length)
        # By parts, the sine series of a rate is the cosine series of its state.
        cosines = rates / tests.rates[:, None]
        shares = ratio(2 * jnp.sum(cosines**2, axis=0) / length, variations)
        enough = sines.lowest_sines_suffice(tests.count, wavenumbers, shares)
        return jnp.where(enough, 0.0, sines.reach_for(wavenumbers))

    def system(
        self, integrals: Integrals, flow: Flow, span: Array, tests: Sines, valid: Array
    ) -> LinearSystem:
        columns = self.formula.mix(integrals.weak)
        errors = self.uncertainty(integrals, flow, span, tests)
        return LinearSystem.of(self.formula, columns, errors, valid & jnp.isfinite(columns).all())

    def uncertainty(
        self, integrals: Integrals, flow: Flow, span: Array, tests: Sines
    ) -> Uncertainty:
        formula, integrals = self.formula, stop_gradient(integrals)
        weak, strong = (form[:, : len(formula.pieces)] for form in integrals[:2])
        statistics, own_integrands = integrals.statistics, [p.integrand for p in formula.pieces]
        times = self.snapshot_times(span)
        length = jnp.asarray(tests.length)
        rate = jnp.pi / length * statistics.wavenumbers(length).max(keepdims=True)

        def integrands(t: Array, y: Array) -> Array:
            return jnp.stack(flow.values(own_integrands, t, y))

        # Errors in the rates add up to a drift, of which the tests may see only a share.
        errors, sizes = self._state_errors(integrals)
        unseen = ratio(jnp.sqrt(statistics.moments[3] * length / 2), sizes).clip(1.0, 100.0)
        floor = 100 * EPS * statistics.magnitudes
        drifts = errors * unseen + floor
        if self.stiff:
            # What survives the field's damping adds up. The rest lasts for one memory.
            kept = _surviving(flow, times, statistics, 1 / rate)
            moves = kept @ (kept * drifts + jnp.diag(errors) / (rate * length))
            moves += jnp.diag(floor)
            drifts = norm(moves, (0, 2)) / np.sqrt(len(times))
        # A state that is all rounding must not set the level: the largest state's error caps it.
        limit = jnp.clip(1e4 * ratio(errors.max(), sizes.max()), 1e-10, 1e-2)
        level = jnp.clip(ratio(drifts, statistics.excursion).max(), EPS, limit)
        changes = slopes(integrands, times, statistics.snapshots, drifts / level)
        if self.stiff:
            changes = ratio(moves, drifts[:, None]).mT @ changes
        typical = jnp.abs(jax.vmap(integrands)(times, statistics.snapshots)).mean(axis=0)
        rounding = jnp.stack([self._rounding(tests, p.orders[0]) for p in formula.pieces], axis=1)
        # A field in narrow floats has rounded its own constants, too.
        relative = tests.rounding[:, None] + (flow.precision - EPS)
        rounding = rounding * jnp.nan_to_num(typical) + relative * jnp.abs(weak)
        return Uncertainty(
            weights=jnp.ones(tests.count),
            bound=formula.mix(SAFETY * jnp.abs(weak - strong) + rounding, absolute=True),
            draws=jnp.zeros((0, tests.count, len(formula.columns))),
            jacobian=term_jacobian(formula, changes, rate, length),
            level=level,
            bias=jnp.zeros(()),
            # Relations that hold only along exact solutions are off by the drift, times a slope.
            allowance=SAFETY * HIDDEN * level,
        )

    @property
    def derivatives(self) -> list[Piece]:
        return [Piece((1,), Name(name)) for name in self.states]

    def _state_errors(self, integrals: Integrals) -> tuple[Array, Array]:
        weak, strong = map(self.rates, integrals[:2])
        return norm(weak - strong), norm(strong)

    def _rounding(self, tests: Sines, order: int) -> Float[NumArray, " rows"]:
        """The rounding in the integral of a function of size one."""
        return tests.rounding * tests.rates**order * tests.length


def _surviving(
    flow: Flow, times: Array, statistics: Statistics, memory: Array
) -> Float[Array, "snapshots states states"]:
    """(I − memory · ∂f/∂y)⁻¹: near one for the motion that shows, and small for stiff modes.

    A stiff field magnifies an error in the state into one in the rate, and removes it at once.
    """
    units = jnp.where(statistics.magnitudes > 0, statistics.magnitudes, 1.0)
    units = units[:, None] / units
    jacobians = jax.vmap(jax.jacfwd(flow.velocity, 1))(times, statistics.snapshots)
    shifted = jnp.eye(len(units)) - memory * jnp.nan_to_num(jacobians / units, posinf=0, neginf=0)
    return units * jax.vmap(left_inverse)(stop_gradient(shifted))


def _places(pieces: Sequence[Piece], wanted: Iterable[Piece]) -> np.ndarray:
    return np.array([pieces.index(piece) for piece in wanted])


def strong_form(piece: Piece) -> Piece:
    (order,) = piece.orders
    return Piece((0,), Derivative(0, order, piece.integrand)) if order else piece
