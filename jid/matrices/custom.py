"""The user's own families: a list of matrices, or a linear function of the coefficients."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jid.matrices.family import MatrixFamily

_BATCH_ENTRIES = 1 << 22


class _Numbered(MatrixFamily):
    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(f"c[{index}]" for index in range(self.size))


class Span(_Numbered):
    basis: Float[Array, "size m n"]

    @property
    def size(self) -> int:
        return len(self.basis)

    @property
    def rounding(self) -> float:
        return float(jnp.finfo(self.basis.dtype).eps)

    def _matrix(self, coefficients: Array) -> Array:
        return jnp.tensordot(coefficients, self.basis, 1)

    def _columns(self, probe: Array, left: bool) -> Array:
        return (probe @ self.basis if left else self.basis @ probe).T


class Linear(_Numbered):
    function: Callable[[Array], Array]
    count: int = eqx.field(static=True)

    @property
    def size(self) -> int:
        return self.count

    def _matrix(self, coefficients: Array) -> Array:
        return jnp.asarray(self.function(coefficients), dtype=float)

    def _columns(self, probe: Array, left: bool) -> Array:
        def column(index: Array) -> Array:
            member = self._matrix((jnp.arange(self.count) == index).astype(float))
            return probe @ member if left else member @ probe

        # Only a few basis matrices exist at a time.
        batch = max(_BATCH_ENTRIES // (self.shape[0] * self.shape[1]), 1)
        return jax.lax.map(column, jnp.arange(self.count), batch_size=batch).T
