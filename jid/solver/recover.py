"""`recover`: the coefficients of a `LinearSystem`, with their certificate."""

from typing import Literal

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jid.runtime.arrays import namespace, norm, ratio, require_x64
from jid.runtime.backend import host_or_jit, if_any, on_device, stop_gradient
from jid.runtime.linalg import left_inverse
from jid.runtime.serialisation import exportable
from jid.solver.bounds import CHANCE, Judgement, judge
from jid.solver.certificate import Certificate, Status
from jid.solver.derivatives import singular_values_of, without_derivative
from jid.solver.rank import Spectrum, directions, independent_columns, spectrum
from jid.solver.scaling import scale
from jid.solver.system import LinearSystem, require_system

Method = Literal["qr", "svd"]

# An undetermined term is taken to contribute at most this many times what all others do.
UNDETERMINED_SIZE = 10.0
_DROPPED_SIZE = 2.0
_GAP, _ROUNDED = 100.0, 1e-6


@exportable
class Recovery(eqx.Module):
    """The result of `recover`.

    Attributes:
        coefficients: Of shape `(terms, targets)`, or `(terms,)` for a 1-D b; NaN if invalid.
        certificate: Whether the data determine them, and how well.
    """

    coefficients: Float[Array, "terms *targets"]
    certificate: Certificate


def recover(system: LinearSystem, method: Method = "qr") -> Recovery:
    """Solve G c = b, and say whether the data determine c.

    The methods differ where terms are exactly dependent: "qr" sets some to zero, as the paper's
    Algorithm 1 does, and "svd" returns the solution of least norm. A homogeneous system yields a
    null vector of unit length; "svd" also takes a hand-made b of zeros as homogeneous.

    Args:
        system: From `assemble`, an experiment, `stack`, or your own G and b.
        method: "qr" or "svd".

    Returns:
        A `Recovery`. It works under `jit`, `vmap` and `grad`; a failure is the status `invalid`.

    Example:
        >>> G = np.array([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])
        >>> recovery = jid.recover(jid.LinearSystem(G, G @ [2.0, -1.0]))
        >>> recovery.coefficients.round(9).tolist(), bool(recovery.certificate.certified)
        ([2.0, -1.0], True)
    """
    require_x64()
    check_method(method)
    require_system(system, "recover")
    return on_device(_recover_parts(system.with_readings(()), method))


def check_method(method: str) -> None:
    if method not in ("qr", "svd"):
        raise ValueError(f"method must be 'qr' or 'svd', not {method!r}.")


@host_or_jit
def _recover_parts(system: LinearSystem, method: Method) -> Recovery:
    """Equations with dictionaries of their own make a block-diagonal G."""
    found = [_recover(part, method) for part in system.parts()]
    if not system.blocks:
        return found[0]
    xp, certificates = namespace(system.G), [each.certificate for each in found]

    def spread(blocks: list[Array]) -> Array:
        columns = []
        for block, (own, _) in zip(blocks, system.blocks, strict=True):
            places = [own.index(k) if k in own else -1 for k in range(len(system.terms))]
            columns.append(xp.pad(block, ((0, 1), (0, 0)))[np.array(places)])
        return xp.column_stack(columns)

    def joined(name: str) -> Array:
        return xp.concatenate([getattr(each, name) for each in certificates])

    return Recovery(
        spread([each.coefficients for each in found]),
        Certificate(
            status=joined("status"),
            rank=xp.stack([each.rank for each in certificates]).sum(),
            error_bounds=spread([each.error_bounds for each in certificates]),
            residual=joined("residual"),
            singular_values=-xp.sort(-joined("singular_values")),
            clearance=-xp.sort(-joined("clearance")),
        ),
    )


