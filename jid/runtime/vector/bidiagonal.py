"""Singular values alone: Householder's reflections to two diagonals, and then the dqds iteration.

The largest entry of the matrix is near `SCALE`, so that the squares of its singular values can be
multiplied and inverted, down to those of 1e-120 times the largest.
"""

import math

from jid.runtime.arrays import EPS
from jid.runtime.vector.arrays import Buffer, Kind, Lazy
from jid.runtime.vector.reflections import reflector, sums
from jid.runtime.vector.scalars import FLOAT, INT, Place, Scalar, Variable, where
from jid.runtime.vector.sorting import insertion_sort
from jid.runtime.vector.tiles import registers

SCALE = 2.0**200
# Any square may err by the first, and the second stands for zero wherever it would divide.
_NEGLIGIBLE, _ZERO = 1e-135, 1e-150
# A value takes about four sweeps, and the first of a large cluster some hundreds.
_MOST_SWEEPS_EACH = 1_000


def singular_values(x: Lazy) -> Lazy:
    """Those of a matrix that is not wide, largest first."""
    code, size, varying = x.code, x.shape[1], x.kind.varying
    # The first entry beside the diagonal and the last on it only spare the loops a test.
    diagonal, beside = (Buffer(code, Kind((size + 1,), FLOAT, varying)) for _ in range(2))
    _bidiagonalise(x, diagonal, beside)
    stop, sweeps = Variable(code, size, INT, False), Variable(code, 0, INT, False)
    shift, total = Variable(code, 0.0, FLOAT, varying), Variable(code, 0.0, FLOAT, varying)
    with code.repeat() as require:
        total.value += shift.value
        shift.value = _sweep(diagonal, beside, stop.value, shift.value, total.value)
        with code.repeat() as require_found:
            require_found(stop.value > 0)
            require_found(~(diagonal[stop.value - 1] > 0).any())
            stop.value -= 1
        sweeps.value += 1
        require((stop.value > 0) & (sweeps.value < _MOST_SWEEPS_EACH * size))
    insertion_sort(size, diagonal)

    def value(place: Place) -> Scalar:
        square = -diagonal[place]
        return where((square > 0) & (square < _NEGLIGIBLE), 0.0, square.intrinsic("sqrt"))

    return Lazy(code, Kind((size,), FLOAT, varying), value, 8)


