"""Forcings: signals that are known from samples, and signals that act late."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from jid.formula.dynamics import Dynamics, Forcings
from jid.runtime.arrays import NumArray, is_traced

# A ramp lasts this share of the shorter span beside it.
_RAMP = 1e-3
# The knots and the cubics of a signal, on the host.
Pieces = tuple[np.ndarray, np.ndarray]


class PiecewiseCubic(eqx.Module):
    """`cubics` holds the Taylor coefficients from each knot until the next, where it may jump."""

    knots: Float[Array, " pieces"]
    cubics: Float[Array, "pieces 4"]

    def __call__(self, t: Array) -> Array:
        piece = self.index(t) if len(self.knots) > 1 else 0
        return polynomial(self.cubics[piece], self.knots[piece], t)

    def index(self, t: Array) -> Array:
        return jnp.maximum(jnp.searchsorted(self.knots, t, side="right") - 1, 0)


def polynomial(coefficients: NumArray, origin: ArrayLike, t: Array) -> Array:
    """From its Taylor coefficients at the `origin`, which run along the first axis."""
    lapse, (*lower, value) = t - origin, coefficients
    for coefficient in reversed(lower):
        value = coefficient + lapse * value
    return jnp.asarray(value)


def smooth_from(t: Array, tree: PyTree) -> tuple[PyTree, Array]:
    """`tree` with each `PiecewiseCubic` cut down to its piece at `t`, and when the first ends."""
    ends = [jnp.asarray(jnp.inf)]

    def piece(node: PyTree) -> PyTree:
        if not isinstance(node, PiecewiseCubic):
            return node
        index = node.index(t)
        ends.append(node.knots.at[index + 1].get(mode="fill", fill_value=jnp.inf))
        return PiecewiseCubic(node.knots[index][None], node.cubics[index][None])

    smooth = jax.tree.map(piece, tree, is_leaf=lambda node: isinstance(node, PiecewiseCubic))
    return smooth, jnp.stack(ends).min()


def forcings_of(field: Dynamics, signals: Forcings) -> dict[str, Callable[[Array], Array]]:
    """Each forcing, from the `signals` of the variables, as late as the field's values say."""
    forcings = {}
    for name, (variable, lag) in zip(field.forcings, field.sources, strict=True):
        signal, late = signals[variable], _fixed(field, lag)
        if not lag:
            forcings[name] = signal
        elif not isinstance(signal, PiecewiseCubic) or is_traced(signal):
            forcings[name] = eqx.Partial(_later, eqx.Partial(signal), late)
        elif len(signal.knots) == 1:
            forcings[name] = signal
        else:
            pieces = np.asarray(signal.knots), np.asarray(signal.cubics)
            knots, cubics = ramped(*pieces) if isinstance(lag, str) else _held_before(*pieces)
            forcings[name] = PiecewiseCubic(jnp.asarray(late + knots), jnp.asarray(cubics))
    return forcings


def _fixed(field: Dynamics, lag: str | float) -> ArrayLike:
    """The field itself adds the derivative by a lag that is a parameter."""
    if isinstance(lag, str):
        return jax.lax.stop_gradient(field.values[field.parameters.index(lag)])
    return lag


def _later(signal: Callable[[Array], Array], lag: ArrayLike, t: Array) -> Array:
    return signal(t - lag)


def _held_before(knots: np.ndarray, cubics: np.ndarray) -> Pieces:
    """The signal keeps its first value before its first knot."""
    return np.r_[2 * knots[0] - knots[1], knots], np.vstack([cubics[0] * [1, 0, 0, 0], cubics])


def expanded(cubics: np.ndarray, by: np.ndarray) -> np.ndarray:
    """The Taylor coefficients of the same cubics, this much later."""
    a, b, c, d = np.moveaxis(cubics, -1, 0)
    value, slope = a + by * (b + by * (c + by * d)), b + by * (2 * c + 3 * by * d)
    return np.stack([value, slope, c + 3 * by * d, d], axis=-1)


def ramped(knots: np.ndarray, cubics: np.ndarray) -> Pieces:
    """The signal without needless knots, and with a steep ramp for each jump.

    The sensitivity to its delay then follows from its slope alone.
    """
    knots, cubics = _held_before(knots, cubics)
    spans, leaving = np.diff(knots), cubics[1:]
    arriving = expanded(cubics[:-1], spans)
    rounding = 1e-9 * np.ptp(cubics[:, 0]) + 1e-14 * abs(leaving[:, 0])
    jumps, kept = abs(arriving[:, 0] - leaving[:, 0]) > rounding, (arriving != leaving).any(axis=1)
    half = np.where(jumps, _RAMP / 2 * np.fmin(spans, np.r_[spans[1:], np.inf]), 0.0)
    low, after = expanded(arriving, -half)[jumps, 0], expanded(leaving, half)
    ramps = np.column_stack([low, (after[jumps, 0] - low) / (2 * half[jumps]), 0 * low, 0 * low])
    times = np.r_[knots[0], (knots[1:] - half)[jumps], (knots[1:] + half)[kept]]
    order = np.argsort(times)
    return times[order], np.vstack([cubics[:1], ramps, after[kept]])[order]
