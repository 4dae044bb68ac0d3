"""`Series`: one run as its table has it, and how that becomes `Samples`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jid.samples.samples import Samples

# A step is this many times the changes next to it.
_ABRUPT = 3.0
# Readings at one time may differ by the first share of their range, and if noisy, by the second.
_SLIGHT, _NOISY = 0.05, 0.5
# A logger repeats a time now and then. Past this share, the times are rounded or replicated.
_MOST_REPEATED = 0.25
# The part of an interval that a step at the first time takes.
_INSTANT = 1e-9


class Series(NamedTuple):
    """The rows of one run, however few.

    Attributes:
        times: They never fall. Rows of one time stay apart, in the order in which they were logged.
        columns: Floats for each time, with NaN for an empty cell; or a single number.
        label: What the table calls this run, if it has several.
        traits: For each column of text or of its label, the cell that holds for the whole run, or
            None if it varies.
    """

    times: np.ndarray
    columns: dict[str, np.ndarray]
    label: str = ""
    traits: Mapping[str, object] = {}

    def samples(self) -> Samples:
        """With one row for each time."""
        try:
            times, columns = self.times, self.columns
            if not np.diff(times).all():
                varying = {name: values for name, values in columns.items() if values.ndim}
                times, merged = _merged(times, varying)
                columns = columns | merged
            return Samples({"t": times}, columns)
        except ValueError as error:
            where = f"In the run {self.label}: " if self.label else ""
            raise ValueError(f"{where}{error}") from None


def _merged(
    times: np.ndarray, columns: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Of readings at one time the last counts. They differ slightly, or lie across a step."""
    differs, far, steps = np.zeros((3, len(times)), bool)
    for values in columns.values():
        rows = np.flatnonzero(~np.isnan(values))
        if len(rows) < 2:
            continue
        changes, span = np.abs(np.diff(values[rows])), np.ptp(values[rows])
        repeated = (np.diff(times[rows]) == 0) & (changes > 0)
        around = np.maximum(np.r_[0, changes[:-1]], np.r_[changes[1:], 0])
        allowed = np.clip(_ABRUPT * np.quantile(changes, 0.9), _SLIGHT * span, _NOISY * span)
        differs[rows[1:]] |= repeated
        far[rows[1:]] |= repeated & (changes > allowed)
        steps[rows[1:]] |= repeated & (changes > allowed) & (changes > _ABRUPT * around)
    doubled = np.unique(times[differs & ~steps])
    if len(doubled) > _MOST_REPEATED * len(np.unique(times)):
        raise ValueError(
            f"Many times, such as {doubled[0]:g}, come twice with different values. If the table "
            "holds several runs, name their column with --run; if the times were rounded, give "
            "the step with --dt."
        )
    if len(clashes := times[far & ~steps]):
        raise ValueError(
            f"The readings are far apart where the time {clashes[0]:g} comes twice: correct or "
            "remove one of those rows."
        )
    # No earlier sample shows what a step at the first time started from, so both sides are kept.
    opening = np.flatnonzero(steps & (times == times[0]))
    if len(opening) and times[-1] > times[0]:
        second = times[times > times[0]][0]
        after = max(times[0] + _INSTANT * (second - times[0]), np.nextafter(times[0], second))
        times = np.r_[times[: opening[0]], np.maximum(times[opening[0] :], after)]
    distinct, places = np.unique(times, return_inverse=True)
    merged = {}
    for name, values in columns.items():
        known = ~np.isnan(values)
        merged[name] = np.full(len(distinct), np.nan, values.dtype)
        merged[name][places[known]] = values[known]
    return distinct, merged
