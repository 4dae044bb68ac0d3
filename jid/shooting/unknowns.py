"""What a fit may change, and within which limits."""

from typing import NamedTuple, Self

import numpy as np

from jid.shooting.priors import Prior

# Positive limits that span this ratio put an unknown on a logarithmic scale.
_DECADES = 100.0
# Past so many unknowns that belong to one run each, they are solved for run by run.
_MOST_OWN = 64


def spans_decades(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.asarray((low > 0) & (high >= _DECADES * low) & (high < np.inf))


class Unknowns(NamedTuple):
    """Each run's start and parameters are its *slots*. An unknown may fill several.

    Attributes:
        places, fixed: `(runs, slots)`: the unknown in each, or else −1 and its value.
        units: An unknown moves by factors while it is larger than this, and by sums otherwise. So
            it may cross decades in a few steps, and still change its sign.
        own: `(runs, width)`, padded with −1: the last unknowns, if they are solved for run by run,
            so that time and memory grow in proportion to the runs. Otherwise it has no columns.
        select: `(runs, slots, columns)`: the slots' derivatives by the `shared` unknowns, and then
            by the run's `own`.
        anchored: False if the starts are left to the samples, and are none of the unknowns.
        of_noise: The unknowns that appear only in the deviation of some noise.
    """

    places: np.ndarray
    fixed: np.ndarray
    low: np.ndarray
    high: np.ndarray
    units: np.ndarray
    own: np.ndarray
    select: np.ndarray
    anchored: bool = True
    priors: tuple[tuple[int, Prior], ...] = ()
    of_noise: tuple[int, ...] = ()

    @classmethod
    def of(cls, places: np.ndarray, fixed: np.ndarray, limits: np.ndarray, shared: int) -> Self:
        by_run = [np.unique(row[row >= shared]) for row in places]
        own = np.full((len(places), max(map(len, by_run))), -1)
        for row, found in zip(own, by_run, strict=True):
            row[: len(found)] = found
        columns = np.hstack([np.tile(np.arange(shared), (len(own), 1)), own])[:, None]
        select = 1.0 * ((places[..., None] == columns) & (columns >= 0))
        return cls(places, fixed, limits[:, 0], limits[:, 1], np.ones(len(limits)), own, select)

    @staticmethod
    def solved_by_run(alone: np.ndarray) -> np.ndarray:
        """Of the unknowns that belong to one run `alone`, all or none."""
        return alone & (_MOST_OWN < alone.sum() < len(alone))

    @property
    def shared(self) -> int:
        """How many are solved for together."""
        return self.select.shape[2] - self.own.shape[1]

    @property
    def columns(self) -> np.ndarray:
        """The unknown behind each column of `select`: a row for each run, or one for all."""
        own = self.own if self.own.size else self.own[:1]
        return np.hstack([np.tile(np.arange(self.shared), (len(own), 1)), own])

    @property
    def first_uses(self) -> tuple[np.ndarray, np.ndarray]:
        """For each unknown, a run and a slot that it fills."""
        found, firsts = np.unique(self.places, return_index=True)
        return np.divmod(firsts[found >= 0], self.places.shape[1])

    @property
    def logarithmic(self) -> np.ndarray:
        return spans_decades(self.low, self.high)

    def of_runs(self, point: np.ndarray) -> np.ndarray:
        return self.fixed + padded(point)[..., self.places]

    def penalty(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As in `Prior`: the sum for all priors, and the other two for each shared unknown."""
        found = np.zeros((3, *point.shape[:-1], self.shared))
        for place, prior in self.priors:
            found[..., place] = prior.penalty(point[..., place])
        return found[0].sum(axis=-1), found[1], found[2]

    def sizes(self, point: np.ndarray) -> np.ndarray:
        return np.hypot(point, self.units)

    def moved(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        bent = self.units * np.sinh(np.arcsinh(point / self.units) + step / self.sizes(point))
        return np.where(step == 0, point, bent).clip(self.low, self.high)

    def held(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Which unknowns a descent would push through their limits."""
        count = gradient.shape[-1]
        point, low, high = point[..., :count], self.low[:count], self.high[:count]
        return (point <= low) & (gradient >= 0) | (point >= high) & (gradient <= 0)

    def pinned(self, places: int | list[int], values: float | np.ndarray) -> Self:
        low, high = self.low.copy(), self.high.copy()
        low[places] = high[places] = values
        return self._replace(low=low, high=high)


def padded(values: np.ndarray, fill: float = 0.0) -> np.ndarray:
    """With one more entry on the last axis, which is what the place −1 reads."""
    return np.concatenate([values, np.full((*values.shape[:-1], 1), fill, values.dtype)], axis=-1)
