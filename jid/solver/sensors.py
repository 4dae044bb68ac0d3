"""The options `inputs` and `noise`: which variables were measured, and how noisily."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax import Array

from jid.runtime.arrays import nonnegative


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
