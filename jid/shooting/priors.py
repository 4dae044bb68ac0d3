"""`Prior`: what was believed of an unknown before the data, as a penalty on a fit."""

import math
import re
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy.special import ndtri

_STEP = 1e-5


class Distribution(Protocol):
    """As one of `scipy.stats` with its parameters given."""

    def logpdf(self, x: np.ndarray, /) -> np.ndarray: ...
    def cdf(self, x: np.ndarray, /) -> np.ndarray: ...
    def ppf(self, q: np.ndarray, /) -> np.ndarray: ...


class Prior(NamedTuple):
    """A density of the unknown itself or, if there is a `base`, of its logarithm to that base."""

    distribution: Distribution
    base: float = 0.0

    @classmethod
    def of(cls, written: "Self | Distribution | str") -> Self:
        if isinstance(written, cls):
            return written
        if not isinstance(written, str) and hasattr(written, "logpdf"):
            return cls(written)  # type: ignore[arg-type]
        try:
            family, numbers, _ = re.split(r"[()]", written)  # type: ignore[arg-type]
            return cls(distribution_of(family, [float(text) for text in numbers.split(",")]))
        except (TypeError, ValueError):
            raise ValueError(
                "A prior is text such as 'normal(1, 0.2)' or 'lognormal(0, 0.5)', or a "
                f"distribution from scipy.stats, not {str(written)[:40]!r}."
            ) from None

    def quantiles(self, chances: list[float]) -> np.ndarray:
        found = self.distribution.ppf(np.array(chances))
        return self.base**found if self.base else found

    def penalty(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """−2 log of the density, half the slope of that, and the root of its information.

        The last is the slope of the standard normal variable that has the same quantile. That is
        exact for a normal or log-normal prior, and stays finite at a kink.
        """
        x, rate = values, np.ones(())
        if self.base:
            x, rate = np.log(values) / math.log(self.base), 1 / (values * math.log(self.base))
        width = np.ptp(self.distribution.ppf(np.array([0.16, 0.84]))) / 2
        step = _STEP * np.where(x != 0, np.minimum(abs(x), width), width)
        below, here, above = self.distribution.logpdf(np.array([x - step, x, x + step]))
        slopes = np.array([(above - below) / 2, above - here, here - below]) / step
        slope = np.select(list(np.isfinite(slopes)), list(slopes), 0.0)
        z = ndtri(self.distribution.cdf(x))
        root = np.where(abs(z) < 5, np.exp(here + z**2 / 2) * math.sqrt(2 * np.pi), 1 / width)
        # A flat prior tells nothing between its ends.
        return -2 * here, -slope * rate, np.where((above == here) & (below == here), 0, root * rate)


def distribution_of(family: str, numbers: list[float]) -> Distribution:
    """With PEtab's names and parameters."""
    # This takes half a second to import.
    from scipy import stats

    match re.sub(r"[\s_-]", "", family.lower()), numbers:
        case "normal" | "laplace" | "cauchy" as name, [centre, scale]:
            found = getattr(stats, "norm" if name == "normal" else name)(centre, scale)
        case "lognormal", [centre, scale]:
            found = stats.lognorm(scale, scale=math.exp(centre))
        case "loglaplace", [centre, scale] if scale:
            found = stats.loglaplace(1 / scale, scale=math.exp(centre))
        case "uniform", [low, high]:
            found = stats.uniform(low, high - low)
        case "loguniform", [low, high]:
            found = stats.loguniform(low, high)
        case "gamma", [shape, scale]:
            found = stats.gamma(shape, scale=scale)
        case "chisquare", [freedom]:
            found = stats.chi2(freedom)
        case "exponential" | "rayleigh" as name, [scale]:
            found = (stats.expon if name == "exponential" else stats.rayleigh)(scale=scale)
        case _:
            found = None
    if found is None or not np.isfinite(found.ppf(0.5)):
        raise ValueError(f"jid has no prior {family!r} with the parameters {numbers}.")
    return found
