"""Axes, and the variables measured on them, checked once."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from jid.formula.formula import check_names
from jid.runtime.arrays import is_traced, real_array, require_finite
from jid.samples.line import MIN_SAMPLES

MAX_AXES = 4


class Grid(eqx.Module):
    """Axes, and variables on them. Names are kept apart so that `jit` preserves their order."""

    axis_names: tuple[str, ...] = eqx.field(static=True)
    variable_names: tuple[str, ...] = eqx.field(static=True)
    coordinates: tuple[Array, ...]
    values: tuple[Array, ...]

    def __init__(self, axes: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
        if not (hasattr(axes, "keys") and hasattr(variables, "keys")):
            raise TypeError('Samples takes two dicts, as in Samples({"t": t}, {"x": x, "y": y}).')
        self.axis_names, self.variable_names = tuple(axes.keys()), tuple(variables.keys())
        if not 1 <= len(self.axis_names) <= MAX_AXES or not self.variable_names:
            raise ValueError(f"Samples needs 1 to {MAX_AXES} axes, and at least one variable.")
        check_names([*self.axis_names, *self.variable_names])
        self.coordinates = tuple(_axis(name, axes[name]) for name in self.axis_names)
        self.values = tuple(self._variable(name, variables[name]) for name in self.variable_names)

    @property
    def axes(self) -> dict[str, Array]:
        return dict(zip(self.axis_names, self.coordinates, strict=True))

    @property
    def variables(self) -> dict[str, Array]:
        return dict(zip(self.variable_names, self.values, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.shape[-1] for axis in self.coordinates)

    def _variable(self, name: str, values: Any) -> Array:
        array = real_array(values, f"Variable {name!r}")
        if array.shape not in ((), self.shape):
            raise ValueError(
                f"Variable {name!r} has the shape {array.shape}, "
                f"but the axes ({', '.join(self.axis_names)}) make {self.shape}."
            )
        require_finite(array, f"Variable {name!r}", missing=array.ndim == 1)
        return array


def _axis(name: str, values: Any) -> Array:
    array = real_array(values, f"Axis {name!r}")
    if array.ndim == 2 and 1 in array.shape and not is_traced(array):
        # MATLAB files hold every vector as a matrix.
        array = real_array(np.ravel(np.asarray(array)), name)
    if array.ndim != 1:
        raise ValueError(f"Axis {name!r} must be one-dimensional, not of shape {array.shape}.")
    if len(array) < MIN_SAMPLES:
        raise ValueError(
            f"Too few samples: axis {name!r} has {len(array)}, and needs at least {MIN_SAMPLES}."
        )
    require_finite(array, f"Axis {name!r}")
    if not is_traced(array):
        known = np.asarray(array)
        stalls = np.flatnonzero(np.diff(known) <= 0)
        if stalls.size:
            index = stalls[0] + 1
            raise ValueError(
                f"Axis {name!r} must increase, but {known[index]:g} follows "
                f"{known[index - 1]:g} at index {index}."
            )
    return array
