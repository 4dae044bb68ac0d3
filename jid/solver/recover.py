"""`recover`: the coefficients of a `LinearSystem`, with their certificate."""

from typing import Literal

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float

from jid.runtime.arrays import norm, ratio, require_x64
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.linalg import left_inverse
from jid.solver.bounds import Judgement, judge
from jid.solver.certificate import Certificate, Status
from jid.solver.rank import Spectrum, directions, independent_columns, spectrum
from jid.solver.scaling import padded, scale
from jid.solver.system import LinearSystem, require_system

Method = Literal["qr", "svd"]

# An undetermined term is taken to contribute at most this many times what all others do.
UNDETERMINED_SIZE = 10.0
_DROPPED_SIZE = 2.0


class Recovery(eqx.Module):
    """Coefficients of shape `(terms, targets)`, or `(terms,)` for a 1-D b, and a certificate."""

    coefficients: Float[Array, "terms *targets"]
    certificate: Certificate


def recover(system: LinearSystem, method: Method = "qr") -> Recovery:
    """Solve G c = b, and say whether the data determine c.

    The methods differ where they do not: "qr" sets dependent columns to zero, as the paper's
    Algorithm 1 does, and "svd" returns the solution of least norm. A homogeneous system yields a
    null vector of unit length; "svd" also takes a hand-made b of zeros as homogeneous.
    """
    require_x64()
    check_method(method)
    require_system(system, "recover")
    return _recover(padded(system), method)


def check_method(method: str) -> None:
    if method not in ("qr", "svd"):
        raise ValueError(f"method must be 'qr' or 'svd', not {method!r}.")


@fast_compile_jit
def _recover(system: LinearSystem, method: Method) -> Recovery:
    live = scale(system)
    scaled = stop_gradient(live)
    terms = scaled.terms
    found = spectrum(scaled)
    homogeneous = jnp.asarray(bool(system.homogeneous))
    if system.homogeneous is None and method == "svd":
        homogeneous = jnp.all(system.b == 0)

    # A null vector is the fit of one column by the others, so one column is always left out.
    count = jnp.minimum(found.rank, terms - homogeneous)
    kept = independent_columns(found, count)
    inverse = _pseudo_inverse(live.columns[:, :terms], kept)
    fits = _refined(inverse, live.columns[:, :terms], live.columns)
    weakest = jnp.where(count > 0, found.clearance[count - 1], jnp.inf)

    # For G c = 0, the last column left out takes the place of every target.
    last = terms - 1 - jnp.argmax(~kept[::-1])
    targets = jnp.where(homogeneous, last, jnp.arange(terms, fits.shape[1]))
    judgement = judge(scaled, kept, stop_gradient(fits), stop_gradient(inverse), weakest, targets)
    pinned = homogeneous & (jnp.arange(terms) == last)
    solution = fits[:, targets] - pinned[:, None]
    deficient = found.rank < terms - homogeneous
    settled = kept | (pinned & ~deficient)
    bounds = _determined_bounds(stop_gradient(fits), judgement, settled, targets)

    term_scales = scaled.scales[:terms, None]
    units = jnp.where(homogeneous, 1.0, scaled.scales[terms:]) / term_scales
    coefficients, bounds = units * solution, units * bounds
    if method == "svd":
        free = jnp.isinf(bounds[:, 0])
        other = units * _by_svd(live.columns, found, count, term_scales, free, homogeneous)
        aligned = other * ratio(coefficients[last], other[last])
        other = jnp.where(homogeneous & (other[last] != 0), aligned, other)
        coefficients, bounds = other, bounds + stop_gradient(jnp.abs(other - coefficients))
    length = jnp.where(homogeneous, _signed_length(jnp.where(homogeneous, coefficients, 1.0)), 1.0)
    coefficients, bounds = coefficients / length, bounds / stop_gradient(jnp.abs(length))
    bounds = jnp.where(homogeneous, _of_unit_vector(stop_gradient(coefficients), bounds), bounds)

    # The error in a column that was left out could hide as much of the target as it is large.
    hidden = _DROPPED_SIZE * norm((judgement.explainable[:terms] - scaled.allowance) * ~kept)
    unexplained = found.least_residual > judgement.explainable[targets] + hidden
    misfit = jnp.where(homogeneous, found.rank == terms, unexplained)
    valid = scaled.valid & jnp.isfinite(coefficients).all(axis=0)
    status = jnp.select(
        [~valid, misfit, deficient],
        [Status.INVALID, Status.MISFIT, Status.NOT_IDENTIFIABLE],
        Status.CERTIFIED,
    )
    shape = system.b.shape[1:]
    certificate = Certificate(
        status=status.reshape(shape),
        rank=found.rank,
        error_bounds=jnp.where(valid & ~misfit, bounds, jnp.inf).reshape(terms, *shape),
        residual=jnp.where(valid, judgement.residual[targets], jnp.nan).reshape(shape),
        singular_values=found.singular_values,
        clearance=found.clearance,
    )
    return Recovery(jnp.where(valid, coefficients, jnp.nan).reshape(terms, *shape), certificate)


