"""Runs with gaps, missing values and clocks of their own, as channels on one common grid."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jid.samples.grid.grid import Grid
from jid.samples.line import Line, overlap, stretches
from jid.samples.switching import without_repeats

Stretches = list[np.ndarray]


class Run(NamedTuple):
    """A run along one axis, or a part of one, as it was stored."""

    times: np.ndarray
    variables: dict[str, np.ndarray]
    stated: dict[str, np.ndarray]
    elapsed: np.ndarray

    def without_repeats(self, names: Collection[str]) -> "Run":
        fresh = {name: without_repeats(self.variables[name]) for name in names}
        return self._replace(variables=self.variables | fresh)

    def part(self, start: int, end: int) -> "Run":
        return jax.tree.map(lambda array: array[start:end] if array.ndim else array, self)


class Channel(NamedTuple):
    """One variable where it was measured. `stated` is its noise, or zero if nobody said.

    If it has a clock of its own, `anchors` gives its last sample up to each common time.
    """

    values: np.ndarray
    lines: tuple[Line, ...]
    eps: float
    stated: np.ndarray
    anchors: np.ndarray | None = None


class Channels(NamedTuple):
    """`exact` holds the parameters. `elapsed` is the time since the start of each sample's run."""

    lines: tuple[Line, ...]
    measured: dict[str, Channel]
    exact: dict[str, np.ndarray]
    elapsed: np.ndarray

    @property
    def values(self) -> dict[str, np.ndarray]:
        return {name: channel.values for name, channel in self.measured.items()}


def of_field(grid: Grid, names: Collection[str], stated: Mapping[str, Any]) -> Channels | None:
    """One run on several axes; None if nothing is usable."""
    cuts = [stretches(np.asarray(axis, float)) for axis in grid.coordinates]
    if not all(cuts):
        return None
    lines = tuple(_line([axis], [cut]) for axis, cut in zip(grid.coordinates, cuts, strict=True))
    whole = tuple(map(len, lines)) == grid.shape
    kept = () if whole else np.ix_(*map(np.concatenate, cuts))
    arrays = {name: np.asarray(grid.variables[name]) for name in names}
    measured = {
        name: Channel(
            values[kept].astype(float, copy=False),
            lines,
            _eps([values]),
            np.broadcast_to(np.asarray(stated.get(name, 0.0)), values.shape)[kept],
        )
        for name, values in arrays.items()
        if values.ndim
    }
    exact = {name: values.astype(float) for name, values in arrays.items() if not values.ndim}
    return Channels(lines, measured, exact, np.zeros(0))


def batches(runs: Sequence[Run], size: int) -> list[list[Run]]:
    """The runs in batches of about `size` samples; a longer one is cut into equal parts."""
    found: list[list[Run]] = [[]]
    filled = 0
    for run in runs:
        cuts = np.linspace(0, len(run.times), -(-len(run.times) // size) + 1).astype(int)
        for start, end in itertools.pairwise(cuts):
            if filled and filled + end - start > size:
                found, filled = [*found, []], 0
            found[-1].append(run.part(start, end))
            filled += end - start
    return found


def of_runs(runs: Sequence[Run]) -> Channels | None:
    """Runs end to end, each at the times of its densest variable; None if nothing is usable."""
    axes, names = [run.times for run in runs], list(runs[0].variables)
    times = [axis.astype(float) for axis in axes]
    arrays = {name: [run.variables[name] for run in runs] for name in names}
    varying = [name for name in names if any(values.ndim for values in arrays[name])]
    own = {
        name: [stretches(*pair) for pair in zip(times, arrays[name], strict=True)]
        for name in varying
    }
    common = [overlap(t, [own[name][run] for name in varying]) for run, t in enumerate(times)]
    if not any(common):
        return None
    line = _line(axes, common)

    def joined(parts: Sequence[Any], cuts: Sequence[Stretches]) -> np.ndarray:
        whole = (
            np.broadcast_to(np.asarray(p, float), t.shape)
            for p, t in zip(parts, times, strict=True)
        )
        return _joined(list(whole), cuts)

    def channel(name: str) -> Channel:
        levels = [run.stated.get(name, 0.0) for run in runs]
        values, eps = joined(arrays[name], common), _eps(arrays[name])
        if not np.isnan(values).any():
            return Channel(values, (line,), eps, joined(levels, common))
        cuts = own[name]
        anchors = _anchors(cuts, common)
        return Channel(
            joined(arrays[name], cuts), (_line(axes, cuts),), eps, joined(levels, cuts), anchors
        )

    exact = {name: joined(arrays[name], common) for name in names if name not in varying}
    elapsed = joined([run.elapsed for run in runs], common)
    return Channels((line,), {name: channel(name) for name in varying}, exact, elapsed)


def _anchors(own: Sequence[Stretches], common: Sequence[Stretches]) -> np.ndarray:
    found, before = [], 0
    for mine, shared in zip(own, common, strict=True):
        if shared:
            places = np.searchsorted(np.concatenate(mine), np.concatenate(shared), side="right")
            found.append(before + places - 1)
        before += sum(map(len, mine))
    return np.concatenate(found)


def _joined(parts: Sequence[np.ndarray], cuts: Sequence[Stretches]) -> np.ndarray:
    return np.concatenate(
        [p[np.concatenate(cut)] for p, cut in zip(parts, cuts, strict=True) if cut]
    )


def _line(axes: Sequence[Any], cuts: Sequence[Stretches]) -> Line:
    lengths = np.array([len(stretch) for cut in cuts for stretch in cut])
    return Line(_joined([np.asarray(axis, float) for axis in axes], cuts), lengths, _eps(axes))


def _eps(arrays: Sequence[Any]) -> float:
    return max(float(jnp.finfo(dtype).eps) for dtype in {array.dtype for array in arrays})
