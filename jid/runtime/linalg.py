"""The few factorisations that jid needs, safe to batch on any device."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg
from jax import Array
from jaxtyping import Float, PyTree

from jid.runtime import accelerated
from jid.runtime.arrays import NumArray, SameArray, namespace, norm, ratio

Function = TypeVar("Function", bound=Callable[..., object])

# A large Gram matrix gives singular values four times as fast, and five digits down to this share.
_LARGE, _LEAST_SQUARE = 300, 1e-11


def _batchable(
    on_accelerator: Callable[..., Array] | None = None,
) -> Callable[[Function], Function]:
    """Under `vmap`, an accelerator takes its own version, and a CPU one matrix at a time.

    LAPACK would do that anyway, but jaxlib 0.10 spreads a batch over its thread pool and waits
    inside that pool, which deadlocks as soon as there are as many such calls as cores.
    """

    def decorate(factorise: Function) -> Function:
        batchable = jax.custom_batching.custom_vmap(factorise)

        @batchable.def_vmap
        def _(size: int, batched: list[bool], *arrays: Array) -> tuple[PyTree, PyTree]:
            pairs = zip(arrays, batched, strict=True)
            full = [a if stacked else jnp.broadcast_to(a, (size, *a.shape)) for a, stacked in pairs]
            one = functools.partial(on_accelerator, batch=size) if on_accelerator else factorise
            results = jax.lax.platform_dependent(
                full,
                cpu=lambda batch: jax.lax.map(lambda each: batchable(*each), batch),
                default=lambda batch: jax.vmap(one)(*batch),
            )
            return results, jax.tree.map(lambda _: True, results)

        @functools.wraps(factorise)
        def call(*arrays: NumArray) -> PyTree:
            return (factorise if namespace(*arrays) is np else batchable)(*arrays)

        return cast(Function, call)

    return decorate


@_batchable(accelerated.triangle)
def triangle(matrix: Float[SameArray, "rows n"]) -> Float[SameArray, "n n"]:
    """R of the unpivoted QR. Missing rows count as zero."""
    if isinstance(matrix, Array):
        return cast(SameArray, accelerated.plain_triangle(matrix))
    factor = np.zeros((matrix.shape[1],) * 2)
    factor[: len(matrix)] = np.linalg.qr(matrix, mode="r")
    return cast(SameArray, factor)


@_batchable()
def orthonormal(matrix: Float[SameArray, "rows n"]) -> Float[SameArray, "rows n"]:
    """Q of the unpivoted QR of a matrix that is not wide."""
    return namespace(matrix).linalg.qr(matrix)[0]


@_batchable(accelerated.singular_values)
def singular_values(matrix: Float[SameArray, "n n"]) -> Float[SameArray, " n"]:
    matrix, xp = _finite(matrix), namespace(matrix)
    if xp is np and len(matrix) > _LARGE:
        squares = np.linalg.eigvalsh(matrix.T @ matrix)[::-1]
        if squares[-1] > _LEAST_SQUARE * squares[0]:
            return xp.sqrt(squares)
    return xp.linalg.svdvals(matrix)


@_batchable(accelerated.right_vectors)
def right_vectors(matrix: Float[SameArray, "n n"]) -> Float[SameArray, "n n"]:
    """The right singular vectors, as columns, strongest first."""
    return namespace(matrix).linalg.svd(_finite(matrix))[2].T


def _finite(matrix: SameArray) -> SameArray:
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


def _solve_upper(
    upper: Float[SameArray, "n n"], right: Float[SameArray, "n k"]
) -> Float[SameArray, "n k"]:
    if namespace(upper, right) is np:
        return scipy.linalg.blas.dtrsm(1.0, upper, right)
    return cast(SameArray, jax.scipy.linalg.solve_triangular(upper, right))


solve_upper = _batchable(accelerated.solve_upper)(_solve_upper)


@_batchable(accelerated.divide_by_upper)
def divide_by_upper(
    left: Float[SameArray, "k n"], upper: Float[SameArray, "n n"]
) -> Float[SameArray, "k n"]:
    if namespace(left, upper) is np:
        return scipy.linalg.blas.dtrsm(1.0, upper, left, side=1)
    return cast(SameArray, jax.scipy.linalg.solve_triangular(upper, left.T, trans="T").T)


@_batchable(accelerated.left_inverse)
def _inverse_by_qr(matrix: Float[SameArray, "rows n"]) -> Float[SameArray, "n rows"]:
    q, r = namespace(matrix).linalg.qr(matrix)
    return _solve_upper(r, q.T)


def left_inverse(matrix: Float[SameArray, "rows n"]) -> Float[SameArray, "n rows"]:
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
