"""`Noise`: the one reading of the option `noise=`, and of which variables it applies to."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jid.runtime.arrays import NumArray, is_traced, namespace, nonnegative, real_array

CONSTANT, PROPORTIONAL = "constant", "proportional"
# Whoever writes one of these, or nearly, means a kind of noise and no name for a level.
_NO_NAMES = (
    *(CONSTANT, PROPORTIONAL, "relative", "additive", "multiplicative", "white", "auto", "none"),
    *("normal", "gaussian", "lognormal", "laplace", "poisson", "counts", "nan", "inf"),
)


class Noise(eqx.Module):
    """What is said of one sensor's noise.

    Attributes:
        size: The standard deviation: one number, or one for each sample. None leaves it to a fit.
        proportional: Whether that is a share of the reading.
        shared: A name for an unknown size, which all sensors that use it have in common.
    """

    size: Array | None
    proportional: bool = eqx.field(static=True, default=False)
    shared: str = eqx.field(static=True, default="")

    @classmethod
    def of(cls, written: "Self | ArrayLike | str") -> Self:
        """From a standard deviation, a share such as "2%", "constant", "proportional" or a name."""
        if isinstance(written, cls):
            return written
        if not isinstance(written, str):
            return cls(nonnegative(written, "noise"))
        text = written.strip().lower()
        if text in (CONSTANT, PROPORTIONAL):
            return cls(None, text == PROPORTIONAL)
        if text.isidentifier() and not difflib.get_close_matches(text, _NO_NAMES, cutoff=0.8):
            return cls(None, shared=written.strip())
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            raise ValueError(
                "noise must be a standard deviation, a share of the reading such as '2%', "
                f"{CONSTANT!r}, {PROPORTIONAL!r} or a name for a level that sensors share, not "
                f"{written[:40]!r}."
            ) from None
        share = text.endswith("%")
        return cls(nonnegative(number / 100 if share else number, "noise"), share)

    def deviation(self, readings: NumArray) -> Array:
        """The standard deviation of these `readings`: one number, or one for each."""
        if self.size is None:
            kind = PROPORTIONAL if self.proportional else self.shared or CONSTANT
            raise ValueError(
                f"noise={kind!r} leaves the size to a fit, but here it must be given, "
                "as in 0.01 or '2%'."
            )
        if self.size.shape not in ((), readings.shape):
            raise ValueError("noise must be one number, or a dict with a number for each variable.")
        if not self.proportional:
            return self.size
        if is_traced((self.size, readings)):
            return self.size * abs(namespace(readings).nan_to_num(readings))
        return real_array(np.asarray(self.size) * abs(np.nan_to_num(readings)), "noise")


Written = Noise | ArrayLike | str
NoiseOption = Written | Mapping[str, Written | None] | None


def noise_by_name(
    noise: NoiseOption, names: Collection[str], sensors: Sequence[str]
) -> dict[str, Noise]:
    """A dict may hold any of the `names`. Anything else applies to all the `sensors`."""
    given = noise if isinstance(noise, Mapping) else dict.fromkeys(sensors, noise)
    for name in given:
        if name not in names:
            raise ValueError(f"noise names {name!r}; the names that exist are {', '.join(names)}.")
    return {name: Noise.of(written) for name, written in given.items() if written is not None}


def stated_noise(
    noise: NoiseOption, values: Mapping[str, NumArray], sensors: Sequence[str]
) -> dict[str, Array]:
    """The standard deviation of those `values` whose noise has a stated size."""
    return {
        name: stated.deviation(values[name])
        for name, stated in noise_by_name(noise, values, sensors).items()
        if stated.size is not None
    }


def is_stated(noise: NoiseOption) -> bool:
    """Whether it gives the size of any sensor's noise."""
    given = noise.values() if isinstance(noise, Mapping) else [noise]
    return any(written is not None and Noise.of(written).size is not None for written in given)


def sensors_among(
    names: Sequence[str], inputs: Sequence[str], arrays: Collection[str]
) -> list[str]:
    """The `arrays` that were measured: all but the `inputs`, which must be among the `names`."""
    if isinstance(inputs, str) or not set(inputs) <= set(names):
        raise ValueError(f"inputs must list some of {', '.join(names)}.")
    return [name for name in arrays if name not in inputs]