def _recover(system: LinearSystem, method: Method) -> Recovery:
    live = scale(system)
    scaled = stop_gradient(live)
    terms, xp = scaled.terms, namespace(scaled.columns)
    found = spectrum(scaled)
    homogeneous = xp.asarray(bool(system.homogeneous))
    if system.homogeneous is None and method == "svd":
        homogeneous = xp.all(system.b == 0)

    # A null vector is the fit of one column by the others, so one column is always left out.
    count = xp.minimum(found.rank, terms - homogeneous)
    kept = independent_columns(found, count)
    inverse = _pseudo_inverse(live.columns[:, :terms], kept)
    fits = _refined(inverse, live.columns[:, :terms], live.columns)
    weakest = xp.where(count > 0, found.clearance[count - 1], xp.inf)

    # For G c = 0, the last column left out takes the place of every target.
    last = terms - 1 - xp.argmax(~kept[::-1])
    targets = xp.where(homogeneous, last, xp.arange(terms, fits.shape[1]))
    judgement = judge(scaled, kept, stop_gradient(fits), stop_gradient(inverse), weakest, targets)
    pinned = homogeneous & (xp.arange(terms) == last)
    solution = fits[:, targets] - pinned[:, None]
    deficient = found.rank < terms - homogeneous
    settled = kept | (pinned & ~deficient)
    bounds = _determined_bounds(stop_gradient(fits), judgement, settled, targets)

    term_scales = scaled.scales[:terms, None]
    units = xp.where(homogeneous, 1.0, scaled.scales[terms:]) / term_scales
    coefficients, bounds = units * solution, units * bounds
    if method == "svd":
        free = xp.isinf(bounds[:, 0])
        other = units * _by_svd(live.columns, found, count, term_scales, free, homogeneous)
        aligned = other * ratio(coefficients[last], other[last])
        other = xp.where(homogeneous & (other[last] != 0), aligned, other)
        coefficients, bounds = other, bounds + stop_gradient(xp.abs(other - coefficients))
    G, b = live.columns[:, :terms], live.columns[:, targets]
    left = b - G @ fits[:, targets]
    doubtful = deficient & ~homogeneous
    move = doubtful * if_any(
        doubtful,
        lambda: _completion(G, left, found.singular_values, count, scaled.rows),
        lambda: xp.zeros_like(solution),
    )
    coefficients, bounds = coefficients + units * move, bounds + stop_gradient(abs(units * move))
    length = xp.where(homogeneous, _signed_length(xp.where(homogeneous, coefficients, 1.0)), 1.0)
    coefficients, bounds = coefficients / length, bounds / stop_gradient(xp.abs(length))
    bounds = xp.where(homogeneous, _of_unit_vector(stop_gradient(coefficients), bounds), bounds)

    # The error in a column that was left out could hide as much of the target as it is large.
    hidden = _DROPPED_SIZE * norm((judgement.explainable[:terms] - scaled.allowance) * ~kept)
    excess = found.least_residual - judgement.explainable[targets] - hidden
    misfit = xp.where(homogeneous, found.rank == terms, excess > scaled.leeway)
    # An error of which the samples show no sign may as well have decided which terms are left out.
    unbounded = misfit | (doubtful & (excess > 0))
    valid = scaled.valid & xp.isfinite(coefficients).all(axis=0)
    status = xp.select(
        [~valid, misfit, deficient],
        [Status.INVALID, Status.MISFIT, Status.NOT_IDENTIFIABLE],
        Status.CERTIFIED,
    )
    shape = system.b.shape[1:]
    bounds = xp.where(valid & ~unbounded, bounds, np.inf).reshape(terms, *shape)
    residual = ratio(norm(left - G @ move), norm(b)) * norm(stop_gradient(b))
    certificate = Certificate(
        status=status.reshape(shape),
        rank=found.rank,
        error_bounds=without_derivative(bounds, live.columns, "error_bounds"),
        residual=xp.where(valid, residual, np.nan).reshape(shape),
        singular_values=singular_values_of(found.singular_values, G),
        clearance=without_derivative(found.clearance, live.columns, "clearance"),
    )
    return Recovery(xp.where(valid, coefficients, xp.nan).reshape(terms, *shape), certificate)


