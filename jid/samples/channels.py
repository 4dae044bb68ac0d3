"""Runs with gaps, missing values and clocks of their own, as channels on one common grid."""

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jid.runtime.arrays import EPS, mean_where, namespace
from jid.runtime.backend import each, surely, totals
from jid.samples.line import Line, cut, is_unbroken, line_of, long_enough
from jid.samples.switching import without_repeats


class Run(NamedTuple):
    """A run, or a part of one, as it was stored. `stated` is its noise, and `start` its origin."""

    axes: tuple[Any, ...]
    variables: dict[str, Any]
    stated: dict[str, Any]
    start: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @property
    def regular(self) -> Any:
        """Whether no value is missing and no axis has a gap."""
        whole = ((values == values).all() for values in self.variables.values() if values.ndim)
        return functools.reduce(operator.and_, [*map(is_unbroken, self.axes), *whole])

    def without_repeats(self, names: Collection[str]) -> "Run":
        fresh = {name: without_repeats(self.variables[name]) for name in names}
        return self._replace(variables=self.variables | fresh)


class Channel(NamedTuple):
    """One variable. `stated` is its noise, or zero, and `eps` the rounding that it was stored with.

    If it has a `line` of its own, `anchors` gives its last sample up to each common time. A series
    has the time `elapsed` since the start of each sample's run.
    """

    values: Any
    stated: Any
    eps: float
    line: Line | None = None
    anchors: Any = None
    elapsed: Any = None


class Channels(NamedTuple):
    """`exact` holds the parameters, and `elapsed` the time since the start of each sample's run.

    Where a field is `missing` any variable, each holds its mean.
    """

    lines: tuple[Line, ...]
    measured: dict[str, Channel]
    exact: dict[str, Any]
    elapsed: Any = None
    missing: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(line.size for line in self.lines)

    @property
    def values(self) -> dict[str, Any]:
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


def channels_of(runs: Sequence[Run], regular: bool) -> Channels:
    """Runs along one axis end to end, or one field. `regular` ones are taken as they are."""
    return _of_field(runs[0], regular) if len(runs[0].axes) > 1 else _of_series(runs, regular)


def overlap(
    times: Any, runs: Any, lines: Sequence[Line], eps: float = EPS
) -> tuple[Line, list[Any]]:
    """The samples of each run's densest line that lie within a stretch of every other.

    Second come the `anchors` of each line.
    """
    xp, size = namespace(times), len(times)
    members = xp.stack([totals(line.usable, line.source, size) > 0 for line in lines])
    latest = xp.cumsum(members, axis=1) - 1
    anchors = latest.clip(min=0)
    ends = xp.stack([xp.stack([line.first, line.last]) for line in lines], axis=1)
    first, last = xp.take_along_axis(ends, anchors[None], axis=2)
    covered = members | ((latest >= 0) & (anchors < last))
    densest = xp.stack([totals(own, runs, size) for own in members]).argmax(axis=0)[runs]
    kept = covered.all(axis=0) & members[densest, xp.arange(size)]
    labels = xp.cumsum(xp.diff(first.sum(axis=0), prepend=0) > 0)
    line = line_of(times, labels, long_enough(labels, kept), eps)
    return line, list(anchors[:, line.source])


def _of_series(runs: Sequence[Run], regular: bool) -> Channels:
    xp, lengths = namespace(*runs[0].axes), [run.shape[0] for run in runs]

    def joined(parts: Sequence[Any]) -> Any:
        pairs = zip(parts, lengths, strict=True)
        return xp.concatenate([xp.broadcast_to(xp.asarray(part, float), (n,)) for part, n in pairs])

    axes = [run.axes[0] for run in runs]
    arrays = {name: [run.variables[name] for run in runs] for name in sorted(runs[0].variables)}
    values = {name: joined(parts) for name, parts in arrays.items()}
    varying = [name for name, parts in arrays.items() if any(part.ndim for part in parts)]
    times, labels, eps = joined(axes), joined(range(len(runs))).astype(int), _eps(axes)
    elapsed = times - joined([run.start for run in runs])
    known = {name: (values[name] == values[name],) for name in varying}
    own: dict[str, Line] = {}
    anchors: dict[str, Any] = {}
    if regular:
        line = line_of(times, labels if len(runs) > 1 else None, eps=eps)
    elif all(surely(mask.all()) for (mask,) in known.values()):
        line = cut(times, labels, eps=eps)
    else:
        own = each(lambda mask: cut(times, labels, mask, eps), known)
        line, found = overlap(times, labels, list(own.values()), eps)
        anchors = dict(zip(own, found, strict=True))

    def on_line(array: Any, name: str = "") -> Any:
        return array if regular else array[own.get(name, line).source]

    measured = {
        name: Channel(
            on_line(values[name], name),
            on_line(joined([run.stated.get(name, 0.0) for run in runs]), name),
            _eps(arrays[name]),
            own.get(name),
            anchors.get(name),
            on_line(elapsed, name),
        )
        for name in varying
    }
    exact = {name: on_line(array) for name, array in values.items() if name not in varying}
    return Channels((line,), measured, exact, on_line(elapsed))


def _of_field(run: Run, regular: bool) -> Channels:
    xp, make = namespace(*run.axes), line_of if regular else cut
    lines = tuple(make(axis.astype(float), eps=_eps([axis])) for axis in run.axes)

    def on_lines(array: Any) -> Any:
        array = xp.asarray(array, float)
        for axis, line in enumerate(lines if array.ndim and not regular else ()):
            array = array.take(line.source, axis)
        return array

    arrays = {name: on_lines(run.variables[name]) for name in sorted(run.variables)}
    fields = {name: array for name, array in arrays.items() if array.ndim}
    missing = None
    if fields and not regular:
        missing = functools.reduce(operator.or_, map(xp.isnan, fields.values()))
        fields = {n: xp.where(missing, mean_where(v, ~missing), v) for n, v in fields.items()}
    measured = {
        name: Channel(
            values,
            xp.broadcast_to(on_lines(run.stated.get(name, 0.0)), run.shape),
            _eps([run.variables[name]]),
        )
        for name, values in fields.items()
    }
    exact = {name: array for name, array in arrays.items() if not array.ndim}
    return Channels(lines, measured, exact, missing=missing)


def _eps(arrays: Sequence[Any]) -> float:
    return max(float(jnp.finfo(dtype).eps) for dtype in {array.dtype for array in arrays})
