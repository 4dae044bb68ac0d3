"""Steps in which a state jumps, as at a dose, an impact or a reset.

A jump in the derivative of order j makes j + 1 neighbouring derivatives of the next order stand out
from those on both sides. A kink stands out from one side only, and an outlier is too rough beside.
"""

import numpy as np

from jid.formula.expression import Name, nodes, shift_of
from jid.formula.formula import Formula
from jid.runtime.arrays import NumArray, latest, namespace, ratio
from jid.runtime.backend import correlate, stop_gradient, surely, totals
from jid.samples.line import Line, cut

# A jump is this many times the roughness within the first reach, and the usual one in the second.
_CLEAR, _NEAR, _FAR = 4.5, 7, 40
# One that noise hides between two samples may show between the means of this many.
_BLOCK = 4
# The RMS of a normal variable, over its geometric mean size.
_RMS_OVER_USUAL = 1.887
_HIGHEST_ORDER = 2
# The rounding of a second difference in single precision.
SINGLE = 4 * 2.0**-23
_DIGIT = 10.0


def jump_steps(line: Line, values: NumArray, order: int) -> NumArray:
    """Whether a variable on this line, or a derivative below `order`, jumps after each sample."""
    line, values = stop_gradient((line, values))
    floor, found = _level(line, values), line.entries < 0
    for span in range(1, min(order, _HIGHEST_ORDER) + 1):
        fine, clear = _excess(line, values, floor, span, 1)
        found |= _peaks(fine * clear, found, 1)
        coarse, clear = _excess(line, values, floor, span, _BLOCK)
        # A front that the samples resolve shows more between the means, and an outlier less.
        sudden = (3 * fine > _BLOCK * coarse) & (fine < 2.5 * _BLOCK * coarse)
        found |= _peaks(coarse * clear * sudden, found, _BLOCK)
    return found


def _level(line: Line, values: NumArray) -> NumArray:
    """How far apart the levels to which the values were rounded may lie, at each step.

    Rounding leaves differences that are zero but for a slip now and then, and no slip is less than
    a level. Under a fixed number of digits, the levels on the two sides of a step may differ.
    """
    xp, moves = namespace(values), values
    sizes = xp.abs(values)
    before, after = [], []
    for order in range(1, _HIGHEST_ORDER + 2):
        moves, sizes = _rolled(moves, -1) - moves, xp.maximum(sizes, _rolled(sizes, -1))
        real = (line.entries + order <= line.last) & (abs(moves) > SINGLE * sizes)
        slips = xp.where(real, abs(moves), np.inf)
        before.append(_rolled(slips[latest(real)], order + 1))
        after.append(_rolled(slips[::-1][latest(real[::-1])][::-1], -2))
    sides = xp.stack([xp.stack(before).min(axis=0), xp.stack(after).min(axis=0)])
    finer, coarser = sides.min(axis=0), sides.max(axis=0)
    level = xp.where(coarser < np.inf, xp.minimum(coarser, _DIGIT * finer), finer)
    return level + SINGLE * xp.abs(values)


def _excess(
    line: Line, values: NumArray, floor: NumArray, span: int, block: int
) -> tuple[NumArray, NumArray]:
    """How far the rates of order `span` across each step stand out, and whether that is clear."""
    xp, entries = namespace(values), line.entries

    def later(array: NumArray, blocks: int) -> NumArray:
        return _rolled(array, -blocks * block)

    def means(array: NumArray) -> NumArray:
        return sum((_rolled(array, k) for k in range(1, block)), array) / block

    # Entry k is the mean up to sample k, and then the divided difference of the means from k on.
    times, rates = means(line.position), means(values)
    for order in range(1, span + 1):
        lengths = (later(times, order) - times) * line.unit
        rates, floor = ratio(later(rates, 1) - rates, lengths), ratio(floor, xp.abs(lengths))
    inner = sum((later(rates, -k) for k in range(1, span)), rates)
    left, right = inner - span * later(rates, -span), inner - span * later(rates, 1)
    counted = (entries - block + 1 >= line.first) & (entries + (span + 1) * block <= line.last)
    roomy = counted & (entries - (span + 1) * block + 1 >= line.first)
    excess = xp.minimum(xp.abs(left), xp.abs(right)) * (left * right > 0) * roomy

    squares = xp.where(counted, later(rates, 1) - rates, 0.0) ** 2

    def roughness(reach: int) -> NumArray:
        """That of the changes in rate that this step has no part in."""
        touched, reach = (span + 1) * block, reach + block - 1
        offsets = np.arange(-reach - touched, reach + touched + 1)
        beside = 1.0 * ((offsets <= -touched) | ((offsets >= block) & (offsets < block + reach)))
        return ratio(correlate(squares, beside), correlate(1.0 * counted, beside)) ** 0.5

    # Other jumps may lie near, so a far clearer one needs only its closest neighbours smooth.
    near = roughness(_NEAR) if block > 1 else xp.minimum(roughness(_NEAR), 2.5 * roughness(2))
    clear = excess > _CLEAR * span * xp.maximum(near, floor)
    if surely(~clear.any()):
        return excess, clear
    # White noise sets a floor that chance cannot lower, as it may a few neighbours.
    return excess, clear & (excess > _CLEAR * span * _usual(squares))


def _rolled(array: NumArray, shift: int) -> NumArray:
    """NumPy's `roll` takes several times as long."""
    shift %= len(array)
    return namespace(array).concatenate([array[-shift:], array[:-shift]]) if shift else array


def _usual(squares: NumArray) -> NumArray:
    """The RMS around each entry, as its geometric mean tells it, so that jumps count for little."""
    xp, wide = namespace(squares), np.ones(2 * _FAR + 1)
    logs, count = (
        correlate(a, wide) for a in (xp.log(squares + (squares == 0)), 1.0 * (squares > 0))
    )
    return _RMS_OVER_USUAL * xp.exp(ratio(logs, count) / 2) * (count > len(wide) / 4)


def _peaks(sizes: NumArray, taken: NumArray, reach: int) -> NumArray:
    """The largest within reach, unless a jump nearby is `taken` already."""
    xp = namespace(sizes)
    if surely(~sizes.any()):
        return sizes > 0
    found = correlate(1.0 * taken, np.ones(6 * reach + 1)) == 0
    for k in range(1, reach + 1):
        found &= (sizes > xp.roll(sizes, k)) & (sizes >= xp.roll(sizes, -k))
    return found


def jump_times(times: NumArray, runs: NumArray | None, values: NumArray, order: int) -> NumArray:
    """For a record: at the sample after each jump, the middle of its step; elsewhere NaN."""
    xp, size, line = namespace(values), len(times), cut(times, runs, values == values)
    after = xp.roll(jump_steps(line, values[line.source], order), 1)
    middles = totals(after * (line.times + xp.roll(line.times, 1)) / 2, line.source, size)
    return xp.where(totals(after, line.source, size) > 0, stop_gradient(middles), np.nan)


def differentiated(formula: Formula) -> dict[str, int]:
    """The order of the highest outermost derivative of each variable of a series that has one."""
    orders: dict[str, int] = {}
    for (order, *others), integrand in formula.pieces:
        for node in nodes(integrand) if order and not others else ():
            if isinstance(node, Name):
                name = shift_of(node.name).variable
                orders[name] = max(order, orders.get(name, 0))
    return orders