def _completion(G: Array, left: Array, spectrum: Array, count: Array, rows: Array) -> Array:
    """The move to least squares on all terms, where the rank is merely in doubt.

    Terms stay at zero only past a gap in the spectrum, if they would explain no more than chance.
    """
    xp, terms = namespace(G), G.shape[1]
    before = norm(stop_gradient(left))
    # This ridge keeps an exact dependency from magnifying the residual's rounding.
    ridge = _ROUNDED * xp.sqrt(before.max() + _ROUNDED**2)
    move = left_inverse(xp.concatenate([G, ridge * np.eye(terms)]))[:, : len(G)] @ left
    after, spare = norm(stop_gradient(left - G @ move)), xp.maximum(rows - terms, 1.0)
    explains = before**2 - after**2 > CHANCE**2 * (terms - count) * after**2 / spare
    gap = (count > 0) & (_GAP * spectrum[xp.minimum(count, terms - 1)] < spectrum[count - 1])
    return move * ((explains & (before > _ROUNDED**2)) | ~gap)


def _pseudo_inverse(matrix: Float[Array, "rows n"], kept: Bool[Array, " n"]) -> Array:
    """That of the kept columns, with zero rows for the rest.

    Unit rows stand in for the columns left out, so the QR has full rank and a true derivative.
    """
    xp = namespace(matrix)
    inverse = left_inverse(xp.concatenate([matrix * kept, xp.diag(1.0 - kept)]))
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
    terms, xp = len(fits), namespace(fits)
    relations = xp.abs(fits[:, :terms]) * ~kept
    margins = judgement.bounds[:, :terms] * ~kept
    determined = kept & (relations <= margins).all(axis=1)
    # A share in a relation that is too small to see still passes on some of the unknown term.
    leak = (relations + margins).sum(axis=1, keepdims=True)
    size = 1 + xp.abs(fits[:, targets]).sum(axis=0)
    bounds = judgement.bounds[:, targets] + UNDETERMINED_SIZE * leak * size
    # A share that may be whole leaves only that guess, which a stiff system's terms far exceed.
    return xp.where(determined[:, None] & (leak < 1), bounds, xp.inf)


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
    terms, xp = len(scales), namespace(scales)
    strong = xp.arange(terms) < count
    basis = directions(found)
    basis = xp.where(count < terms, basis / norm(basis), xp.eye(terms))
    rotated = columns[:, :terms] @ basis
    both = xp.column_stack([rotated, columns[:, terms:]])
    fits = basis @ _refined(_pseudo_inverse(rotated, strong), rotated, both)
    null, solution = basis - fits[:, :terms], fits[:, terms:]
    # Determined coefficients must not pay for shortening the others.
    movable = null * free[:, None]
    sizes = stop_gradient(norm(movable / scales))
    movable = ratio(movable, sizes)
    shift = _pseudo_inverse(movable / scales, ~strong & (sizes > 0)) @ (solution / scales)
    return xp.where(homogeneous, null[:, -1:], solution - movable @ shift)


def _of_unit_vector(vectors: Array, bounds: Array) -> Array:
    """Bounds that allow for the error in the length that a null vector was divided by."""
    xp = namespace(bounds)
    stretch = norm(xp.where(xp.isinf(bounds), 0.0, bounds))
    return xp.minimum(
        (bounds + xp.abs(vectors) * stretch) / (1 - stretch).clip(min=1e-3), bounds + 2
    )


def _signed_length(vectors: Float[Array, "terms targets"]) -> Float[Array, " targets"]:
    """The length, with the sign of the first entry that is comparable to the largest."""
    xp = namespace(vectors)
    sizes = xp.abs(stop_gradient(vectors))
    leading = xp.argmax(sizes > 0.3 * sizes.max(axis=0), axis=0, keepdims=True)
    return norm(vectors) * xp.sign(xp.take_along_axis(vectors, leading, axis=0)[0])
