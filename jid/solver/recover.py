"""`recover`: the coefficients of a `LinearSystem`, with their certificate."""

from collections.abc import Sequence
from typing import Literal

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jid.runtime.arrays import NumArray, changed, namespace, norm, ratio, require_x64
from jid.runtime.backend import host_or_jit, if_any, on_device, stop_gradient, surely
from jid.runtime.linalg import left_inverse, solve_upper
from jid.runtime.serialisation import exportable
from jid.solver.bounds import judge
from jid.solver.certificate import Certificate, Status, status_of
from jid.solver.derivatives import with_derivative, without_derivative
from jid.solver.margins import CHANCE, GAP, SAFETY, UNDETERMINED_SIZE
from jid.solver.rank import Spectrum, directions, independent_columns, spectrum
from jid.solver.scaling import scale
from jid.solver.system import LinearSystem, require_system

Method = Literal["qr", "svd"]

# The square of this is a residual that rounding could leave.
_ROUNDED = 1e-6


@exportable
class Recovery(eqx.Module):
    """The result of `recover`.

    Attributes:
        coefficients: Of shape `(terms, targets)`, or `(terms,)` for a 1-D b; NaN if invalid.
        certificate: Whether the data determine them, and how well.
    """

    coefficients: Float[Array, "terms *targets"]
    certificate: Certificate


def recovery_of(coefficients: NumArray, valid: NumArray, certificate: Certificate) -> Recovery:
    """Without what the status rules out: a misfit has no bounds, and a failure no numbers.

    The coefficients depend on `valid` alone, so a program that needs only them has no bounds.
    """
    xp, status = namespace(coefficients), certificate.status
    bounds = xp.where(status < Status.MISFIT, certificate.error_bounds, np.inf)
    residual = xp.where(valid, certificate.residual, np.nan)
    certificate = changed(certificate, error_bounds=bounds, residual=residual)
    return Recovery(xp.where(valid, coefficients, np.nan), certificate)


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
    return on_device(recovered(system, method))


def recovered(system: LinearSystem, method: Method = "qr") -> Recovery:
    """`recover` without its checks. A known system gives NumPy's arrays."""
    return _recover_parts(system.with_readings(()), method)


@host_or_jit
def rank_of(system: LinearSystem) -> tuple[NumArray, NumArray]:
    """The `rank` and the `singular_values` of its certificate, without the work for the rest."""
    return _of_blocks([spectrum(scale(part)) for part in system.parts()])


def _of_blocks(blocks: Sequence[Spectrum | Certificate]) -> tuple[Array, Array]:
    """The rank and the singular values of a block-diagonal matrix."""
    values = [block.singular_values for block in blocks]
    xp = namespace(*values)
    return xp.stack([block.rank for block in blocks]).sum(), -xp.sort(-xp.concatenate(values))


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
        for block, (terms, _) in zip(blocks, system.blocks, strict=True):
            places = [terms.index(k) if k in terms else -1 for k in range(len(system.terms))]
            columns.append(xp.pad(block, ((0, 1), (0, 0)))[np.array(places)])
        return xp.column_stack(columns)

    def joined(name: str) -> Array:
        return xp.concatenate([getattr(each, name) for each in certificates])

    rank, singular_values = _of_blocks(certificates)
    return Recovery(
        spread([each.coefficients for each in found]),
        Certificate(
            status=joined("status"),
            rank=rank,
            error_bounds=spread([each.error_bounds for each in certificates]),
            residual=joined("residual"),
            singular_values=singular_values,
            clearance=-xp.sort(-joined("clearance")),
        ),
    )


