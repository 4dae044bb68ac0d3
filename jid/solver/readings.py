"""What the sensors measured in one shot, kept so that studies can ask what noise would do."""

import abc
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import nonnegative

if TYPE_CHECKING:
    from jid.solver.system import LinearSystem


class Readings(eqx.Module):
    """A front end's measured arrays, and its way from them to a `LinearSystem`."""

    # Whether `columns` and `system` also work under `jit` and `grad`.
    traceable: ClassVar[bool] = True
    # The names that were set, not measured.
    inputs: eqx.AbstractVar[tuple[str, ...]]

    @property
    @abc.abstractmethod
    def values(self) -> dict[str, Array]:
        """Every array that could be noisy, by name."""

    @property
    def sensors(self) -> tuple[str, ...]:
        """The names that a single noise level applies to."""
        return tuple(name for name in self.values if name not in self.inputs)

    @property
    @abc.abstractmethod
    def noise(self) -> Mapping[str, Array]:
        """The standard deviations that the user stated, by name."""

    @abc.abstractmethod
    def columns(self, values: Mapping[str, Array]) -> Float[Array, "rows columns"]:
        """[G | b], had these values been measured."""

    @abc.abstractmethod
    def system(self, values: Mapping[str, Array], noise: Mapping[str, Array]) -> "LinearSystem":
        """The same with its error model, for values with this stated noise."""


def sensors_among(
    names: Sequence[str], inputs: Sequence[str], arrays: Collection[str]
) -> list[str]:
    """The `arrays` that were measured: all but the `inputs`, which must be among the `names`."""
    if isinstance(inputs, str) or not set(inputs) <= set(names):
        raise ValueError(f"inputs must list some of {', '.join(names)}.")
    return [name for name in arrays if name not in inputs]


def stated_noise(noise: Any, values: Mapping[str, Any], sensors: Sequence[str]) -> dict[str, Array]:
    """`noise=` as a standard deviation by name: a number, or one for every sample."""
    if noise is None:
        return {}
    levels = noise if isinstance(noise, Mapping) else dict.fromkeys(sensors, noise)
    stated = {}
    for name, level in levels.items():
        if name not in values:
            raise ValueError(f"noise names {name!r}; the names that exist are {', '.join(values)}.")
        stated[name] = nonnegative(level, "noise")
        if stated[name].shape not in ((), values[name].shape):
            raise ValueError("noise must be one number, or a dict with a number for each variable.")
    return stated
