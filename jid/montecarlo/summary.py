"""What trials add up to, in arrays whose size does not grow with their number."""

from typing import NamedTuple

import numpy as np

from jid.montecarlo.verdict import status_counts, trial_status
from jid.runtime.arrays import NumArray, namespace
from jid.runtime.backend import totals
from jid.solver.certificate import Certificate, Status
from jid.solver.recover import Recovery

_DECADES, _BINS_PER_DECADE = 40, 100


class Histogram(NamedTuple):
    """A histogram of logarithms, which gives quantiles to about 1 %, and the largest value."""

    counts: NumArray
    largest: NumArray

    @classmethod
    def of(cls, values: NumArray, counted: NumArray) -> "Histogram":
        xp = namespace(values)
        values = xp.where(counted, values, 0.0)
        decades = xp.log10(values.clip(10.0**-_DECADES, 10.0**_DECADES)) + _DECADES
        bins = xp.round(_BINS_PER_DECADE * decades).astype(int)
        counts = totals(counted, bins, 2 * _DECADES * _BINS_PER_DECADE + 1).astype(int)
        return cls(counts, xp.asarray(values.max(initial=0.0)))

    def joined(self, other: "Histogram") -> "Histogram":
        return Histogram(self.counts + other.counts, np.maximum(self.largest, other.largest))

    def __str__(self) -> str:
        bins = np.searchsorted(
            np.cumsum(self.counts), np.array([0.05, 0.5, 0.95]) * self.counts.sum()
        )
        values = np.where(
            bins < len(self.counts) - 1, 10 ** (bins / _BINS_PER_DECADE - _DECADES), np.inf
        )
        low, median, high = np.minimum(values, self.largest)
        return f"median {median:.1e}, 5–95 % {low:.1e} to {high:.1e}, largest {self.largest:.1e}"


class Summary(NamedTuple):
    """`mean` and `squares` (about it) are of the coefficients in the trials that did not fail."""

    counts: NumArray
    mean: NumArray
    squares: NumArray
    bounds: Histogram
    conditions: Histogram

    @classmethod
    def of(cls, trials: Recovery, homogeneous: bool, counted: NumArray) -> "Summary":
        """Of the `counted` trials, in NumPy or on the device that holds them."""
        certificate, values = trials.certificate, trials.coefficients
        status, xp = trial_status(certificate), namespace(values)
        ran = counted & (status != Status.INVALID)
        rows = ran.reshape(-1, *[1] * (values.ndim - 1))
        mean = values.sum(axis=0, where=rows) / xp.maximum(ran.sum(), 1)
        return cls(
            status_counts(certificate, homogeneous, counted),
            mean,
            ((values - mean) ** 2).sum(axis=0, where=rows),
            Histogram.of(_largest_bounds(certificate), counted & (status == Status.CERTIFIED)),
            Histogram.of(certificate.condition, ran),
        )

    @property
    def ran(self) -> int:
        return int(self.counts[: Status.INVALID].sum())

    def joined(self, other: "Summary") -> "Summary":
        """Chan's update, which keeps the digits of a spread far smaller than the mean."""
        shift, share = other.mean - self.mean, other.ran / max(self.ran + other.ran, 1)
        return Summary(
            self.counts + other.counts,
            self.mean + share * shift,
            self.squares + other.squares + self.ran * share * shift**2,
            self.bounds.joined(other.bounds),
            self.conditions.joined(other.conditions),
        )


def best_first(certificate: Certificate, counted: NumArray | None = None) -> NumArray:
    """The trials by status, then by rank, then by their largest error bound that exists.

    Those that are not `counted` come last.
    """
    keys = _largest_bounds(certificate), -certificate.rank, trial_status(certificate)
    return namespace(*keys).lexsort(keys if counted is None else (*keys, ~counted))


def _largest_bounds(certificate: Certificate) -> NumArray:
    bounds = certificate.error_bounds.reshape(len(certificate.error_bounds), -1)
    return bounds.max(axis=1, where=namespace(bounds).isfinite(bounds), initial=0.0)