def _recover(system: LinearSystem, method: Method) -> Recovery:
    live = scale(system)
    scaled = stop_gradient(live)
    terms, xp = scaled.terms, namespace(scaled.columns)
    found, may_be_zero = spectrum(scaled), system.homogeneous is None and method == "svd"
    homogeneous = xp.all(system.b == 0) if may_be_zero else np.asarray(bool(system.homogeneous))

    # A null vector is the fit of one column by the others, so one column is always left out.
    count = xp.minimum(found.rank, terms - homogeneous)
    upper, width = found.factor[:terms, :terms], len(found.factor)

    def targets_for(kept: NumArray) -> tuple[NumArray, NumArray]:
        """For G c = 0, the last column left out takes the place of every target."""
        last, usual = terms - 1 - xp.argmax(~kept[::-1]), np.arange(terms, width)
        return last, usual if surely(~homogeneous) else xp.where(homogeneous, last, usual)

    def reduced() -> tuple[NumArray, NumArray, NumArray]:
        kept = independent_columns(found, count)
        root = _pseudo_inverse(upper, kept)
        return kept, root, _refined(root, upper, found.factor[:terms, targets_for(kept)[1]])

    def whole() -> tuple[NumArray, NumArray, NumArray]:
        right = xp.column_stack([found.factor[:terms, terms:], scaled.valid * xp.eye(terms)])
        solved = solve_upper(xp.where(scaled.valid, upper, xp.eye(terms)), right)
        return xp.full(terms, scaled.valid), solved[:, -terms:], solved[:, :-terms]

    # An invalid system has no rank, but must not take a whole batch along the slow branches.
    kept, root, rough = if_any(scaled.valid & (count < terms), reduced, whole)
    weakest = xp.where(count > 0, found.clearance[count - 1], xp.inf)

    def fitted(places: NumArray, first: NumArray) -> tuple[NumArray, NumArray, NumArray]:
        """The fits to these columns, vectors v that give their residuals [G | b] v, and those."""
        G, b = scaled.columns[:, :terms], scaled.columns[:, places]
        # A step on the rows themselves removes the triangle's rounding.
        fits = first + root @ (root.T @ (G.T @ (b - G @ first)))
        vectors = xp.eye(width)[:, places] - xp.pad(fits, ((0, width - terms), (0, 0)))
        return fits, vectors, b - G @ fits

    last, targets = targets_for(kept)
    fits, vectors, left = fitted(targets, rough)
    judgement = judge(scaled, vectors, left, root, count, weakest, norm(found.factor[:, targets]))
    pinned = homogeneous & (xp.arange(terms) == last)
    deficient = scaled.valid & (found.rank < terms - homogeneous)
    settled = kept | (pinned & ~deficient)

    def with_relations() -> tuple[NumArray, NumArray]:
        relations, vectors, left = fitted(np.arange(terms), _refined(root, upper, upper))
        steady = scaled._replace(
            accumulated=None, biases=None, slow=None, lags=None, alternatives=None, stepping=None
        )
        margins, explained, *_ = judge(steady, vectors, left, root, count, weakest, 0.0)
        # The error in a column that was left out could hide as much of the target as it is large.
        hidden = SAFETY * norm(explained * ~kept)
        return _determined_bounds(fits, judgement.bounds, relations, margins, settled), hidden

    bounds, hidden = if_any(deficient, with_relations, lambda: (judgement.bounds, xp.zeros(())))
    fits = with_derivative(fits, _least_squares, live.columns, kept, targets)
    solution = fits - pinned[:, None]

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
    left = b - G @ fits
    doubtful = deficient & ~homogeneous

    def completed() -> tuple[NumArray, NumArray]:
        move = doubtful * _completion(G, left, found.singular_values, count, scaled.rows)
        return move, left - G @ move

    move, left = if_any(doubtful, completed, lambda: (xp.zeros_like(solution), left))
    coefficients, bounds = coefficients + units * move, bounds + stop_gradient(abs(units * move))
    if not surely(~homogeneous):
        length = _signed_length(xp.where(homogeneous, coefficients, 1.0))
        length = xp.where(homogeneous, length, 1.0)
        coefficients, bounds = coefficients / length, bounds / stop_gradient(xp.abs(length))
        bounds = xp.where(homogeneous, _of_unit_vector(stop_gradient(coefficients), bounds), bounds)

    excess = norm(found.factor[terms:, terms:]) - judgement.tolerated - hidden
    misfit = xp.where(homogeneous, found.rank == terms, excess > 0)
    valid = scaled.valid & xp.isfinite(coefficients).all(axis=0)
    shape, residual = system.b.shape[1:], ratio(norm(left), norm(b)) * norm(stop_gradient(b))
    bounds = without_derivative(bounds, live.columns, "error_bounds")
    certificate = Certificate(
        status=status_of(valid, misfit, deficient | (judgement.lost & ~homogeneous)).reshape(shape),
        rank=xp.asarray(found.rank),
        error_bounds=xp.reshape(bounds, (terms, *shape)),
        residual=xp.reshape(residual, shape),
        singular_values=xp.asarray(with_derivative(found.singular_values, _singular_values, G)),
        clearance=xp.asarray(without_derivative(found.clearance, live.columns, "clearance")),
    )
    return recovery_of(coefficients.reshape(terms, *shape), valid.reshape(shape), certificate)