def _bidiagonalise(x: Lazy, diagonal: Buffer, beside: Buffer) -> None:
    """Write the squares of the two diagonals.

    The reflections from the left and the right subtract u yᵀ + z vᵀ. That is put off until the next
    step reads each column anyway, so the matrix passes through the cache once in a step.
    """
    code, (rows, size), varying = x.code, x.shape, x.kind.varying
    count, per_vector = registers()
    width = min(count // (4 * per_vector), 4)
    # A column of zeros comes first, and more fill the last tile. Each column ends up holding its u.
    work = Buffer(code, Kind((size + width + 1, rows), FLOAT, varying))
    y, v = (Buffer(code, Kind((size + width + 1,), FLOAT, varying)) for _ in range(2))
    z, image = (Buffer(code, Kind((rows,), FLOAT, varying)) for _ in range(2))
    for row in code.range(0, rows):
        z[row] = 0.0
        for column in code.range(0, size):
            work[column + 1, row] = x[row, column]
        for column in (0, *range(size + 1, work.shape[0])):
            work[column, row] = 0.0
    for column in code.range(0, y.shape[0]):
        y[column] = v[column] = 0.0
    beside[0] = diagonal[size] = 0.0

    for top in code.range(0, size):
        first, second = top + 1, top + 2
        left, right = y[first], v[first]
        for row in code.range(top, rows):
            work[first, row] = work[first, row] - work[top, row] * left - z[row] * right
            image[row] = 0.0
        tau = reflector(work, (first,), top, rows)
        diagonal[top] = work[first, top] * work[first, top] + _ZERO
        work[first, top] = 1.0
        for start in code.range(second, size + 1, width):
            tile = [start + k for k in range(width)]
            pending = [(y[column], v[column]) for column in tile]
            dots = [Variable(code, 0.0, FLOAT, varying) for _ in tile]
            for row in code.range(top, rows):
                old, change, new = work[top, row], z[row], work[first, row]
                for column, (left, right), dot in zip(tile, pending, dots, strict=True):
                    entry = work[column, row] = work[column, row] - old * left - change * right
                    dot.value += new * entry
            # The top row after this reflection is the next v but for its head and its scale.
            for column, dot in zip(tile, dots, strict=True):
                y[column] = tau * dot.value
                v[column] = work[column, top] - y[column]
            heads = [v[column] for column in tile]
            for row in code.range(first, rows):
                terms = (work[j, row] * head for j, head in zip(tile, heads, strict=True))
                image[row] = sum(terms, image[row])
        head = v[second]
        tau = reflector(v, (), second, size + 1)
        length, v[second] = v[second], 1.0
        beside[first] = length * length
        (overlap,) = sums(v, second, size + 1, lambda column: [y[column] * v[column]], 1)
        scale = where(tau == 0, 0.0, 1.0 / (head - length))
        for row in code.range(first, rows):
            along = scale * (image[row] - length * work[second, row])
            z[row] = tau * (along - work[first, row] * overlap)


def _sweep(diagonal: Buffer, beside: Buffer, stop: Scalar, shift: Scalar, total: Scalar) -> Scalar:
    """Lower all eigenvalues of BBᵀ by `shift`, to a `total` so far, and return the next shift.

    This is Fernando and Parlett's dqds, which keeps the digits of each while the shift stays below
    the least. A row that has come apart from its neighbours keeps minus its eigenvalue from then
    on, wherever it lies. So no lane waits for another until the end.
    """
    code, size, varying = diagonal.code, diagonal.shape[0] - 1, diagonal.kind.varying
    tolerance = 2 * EPS * total + _NEGLIGIBLE
    # Once shifts gain nothing, a pivot of zero carries the least eigenvalue to the bottom.
    floor = where(shift == 0, tolerance, _ZERO)
    pivot = Variable(code, diagonal[0] - shift, FLOAT, varying)
    # The traces of (BBᵀ)⁻¹ and of its square, the last row's share in each, and the rows left.
    above, share, square_share, trace, square_trace, count = (
        Variable(code, 0.0, FLOAT, varying) for _ in range(6)
    )
    for row in code.range(0, stop):
        before, below, following = diagonal[row], beside[row + 1], diagonal[row + 1]
        rest, link = where(pivot.value < floor, _ZERO, pivot.value), above.value
        entry = rest + below
        reciprocal = 1.0 / entry
        pivot.value = rest * following * reciprocal - shift
        above.value = below * following * reciprocal
        apart = (link <= tolerance) & (link * entry <= tolerance * tolerance)
        link, alone = where(apart, 0.0, link), apart & (below == 0)
        beside[row] = link
        diagonal[row] = where(alone, where(before > 0, -(total + entry), before), entry)
        reciprocal, last = where(alone, 0.0, reciprocal), share.value
        share.value = reciprocal + link * reciprocal * last
        carried = link * reciprocal * (square_share.value + last * last)
        square_share.value = share.value * share.value + carried
        trace.value += share.value
        square_trace.value += square_share.value
        count.value += where(alone, 0.0, 1.0)
    # Laguerre's step from below never passes the least root. The margin covers all rounding.
    rows, margin = count.value, 40 * size * EPS
    spread = rows * (1 + margin) * square_trace.value - trace.value * trace.value
    step = (1 - margin) * rows / (trace.value + ((rows - 1.0) * spread).intrinsic("sqrt"))
    return where(step > tolerance * (1 / math.sqrt(size**3)), step, 0.0)
