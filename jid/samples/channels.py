"""Runs with gaps, missing values and clocks of their own, as channels on one common grid."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jid.formula.expression import shift_of
from jid.formula.formula import Formula
from jid.runtime.arrays import EPS, NumArray, mean_where, namespace
from jid.runtime.backend import each, stop_gradient, surely, totals
from jid.samples.holes import Patches, patches_for
from jid.samples.jumps import jump_times
from jid.samples.line import Line, cut, is_unbroken, line_of, long_enough
from jid.samples.plan import Plan
from jid.samples.stamps import evened, rate_errors
from jid.samples.switching import corners, without_repeats
from jid.samples.tables import unmoved

# Tables are constants of the compiled program. These are the entries in one, and for each sample.
_MOST_TABULATED, _WIDEST_ROW = 1 << 20, 16


class Run(NamedTuple):
    """A run, or a part of one, as it was stored. `stated` is its noise, and `start` its origin."""

    axes: tuple[NumArray, ...]
    variables: dict[str, NumArray]
    stated: dict[str, NumArray]
    start: NumArray

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def regular(self) -> NumArray:
        """Whether no value is missing and no axis has a gap."""
        whole = ((values == values).all() for values in self.variables.values() if values.ndim)
        return functools.reduce(operator.and_, [*map(is_unbroken, self.axes), *whole])

    def under(self, plan: Plan) -> "Run":
        """Without its repeated values, and on the even axes that it was really taken on."""
        fresh = {name: without_repeats(self.variables[name]) for name in plan.repeated}
        pairs = itertools.zip_longest(self.axes, plan.clocks)
        axes = (
            evened(axis, clock.lapse) if clock and clock.shown else axis for axis, clock in pairs
        )
        return self._replace(axes=tuple(axes), variables=self.variables | fresh)


class Channel(NamedTuple):
    """One variable. `stated` is its noise, or zero, and `eps` the rounding that it was stored with.

    It may have a `line` of its own. A series has the time `elapsed` since the start of each
    sample's run.
    """

    values: NumArray
    stated: NumArray
    eps: float
    line: Line | None = None
    elapsed: NumArray | None = None


class Reading(NamedTuple):
    """A variable is read at these `times`, one for each common time, each after its `anchors`.

    A reading is `exact` where the variable has a sample at that very time.
    """

    times: NumArray
    anchors: NumArray
    exact: NumArray


class Channels(NamedTuple):
    """`exact` holds the parameters, and `elapsed` the time since the start of each sample's run.

    Attributes:
        readings: Of the variables with lines of their own, by each spelling in the formula.
        holes: Where a field lacks any variable. There each holds its mean, unless `patches` gives
            it a value from its neighbours; the other holes stay `missing`.
        rate_errors: If any axis has a clock, a row of `stamps.rate_errors` for each.
    """

    lines: tuple[Line, ...]
    measured: dict[str, Channel]
    exact: dict[str, NumArray]
    elapsed: NumArray | None = None
    readings: Mapping[str, Reading] = {}
    holes: NumArray | None = None
    patches: Patches | None = None
    missing: NumArray | None = None
    rate_errors: NumArray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(line.size for line in self.lines)

    @property
    def values(self) -> dict[str, NumArray]:
        return {name: channel.values for name, channel in self.measured.items()}


def batches(runs: Sequence[Run], size: int) -> list[list[Run]]:
    """Runs along one axis in batches of about `size` samples; a longer one is cut into parts."""
    found: list[list[Run]] = [[]]
    filled = 0
    for run in runs:
        cuts = np.linspace(0, run.shape[0], -(-run.shape[0] // size) + 1).astype(int)
        for part in itertools.starmap(slice, itertools.pairwise(cuts)):
            if filled and filled + part.stop - part.start > size:
                found, filled = [*found, []], 0
            found[-1].append(jax.tree.map(lambda a, part=part: a[part] if a.ndim else a, run))
            filled += part.stop - part.start
    return found


def channels_of(runs: Sequence[Run], formula: Formula, plan: Plan) -> Channels:
    """Runs along one axis end to end, or one field. Regular ones are taken as they are."""
    read, regular = [run.under(plan) for run in runs], bool(plan.regular)
    data = _of_field(read[0], regular) if len(read[0].axes) > 1 else _of_series(read, formula, plan)
    if not any(plan.clocks):
        return data
    xp, stamps = namespace(*runs[0].axes), stop_gradient([run.axes for run in runs])
    errors = [xp.stack(list(map(rate_errors, axes, plan.clocks))) for axes in stamps]
    return data._replace(rate_errors=xp.stack(errors).max(axis=0))


def overlap(
    times: NumArray,
    runs: NumArray,
    lines: Sequence[Line],
    eps: float = EPS,
    places: Sequence[tuple[NumArray, NumArray]] | None = None,
    pointwise: bool = False,
) -> tuple[Line, list[tuple[NumArray, NumArray]]]:
    """The samples of each run's densest line that lie within a stretch of every other.

    A line is read at its `places`, as `_places` gives them. For a `pointwise` law, one that mostly
    has a sample there is never interpolated. Second come each line's `anchors`, and where it is
    `exact`, as in `Reading`.
    """
    xp, size = namespace(times), len(times)
    members = xp.stack([totals(line.usable, line.source, size) > 0 for line in lines])
    latest, exact = xp.cumsum(members, axis=1) - 1, members
    if places is not None:
        rows, hits = (xp.stack(column) for column in zip(*places, strict=True))
        latest, exact = (
            xp.take_along_axis(table, rows.clip(min=0), 1) for table in (latest, members)
        )
        latest, exact = xp.where(rows < 0, -1, latest), exact & hits
    anchors = latest.clip(min=0)
    ends = xp.stack([xp.stack([line.first, line.last]) for line in lines], axis=1)
    first, last = xp.take_along_axis(ends, anchors[None], axis=2)
    covered = exact | ((latest >= 0) & (anchors < last))
    densest = xp.stack([totals(member, runs, size) for member in members]).argmax(axis=0)[runs]
    kept = members[densest, xp.arange(size)]
    if pointwise:
        mostly = 4 * (exact & kept).sum(axis=1) > (covered & kept).sum(axis=1)
        covered = xp.where(mostly[:, None], exact, covered)
    labels = xp.cumsum(xp.diff(first.sum(axis=0), prepend=0) != 0)
    line = line_of(times, labels, long_enough(labels, kept & covered.all(axis=0)), eps)
    return line, list(zip(anchors[:, line.source], exact[:, line.source], strict=True))


def _places(axes: Sequence[NumArray], by: float, eps: float) -> tuple[NumArray, NumArray]:
    """The last sample up to `by` after each, or −1 before its run, and whether it is just there."""
    xp, rows, hits, start = namespace(*axes), [], [], 0
    for axis in (stored.astype(float) for stored in stop_gradient(axes)):
        slack = xp.minimum(4 * eps * (xp.abs(axis).max() + abs(by)), xp.diff(axis).min() / 4)
        found = xp.searchsorted(axis, axis + by + slack, side="right") - 1
        rows.append(xp.where(found < 0, -1, start + found))
        hits.append(abs(axis[found] - axis - by) <= slack)
        start += len(axis)
    return xp.concatenate(rows), xp.concatenate(hits)


def _of_series(runs: Sequence[Run], formula: Formula, plan: Plan) -> Channels:
    xp, lengths, regular = namespace(*runs[0].axes), [run.shape[0] for run in runs], plan.regular

    def joined(parts: Sequence[NumArray | float]) -> NumArray:
        pairs = zip(parts, lengths, strict=True)
        return xp.concatenate([xp.broadcast_to(xp.asarray(part, float), (n,)) for part, n in pairs])

    axes = [run.axes[0] for run in runs]
    arrays = {name: [run.variables[name] for run in runs] for name in sorted(runs[0].variables)}
    values = {name: joined(parts) for name, parts in arrays.items()}
    shifting = {shift.variable for shift in formula.shifts.values()}
    varying = [n for n, parts in arrays.items() if n in shifting or any(p.ndim for p in parts)]
    times, labels, eps = joined(axes), joined(range(len(runs))).astype(int), rounding_of(axes)
    elapsed = times - joined([run.start for run in runs])
    # Lines that do not depend on the values are made once for a whole batch.
    known = {n: (times == times if plan.complete else values[n] == values[n],) for n in varying}
    # What follows a jump counts as another run.
    starts = (jump_times(times, labels, values[name], order) for name, order in plan.jumping)
    labels = labels + sum(xp.cumsum(after == after) for after in starts)
    for variable, _, by in map(shift_of, plan.parted):
        late = values[variable][_places(axes, by, eps)[0].clip(min=0)]
        labels = labels + xp.cumsum(corners(*stop_gradient((times, late))))
    clocks: dict[str, Line] = {}
    readings: dict[str, Reading] = {}
    if regular:
        line = line_of(times, labels if len(runs) > 1 else None, eps=eps)
        if plan.even and xp is jnp and len(runs) == 1 and _fits_tables(line, plan):
            even = np.True_ if plan.even.surely else line.even & (unmoved(times) > 0)
            line = line._replace(tabular=even)
    elif not shifting and all(surely(mask.all()) for (mask,) in known.values()):
        line = cut(times, labels, eps=eps)
    else:
        clocks = each(lambda mask: cut(times, labels, mask, eps), known)
        used = {n: s for n in formula.spelled if (s := shift_of(n)).variable in clocks}
        lines = [clocks[shift.variable] for shift in used.values()]
        places = [_places(axes, shift.by, eps) for shift in used.values()] if shifting else None
        line, found = overlap(times, labels, lines, eps, places, formula.pointwise)
        for (name, shift), source, (anchors, exact) in zip(used.items(), lines, found, strict=True):
            at = xp.where(exact, source.times[anchors], line.times + shift.by)
            readings[name] = Reading(at, anchors, exact)

    def on_line(array: NumArray, name: str = "") -> NumArray:
        return array if regular else array[clocks.get(name, line).source]

    measured = {
        name: Channel(
            on_line(values[name], name),
            on_line(joined([run.stated.get(name, np.zeros(())) for run in runs]), name),
            rounding_of(arrays[name]),
            clocks.get(name),
            on_line(elapsed, name),
        )
        for name in varying
    }
    parameters = {name: on_line(array) for name, array in values.items() if name not in varying}
    return Channels((line,), measured, parameters, on_line(elapsed), readings)


def _fits_tables(line: Line, plan: Plan) -> bool:
    width = plan.scales[0].rows if plan.scales and plan.family == "sines" else _WIDEST_ROW
    return line.size * max(width, _WIDEST_ROW) <= _MOST_TABULATED


def _of_field(run: Run, regular: bool) -> Channels:
    xp = namespace(*run.axes)

    def line(place: int, axis: NumArray) -> Line:
        if regular:
            return line_of(axis.astype(float), eps=rounding_of([axis]))
        # A lost frame or a dead row is a longer step along its axis.
        others = tuple(k for k in range(len(run.axes)) if k != place)
        each = [(field == field).any(axis=others) for field in run.variables.values() if field.ndim]
        known = functools.reduce(operator.and_, each, axis == axis)
        return cut(axis.astype(float), known=known, eps=rounding_of([axis]))

    lines = tuple(itertools.starmap(line, enumerate(run.axes)))

    def on_lines(array: NumArray) -> NumArray:
        array = xp.asarray(array, float)
        for axis, line in enumerate(lines if array.ndim and not regular else ()):
            array = array.take(line.source, axis)
        return array

    arrays = {name: on_lines(run.variables[name]) for name in sorted(run.variables)}
    fields = {name: array for name, array in arrays.items() if array.ndim}
    holes = patches = missing = None
    if fields and not regular:
        holes = functools.reduce(operator.or_, map(xp.isnan, fields.values()))
        fields = {n: xp.where(holes, mean_where(v, ~holes), v) for n, v in fields.items()}
        patches, missing = patches_for(holes, lines, stop_gradient(list(fields.values())))
    measured = {
        name: Channel(
            values,
            xp.broadcast_to(on_lines(run.stated.get(name, np.zeros(()))), run.shape),
            rounding_of([run.variables[name]]),
        )
        for name, values in fields.items()
    }
    exact = {name: array for name, array in arrays.items() if not array.ndim}
    return Channels(lines, measured, exact, holes=holes, patches=patches, missing=missing)


def rounding_of(arrays: Sequence[NumArray]) -> float:
    return max(float(jnp.finfo(dtype).eps) for dtype in {array.dtype for array in arrays})