def _completion(
    G: NumArray, left: NumArray, spectrum: NumArray, count: NumArray, rows: NumArray
) -> NumArray:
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
    gap = (count > 0) & (GAP * spectrum[xp.minimum(count, terms - 1)] < spectrum[count - 1])
    return move * ((explains & (before > _ROUNDED**2)) | ~gap)


def _pseudo_inverse(matrix: Float[NumArray, "rows n"], kept: Bool[NumArray, " n"]) -> NumArray:
    """That of the kept columns, with zero rows for the rest.

    Unit rows stand in for the columns left out, so the QR has full rank and a true derivative.
    """
    xp = namespace(matrix)
    inverse = left_inverse(xp.concatenate([matrix * kept, xp.diag(1.0 - kept)]))
    return inverse[:, : len(matrix)] * kept[:, None]


def _refined(inverse: NumArray, matrix: NumArray, targets: NumArray) -> NumArray:
    """inverse @ targets, with the step of iterative refinement that makes it backward stable."""
    first = inverse @ targets
    return first + inverse @ (targets - matrix @ first)


def _least_squares(columns: NumArray, kept: NumArray, targets: NumArray) -> NumArray:
    G = columns[:, : len(kept)]
    return _refined(_pseudo_inverse(G, kept), G, columns[:, targets])


def _singular_values(G: NumArray) -> NumArray:
    xp = namespace(G)
    return xp.pad(xp.linalg.svdvals(ratio(G, norm(G))), (0, max(G.shape[1] - len(G), 0)))


def _determined_bounds(
    fits: Float[NumArray, "terms targets"],
    bounds: Float[NumArray, "terms targets"],
    relations: Float[NumArray, "terms terms"],
    margins: Float[NumArray, "terms terms"],
    kept: Bool[NumArray, " terms"],
) -> Float[NumArray, "terms targets"]:
    """Bounds for the coefficients that take part in no relation, and infinity for the rest."""
    xp = namespace(fits)
    relations, margins = xp.abs(relations) * ~kept, margins * ~kept
    determined = kept & (relations <= margins).all(axis=1)
    # A share in a relation that is too small to see still passes on some of the unknown term.
    leak = (relations + margins).sum(axis=1, keepdims=True)
    bounds = bounds + UNDETERMINED_SIZE * leak * (1 + xp.abs(fits).sum(axis=0))
    # A share that may be whole leaves only that guess, which a stiff system's terms far exceed.
    return xp.where(determined[:, None] & (leak < 1), bounds, xp.inf)


def _by_svd(
    columns: Float[NumArray, "rows columns"],
    found: Spectrum,
    count: NumArray,
    scales: Float[NumArray, "terms 1"],
    free: Bool[NumArray, " terms"],
    homogeneous: NumArray,
) -> Float[NumArray, "terms targets"]:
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


def _of_unit_vector(vectors: NumArray, bounds: NumArray) -> NumArray:
    """Bounds that allow for the error in the length that a null vector was divided by."""
    xp = namespace(bounds)
    stretch = norm(xp.where(xp.isinf(bounds), 0.0, bounds))
    return xp.minimum(
        (bounds + xp.abs(vectors) * stretch) / (1 - stretch).clip(min=1e-3), bounds + 2
    )


def _signed_length(vectors: Float[NumArray, "terms targets"]) -> Float[NumArray, " targets"]:
    """The length, with the sign of the first entry that is comparable to the largest."""
    xp = namespace(vectors)
    sizes = xp.abs(stop_gradient(vectors))
    leading = xp.argmax(sizes > 0.3 * sizes.max(axis=0), axis=0, keepdims=True)
    return norm(vectors) * xp.sign(xp.take_along_axis(vectors, leading, axis=0)[0])
