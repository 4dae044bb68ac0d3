"""The few factorisations that jid needs, safe to batch on any device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg
from jax import Array
from jaxtyping import Float

from jid.runtime import accelerated
from jid.runtime.arrays import namespace, norm, ratio

# A large Gram matrix gives singular values four times as fast, and five digits down to this share.
_LARGE, _LEAST_SQUARE = 300, 1e-11


def _batchable(on_accelerator: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Under `vmap`, an accelerator takes its own version, and a CPU one matrix at a time.

    LAPACK would do that anyway, but jaxlib 0.10 spreads a batch over its thread pool and waits
    inside that pool, which deadlocks as soon as there are as many such calls as cores.
    """

    def decorate(factorise: Callable[..., Any]) -> Callable[..., Any]:
        batchable = jax.custom_batching.custom_vmap(factorise)

        @batchable.def_vmap
        def _(size: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
            pairs = zip(arrays, batched, strict=True)
            full = [a if own else jnp.broadcast_to(a, (size, *a.shape)) for a, own in pairs]
            one = functools.partial(on_accelerator, batch=size) if on_accelerator else factorise
            results = jax.lax.platform_dependent(
                full,
                cpu=lambda batch: jax.lax.map(lambda each: batchable(*each), batch),
                default=lambda batch: jax.vmap(one)(*batch),
            )
            return results, jax.tree.map(lambda _: True, results)

        @functools.wraps(factorise)
        def call(*arrays: Any) -> Any:
            return (factorise if namespace(*arrays) is np else batchable)(*arrays)

        return call

    return decorate


@_batchable(accelerated.triangle)
def triangle(matrix: Float[Array, "rows n"]) -> Any:
    """R of the unpivoted QR. Missing rows count as zero."""
    if namespace(matrix) is jnp:
        return accelerated.plain_triangle(matrix)
    factor = np.linalg.qr(matrix, mode="r")
    return np.pad(factor, ((0, matrix.shape[1] - len(factor)), (0, 0)))


@_batchable()
def orthonormal(matrix: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
    """Q of the unpivoted QR of a matrix that is not wide."""
    return namespace(matrix).linalg.qr(matrix)[0]


@_batchable(accelerated.singular_values)
def singular_values(matrix: Float[Array, "n n"]) -> Float[Array, " n"]:
    matrix, xp = _finite(matrix), namespace(matrix)
    if xp is np and len(matrix) > _LARGE:
        squares = np.linalg.eigvalsh(matrix.T @ matrix)[::-1]
        if squares[-1] > _LEAST_SQUARE * squares[0]:
            return xp.sqrt(squares)
    return xp.linalg.svdvals(matrix)


@_batchable(accelerated.right_vectors)
def right_vectors(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The right singular vectors, as columns, strongest first."""
    return namespace(matrix).linalg.svd(_finite(matrix))[2].T


def _finite(matrix: Any) -> Any:
    """NumPy would raise where JAX gives NaN; a matrix of zeros ends as no rank in both."""
    xp = namespace(matrix)
    return xp.where(xp.isfinite(matrix).all(), matrix, 0.0)


@_batchable()
def _decomposition(matrix: Array) -> tuple[Array, Array, Array]:
    left, values, right = jnp.linalg.svd(matrix, full_matrices=len(matrix) < matrix.shape[1])
    return left, values, right.T


def decomposition(matrix: Float[Array, "rows n"]) -> tuple[Array, Array, Float[Array, "n n"]]:
    """U, S and V of the SVD, with all n columns of V however few the rows are."""
    if not len(matrix):
        return jnp.zeros((0, 0)), jnp.zeros(0), jnp.eye(matrix.shape[1])
    return _decomposition(matrix)


@_batchable(accelerated.solve_upper)
def solve_upper(upper: Float[Array, "n n"], right: Float[Array, "n k"]) -> Float[Array, "n k"]:
    if namespace(upper, right) is np:
        return scipy.linalg.blas.dtrsm(1.0, upper, right)
    return jax.scipy.linalg.solve_triangular(upper, right)


@_batchable(accelerated.divide_by_upper)
def divide_by_upper(left: Float[Array, "k n"], upper: Float[Array, "n n"]) -> Float[Array, "k n"]:
    if namespace(left, upper) is np:
        return scipy.linalg.blas.dtrsm(1.0, upper, left, side=1)
    return jax.scipy.linalg.solve_triangular(upper, left.T, trans="T").T


@_batchable(accelerated.left_inverse)
def _inverse_by_qr(matrix: Float[Array, "rows n"]) -> Float[Array, "n rows"]:
    q, r = namespace(matrix).linalg.qr(matrix)
    return solve_upper.__wrapped__(r, q.T)


def left_inverse(matrix: Float[Array, "rows n"]) -> Float[Array, "n rows"]:
    """The pseudo-inverse of a matrix with independent columns, differentiable to any order."""
    return (_inverse_by_qr if namespace(matrix) is np else _left_inverse)(matrix)


_left_inverse = jax.custom_jvp(_inverse_by_qr)


@_left_inverse.defjvp
def _left_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # From A⁺ = (AᵀA)⁻¹Aᵀ:  dA⁺ = −A⁺ dA A⁺ + A⁺A⁺ᵀ dAᵀ (I − AA⁺).
    (matrix,), (change,) = primals, tangents
    inverse = left_inverse(matrix)
    outside = change.T - (change.T @ matrix) @ inverse
    return inverse, (inverse @ inverse.T) @ outside - (inverse @ change) @ inverse


def least_squares(G: np.ndarray, b: np.ndarray) -> np.ndarray:
    """On the host, with unit columns, so that no term is dropped for its units."""
    sizes = norm(G)
    return ratio(np.linalg.lstsq(ratio(G, sizes), b)[0].T, sizes).T