def _pseudo_inverse(matrix: Float[Array, "rows n"], kept: Bool[Array, " n"]) -> Array:
    """That of the kept columns, with zero rows for the rest.

    Unit rows stand in for the columns left out, so the QR has full rank and a true derivative.
    """
    inverse = left_inverse(jnp.concatenate([matrix * kept, jnp.diag(1.0 - kept)]))
    return inverse[:, : len(matrix)] * kept[:, None]


def _refined(inverse: Array, matrix: Array, targets: Array) -> Array:
    """inverse @ targets, with the step of iterative refinement that makes it backward stable."""
    first = inverse @ targets
    return first + inverse @ (targets - matrix @ first)


def _determined_bounds(
    fits: Float[Array, "terms columns"],
    judgement: Judgement,
    kept: Bool[Array, " terms"],
    targets: Array,
) -> Float[Array, "terms targets"]:
    """Bounds for the coefficients that take part in no relation, and infinity for the rest."""
    terms = len(fits)
    relations = jnp.abs(fits[:, :terms]) * ~kept
    margins = judgement.bounds[:, :terms] * ~kept
    determined = kept & (relations <= margins).all(axis=1)
    # A share in a relation that is too small to see still passes on some of the unknown term.
    leak = (relations + margins).sum(axis=1, keepdims=True)
    size = 1 + jnp.abs(fits[:, targets]).sum(axis=0)
    bounds = judgement.bounds[:, targets] + UNDETERMINED_SIZE * leak * size
    return jnp.where(determined[:, None], bounds, jnp.inf)


def _by_svd(
    columns: Float[Array, "rows columns"],
    found: Spectrum,
    count: Array,
    scales: Float[Array, "terms 1"],
    free: Bool[Array, " terms"],
    homogeneous: Array,
) -> Float[Array, "terms targets"]:
    """The truncated-SVD solution of least norm in the user's units, or the last singular vector.

    The singular vectors are held fixed and G is solved in their basis, because their own
    derivative does not exist at repeated singular values.
    """
    terms = len(scales)
    strong = jnp.arange(terms) < count
    basis = directions(found)
    basis = jnp.where(count < terms, basis / norm(basis), jnp.eye(terms))
    rotated = columns[:, :terms] @ basis
    both = jnp.column_stack([rotated, columns[:, terms:]])
    fits = basis @ _refined(_pseudo_inverse(rotated, strong), rotated, both)
    null, solution = basis - fits[:, :terms], fits[:, terms:]
    # Determined coefficients must not pay for shortening the others.
    movable = null * free[:, None]
    sizes = stop_gradient(norm(movable / scales))
    movable = ratio(movable, sizes)
    shift = _pseudo_inverse(movable / scales, ~strong & (sizes > 0)) @ (solution / scales)
    return jnp.where(homogeneous, null[:, -1:], solution - movable @ shift)


def _of_unit_vector(vectors: Array, bounds: Array) -> Array:
    """Bounds that allow for the error in the length that a null vector was divided by."""
    stretch = norm(jnp.where(jnp.isinf(bounds), 0.0, bounds))
    return jnp.minimum(
        (bounds + jnp.abs(vectors) * stretch) / (1 - stretch).clip(min=1e-3), bounds + 2
    )


def _signed_length(vectors: Float[Array, "terms targets"]) -> Float[Array, " targets"]:
    """The length, with the sign of the first entry that is comparable to the largest."""
    sizes = jnp.abs(stop_gradient(vectors))
    leading = jnp.argmax(sizes > 0.3 * sizes.max(axis=0), axis=0, keepdims=True)
    return norm(vectors) * jnp.sign(jnp.take_along_axis(vectors, leading, axis=0)[0])
