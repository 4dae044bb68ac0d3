"""`Noise`: the one reading of the option `noise=`, and of which variables it applies to."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jid.formula.expression import evaluate
from jid.formula.statements import parsed, plain_names
from jid.runtime.arrays import NumArray, is_traced, namespace, nonnegative, real_array
from jid.runtime.messages import few

CONSTANT, PROPORTIONAL = "constant", "proportional"
NORMAL, LAPLACE, COUNTS = "normal", "laplace", "counts"
# In an expression for a deviation, this is what the sensor would read with no noise.
READING = "y"
_FAMILY = re.compile(r"(log)?-?(normal|laplace)\s*(?:\((.+)\))?", re.IGNORECASE | re.DOTALL)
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
        family: That of a likelihood which is stated in full, or nothing. It is one of the
            logarithms if the noise is `proportional`.
        expression: That of the family's scale. The `size` is one if it has no unknown names.
    """

    size: Array | None
    proportional: bool = eqx.field(static=True, default=False)
    shared: str = eqx.field(static=True, default="")
    family: str = eqx.field(static=True, default="")
    expression: str = eqx.field(static=True, default="")

    @classmethod
    def of(cls, written: "Self | ArrayLike | str") -> Self:
        """From any of the forms that docs/noise.md lists."""
        if isinstance(written, cls):
            return written
        if not isinstance(written, str):
            return cls(nonnegative(written, "noise"))
        text = written.strip().lower()
        if text in (CONSTANT, PROPORTIONAL):
            return cls(None, text == PROPORTIONAL)
        if text == COUNTS:
            return cls(nonnegative(1.0, "noise"), family=COUNTS)
        if law := _FAMILY.fullmatch(written.strip()):
            return cls._of_law(law[2].lower(), law[3] or "", bool(law[1]))
        if text.isidentifier() and not difflib.get_close_matches(text, _NO_NAMES, cutoff=0.8):
            return cls(None, shared=written.strip())
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            if not text.isidentifier() and re.search(r"[-+*/^(]", text) and "%" not in text:
                return cls._of_law(NORMAL, written, logarithmic=False)
            raise ValueError(
                "noise must be a standard deviation, a share of the reading such as '2%', "
                f"{CONSTANT!r}, {PROPORTIONAL!r}, 'lognormal', {LAPLACE!r}, {COUNTS!r}, a name "
                f"or an expression, not {written[:40]!r}."
            ) from None
        share = text.endswith("%")
        return cls(nonnegative(number / 100 if share else number, "noise"), share)

    @classmethod
    def _of_law(cls, family: str, expression: str, logarithmic: bool) -> Self:
        if expression:
            parsed(expression, ())
        closed = expression and set(plain_names([expression])) <= {READING}
        size = nonnegative(1.0, "noise") if closed else None
        return cls(size, logarithmic, family=family, expression=expression)

    @property
    def law(self) -> str:
        """The likelihood that is stated in full, as it may be written; or nothing."""
        if not self.family:
            return ""
        return (
            "log" * self.proportional + self.family + f"({self.expression})" * bool(self.expression)
        )

    def deviation(self, readings: NumArray) -> Array:
        """The standard deviation of these `readings`: one number, or one for each."""
        if self.size is None:
            kind = PROPORTIONAL if self.proportional else self.family or CONSTANT
            raise ValueError(
                f"noise={self.expression or self.shared or kind!r} leaves the size to a fit such "
                "as jid.estimate, but here it must be given, as in 0.01 or '2%'."
            )
        if self.family:
            return self._by_law(namespace(readings).nan_to_num(readings))
        if self.size.shape not in ((), readings.shape):
            raise ValueError("noise must be one number, or a dict with a number for each variable.")
        if not self.proportional:
            return self.size
        if is_traced((self.size, readings)):
            return self.size * abs(namespace(readings).nan_to_num(readings))
        return real_array(np.asarray(self.size) * abs(np.nan_to_num(readings)), "noise")

    def _by_law(self, readings: NumArray) -> Array:
        xp = namespace(readings)
        if self.family == COUNTS:
            # A count of zero does not show that its mean is zero.
            return real_array(xp.sqrt(xp.maximum(readings, 1.0)), "noise")
        scale = abs(evaluate(parsed(self.expression, ()), lambda _: xp.asarray(readings), {}, xp))
        scale = scale * (2**0.5 if self.family == LAPLACE else 1.0)
        return real_array(scale * abs(readings) if self.proportional else scale, "noise")


Written = Noise | ArrayLike | str
NoiseOption = Written | Mapping[str, Written | None] | None


def noise_by_name(
    noise: NoiseOption, names: Collection[str], sensors: Sequence[str]
) -> dict[str, Noise]:
    """A dict may hold any of the `names`. Anything else applies to all the `sensors`."""
    given = noise if isinstance(noise, Mapping) else dict.fromkeys(sensors, noise)
    for name in given:
        if name not in names:
            raise ValueError(f"noise names {name!r}; the names that exist are {few(names)}.")
    return {name: Noise.of(written) for name, written in given.items() if written is not None}


def stated_noise(
    noise: NoiseOption, values: Mapping[str, NumArray], sensors: Sequence[str]
) -> dict[str, Array]:
    """The standard deviation of those `values` whose noise has a stated size, or a column."""
    found = {}
    for name, stated in noise_by_name(noise, values, sensors).items():
        if stated.shared in values:
            found[name] = real_array(abs(values[stated.shared]), "noise")
        elif stated.size is not None or stated.shared or stated.expression:
            found[name] = stated.deviation(values[name])
    return found


def is_stated(noise: NoiseOption) -> bool:
    """Whether it gives the size of any sensor's noise."""
    given = noise.values() if isinstance(noise, Mapping) else [noise]
    stated = (Noise.of(written) for written in given if written is not None)
    return any(each.size is not None or each.shared for each in stated)


def sensors_among(
    names: Sequence[str], inputs: Sequence[str], arrays: Collection[str]
) -> list[str]:
    """The `arrays` that were measured: all but the `inputs`, which must be among the `names`."""
    if isinstance(inputs, str) or not set(inputs) <= set(names):
        raise ValueError(f"inputs must list some of {few(names)}.")
    return [name for name in arrays if name not in inputs]
