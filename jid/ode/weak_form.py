"""From the integrals along a simulated trajectory to a `LinearSystem` with its error.

Each derivative is integrated twice: weakly, moved onto the test function, and strongly, from the
vector field. The strong columns satisfy the true equation at any point, on or off the exact
trajectory and under any quadrature. So the difference of the two is the whole error of the weak
ones, measured rather than estimated.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from jid.formula.expression import Derivative, Expression, Name, Piece
from jid.formula.formula import Formula
from jid.ode.flow import Flow
from jid.ode.statistics import Statistics
from jid.runtime.arrays import EPS, golden_fractions, norm, ratio
from jid.runtime.linalg import left_inverse
from jid.samples import sines
from jid.samples.sines import Sines
from jid.solver.jacobian import slopes, term_jacobian
from jid.solver.system import LinearSystem, Uncertainty

_LEAST_SNAPSHOTS = 16
_DEFECT_MARGIN = 2.0
# Relations that hold only along exact solutions are off by the drift, times a slope.
_DRIFT_MARGIN = 10.0


class Integrals(NamedTuple):
    """Each piece of a weak form against each test function, along one trajectory."""

    pieces: Float[Array, "rows pieces"]
    statistics: Statistics


@dataclass(frozen=True)
class WeakForm:
    """Which integrals a formula needs along a trajectory, and what they say about it."""

    formula: Formula
    states: tuple[str, ...]
    stiff: bool

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """The formula's own, then the derivatives of the states, then the strong forms."""
        own = [*self.formula.pieces, *self._derivatives]
        return tuple(dict.fromkeys([*own, *map(_strong, own)]))

    @property
    def integrands(self) -> list[Expression]:
        return [piece.integrand for piece in self.pieces]

    @property
    def orders(self) -> np.ndarray:
        return np.array([piece.orders[0] for piece in self.pieces])

    @cached_property
    def rate_pieces(self) -> np.ndarray:
        return self._places([_strong(piece) for piece in self._derivatives])

    @cached_property
    def fractions(self) -> np.ndarray:
        """When to take snapshots."""
        count = max(_LEAST_SNAPSHOTS, math.ceil(2 * len(self.formula.terms) / len(self.states)))
        # A stiff system leaves its start at once, so that says nothing about the rest.
        return golden_fractions(np.arange(count) + self.stiff)

    def tests(self, span: Array, count: int, sweep: Array) -> Sines:
        return Sines(span[1] - span[0], sweep, count, int(self.orders.max()))

    def initial_statistics(self, start: Float[Array, "states *trials"]) -> Statistics:
        blank = jnp.zeros_like(start)
        snapshots = jnp.broadcast_to(start, (len(self.fractions), *start.shape))
        return Statistics(start, blank, jnp.stack([blank] * 4), snapshots)

    def defect(self, integrals: Integrals, tests: Sines) -> Float[Array, ""]:
        """The largest relative error in a state's rate, beyond what rounding accounts for."""
        errors, sizes = self._state_errors(integrals)
        floor = 4 * norm(self._rounding(tests, 1)) * integrals.statistics.magnitudes
        return ratio(jnp.maximum(errors - floor, 0.0), jnp.maximum(sizes, errors)).max()

    def sweep(self, integrals: Integrals, tests: Sines) -> Float[Array, ""]:
        """The sweep that this trajectory needs, given its integrals without one."""
        wavenumbers = integrals.statistics.wavenumbers(tests.length)
        # By parts, the sine series of a rate is the cosine series of its state.
        cosines = integrals.pieces[:, self.rate_pieces] / tests.rates[:, None]
        variations = integrals.statistics.variations(tests.length)
        shares = ratio(2 * jnp.sum(cosines**2, axis=0) / tests.length, variations)
        enough = sines.lowest_sines_suffice(tests.count, wavenumbers, shares)
        return jnp.where(enough, 0.0, sines.reach_for(wavenumbers))

    def system(
        self, integrals: Integrals, flow: Flow, span: Array, tests: Sines, valid: Array
    ) -> LinearSystem:
        formula = self.formula
        columns = formula.mix(integrals.pieces)
        integrals = stop_gradient(integrals)
        statistics, weak = integrals.statistics, integrals.pieces[:, : len(formula.pieces)]
        strong = integrals.pieces[:, self._places([_strong(piece) for piece in formula.pieces])]

        times = span[0] + tests.length * self.fractions
        rate = jnp.pi / tests.length * statistics.wavenumbers(tests.length).max(keepdims=True)

        def integrands(t: Array, y: Array) -> Array:
            return jnp.stack(flow.values(self.integrands[: len(formula.pieces)], t, y))

        # Errors in the rates add up to a drift, of which the tests may see only a share.
        errors, sizes = self._state_errors(integrals)
        unseen = ratio(jnp.sqrt(statistics.moments[3] * tests.length / 2), sizes).clip(1.0, 100.0)
        floor = 100 * EPS * statistics.magnitudes
        drifts = errors * unseen + floor
        if self.stiff:
            # What survives the field's damping adds up. The rest lasts for one memory.
            kept = _surviving(flow, times, statistics, 1 / rate)
            moves = kept @ (kept * drifts + jnp.diag(errors) / (rate * tests.length))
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
        rounding = rounding * jnp.nan_to_num(typical) + tests.rounding[:, None] * jnp.abs(weak)
        uncertainty = Uncertainty(
            weights=jnp.ones(tests.count),
            bound=formula.mix(_DEFECT_MARGIN * jnp.abs(weak - strong) + rounding, absolute=True),
            draws=jnp.zeros((0, *columns.shape)),
            jacobian=term_jacobian(formula, changes, rate, tests.length),
            level=level,
            bias=jnp.zeros(()),
            allowance=_DRIFT_MARGIN * level,
        )
        return LinearSystem.of(formula, columns, uncertainty, valid & jnp.isfinite(columns).all())

    @property
    def _derivatives(self) -> list[Piece]:
        return [Piece((1,), Name(name)) for name in self.states]

    def _places(self, pieces: list[Piece]) -> np.ndarray:
        return np.array([self.pieces.index(piece) for piece in pieces])

    def _state_errors(self, integrals: Integrals) -> tuple[Array, Array]:
        weak = integrals.pieces[:, self._places(self._derivatives)]
        strong = integrals.pieces[:, self.rate_pieces]
        return norm(weak - strong), norm(strong)

    def _rounding(self, tests: Sines, order: int) -> Float[Array, " rows"]:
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


def _strong(piece: Piece) -> Piece:
    (order,) = piece.orders
    return Piece((0,), Derivative(0, order, piece.integrand)) if order else piece
