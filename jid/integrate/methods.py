"""What both drivers are made of: an explicit step, a stiff step, and sensitivities."""

import functools
from collections.abc import Callable, Sequence

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jid.runtime.arrays import NumArray

Velocity = Callable[[Array, PyTree], PyTree]

CLASSICAL = diffrax.ButcherTableau(
    c=np.array([0.5, 0.5, 1.0]),
    b_sol=np.array([1.0, 2.0, 2.0, 1.0]) / 6,
    b_error=np.zeros(4),
    a_lower=(np.array([0.5]), np.array([0.0, 0.5]), np.array([0.0, 0.0, 1.0])),
)


def explicit_step(
    tableau: diffrax.ButcherTableau,
    velocity: Velocity,
    t: Array,
    length: Array,
    y: PyTree,
    estimate: bool = False,
    unrolled: bool = False,
) -> tuple[PyTree, PyTree]:
    """The next state, and the embedded `estimate` of its error, or zero without the stages for it.

    The stages are a loop, so that the field is compiled once. `unrolled`, they skip the tableau's
    zeros and run faster, and the state may be a tuple of scalars.
    """
    results = np.array([tableau.b_sol, tableau.b_error if estimate else 0 * tableau.b_sol])
    count = np.flatnonzero(results.any(axis=0))[-1] + 1
    # Each row weighs the stages' rates: for each stage, then for the step, then for its error.
    rows = [
        np.pad(row, (0, count - len(row))) for row in [np.zeros(0), *tableau.a_lower[: count - 1]]
    ]
    weights, fractions = np.vstack([*rows, results[:, :count]]), np.r_[0.0, tableau.c[: count - 1]]

    def moved(total: PyTree, origin: PyTree = y, share: float = 1.0) -> PyTree:
        step = length if share == 1 else float(share) * length
        return jax.tree.map(lambda start, rate: start + step * rate, origin, total)

    def stage(sums: Array, this: tuple[NumArray, NumArray]) -> tuple[Array, None]:
        """The sums move up by one, so that the next stage's is always the first."""
        fraction, shares = this
        rate = velocity(t + fraction * length, moved(sums[0].reshape(y.shape)))
        return jnp.pad(sums[1:], ((0, 1), (0, 0))) + shares[:, None] * rate.ravel(), None

    def weighed(row: np.ndarray) -> PyTree:
        used = [(float(weight), rate) for weight, rate in zip(row, rates, strict=False) if weight]
        terms = [jax.tree.map(functools.partial(jax.lax.mul, w), rate) for w, rate in used]
        return jax.tree.map(
            lambda like, *parts: functools.reduce(jax.lax.add, parts or [0 * like]), y, *terms
        )

    if unrolled:
        rates = [velocity(t, y)]
        for last, (row, fraction) in enumerate(zip(weights[1:], fractions[1:], strict=False)):
            # Only one operation waits for the newest rate.
            state = moved(rates[last], moved(weighed(row[:last])) if last else y, row[last])
            rates.append(velocity(t + float(fraction) * length, state))
        change, error = map(weighed, weights[count:])
    else:
        used = (weights if estimate else weights[:-1]).T
        shares = np.array([np.roll(row, -1 - index) for index, row in enumerate(used)])
        sums, _ = jax.lax.scan(stage, jnp.zeros((used.shape[1], y.size)), (fractions, shares))
        change, error = sums[0].reshape(y.shape), sums[1].reshape(y.shape)
    return moved(change), jax.tree.map(lambda rate: jnp.abs(length * rate), error)


def stiff_step(
    velocity: Velocity, t: Array, length: Array, y: Float[Array, " states"]
) -> Float[Array, " states"]:
    """Linearly implicit Euler in one part and in two, extrapolated to order two.

    It is far cheaper than the step in `rosenbrock.py`, and has no estimate of its error.
    """
    jacobian = jax.jacfwd(velocity, 1)(t, y)

    def in_parts(parts: int) -> Array:
        inverse = length * jnp.linalg.inv(parts * np.eye(len(y)) - length * jacobian)
        change = jnp.zeros_like(y)
        for part in range(1, parts + 1):
            change += inverse @ velocity(t + length * part / parts, y + change)
        return change

    return y + (2 * in_parts(2) - in_parts(1))


def with_tangents(
    function: Callable[..., PyTree],
    arguments: Sequence[PyTree],
    tangents: Sequence[PyTree],
    has_aux: bool = False,
) -> tuple[PyTree, ...]:
    """As `jax.jvp`, for several unknowns at once: each tangent has a last axis over those."""

    def along(*directions: PyTree) -> tuple[PyTree, ...]:
        return jax.jvp(function, tuple(arguments), directions, has_aux=has_aux)

    return jax.vmap(along, -1, (None, -1, None) if has_aux else (None, -1))(*tangents)


def with_columns(
    function: Callable[[list[Array], list[Array]], Sequence[Array]],
    state: Float[Array, "states width"],
    values: Sequence[Array],
    seeds: Float[NumArray, "parameters width-1"],
) -> Float[Array, "results width"]:
    """`function(state, values)` in the state's layout: a value, and then its derivatives."""
    point = list(state[:, 0]), list(values)
    if state.shape[1] == 1:
        return jnp.stack(function(*point))[:, None]
    if state.shape[1] == 2:
        pair = jax.jvp(function, point, (list(state[:, 1]), list(seeds[:, 0])))
        return jnp.stack(list(map(jnp.stack, pair)), axis=1)
    results, tangents = with_tangents(function, point, (list(state[:, 1:]), list(seeds)))
    return jnp.concatenate([jnp.stack(results)[:, None], jnp.stack(tangents)], axis=1)
