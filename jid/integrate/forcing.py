"""A forcing that is known from samples."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree


class PiecewiseCubic(eqx.Module):
    """`cubics` holds the Taylor coefficients from each knot until the next, where it may jump."""

    knots: Float[Array, " pieces"]
    cubics: Float[Array, "pieces 4"]

    def __call__(self, t: Array) -> Array:
        piece = self.index(t) if len(self.knots) > 1 else 0
        return jnp.polyval(self.cubics[piece, ::-1], t - self.knots[piece], unroll=4)

    def index(self, t: Array) -> Array:
        return jnp.maximum(jnp.searchsorted(self.knots, t, side="right") - 1, 0)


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
