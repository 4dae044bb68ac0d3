"""`Samples`: variables measured on a grid, checked once."""

from collections.abc import Mapping

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jid.formula.formula import check_names, expand
from jid.runtime.arrays import is_traced, real_array, require_finite
from jid.samples.line import MIN_SAMPLES
from jid.solver.system import Entries

MAX_AXES = 4
_MOST_CANDIDATE_VARIABLES = 14
_SCRAMBLED_POINTS = 100_000


class Samples(eqx.Module):
    """Variables measured along time, or on a grid. It is a pytree, and may hold traced arrays.

    Args:
        axes: One to four axes by name. Each increases, evenly or not, and has at least 8 points.
        variables: Arrays by name, with one dimension per axis in the order of the axes. NaN marks a
            missing value. A single number counts as an exact parameter.

    Example:
        >>> t = np.linspace(0.0, 5.0, 200)
        >>> data = jid.Samples({"t": t}, {"x": np.exp(-t), "mass": 2.0})
        >>> data.shape, list(data.variables)
        ((200,), ['x', 'mass'])
    """

    # Names are kept apart so that `jit` preserves their order.
    axis_names: tuple[str, ...] = eqx.field(static=True)
    variable_names: tuple[str, ...] = eqx.field(static=True)
    coordinates: tuple[Array, ...]
    values: tuple[Array, ...]

    def __init__(self, axes: Mapping[str, Entries], variables: Mapping[str, Entries]) -> None:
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

    @classmethod
    def from_channels(
        cls, channels: Mapping[str, tuple[Entries, Entries]], axis: str = "t"
    ) -> "Samples":
        """Variables on clocks of their own, with NaN wherever one was not read.

        Args:
            channels: Such as `{"x": (times, values), "y": (times, values)}`.
            axis: The name of the common axis.

        Returns:
            `Samples` at the times of all the channels.
        """
        if not isinstance(channels, Mapping) or {len(pair) for pair in channels.values()} != {2}:
            raise TypeError('from_channels takes a dict such as {"x": (times, values)}.')
        each = {n: cls({axis: t}, {n: values}) for n, (t, values) in channels.items()}
        times = np.unique(np.concatenate([grid.coordinates[0] for grid in each.values()]))
        variables = {}
        for name, grid in each.items():
            variables[name] = np.full(len(times), np.nan, grid.values[0].dtype)
            variables[name][np.searchsorted(times, grid.coordinates[0])] = grid.values[0]
        return cls({axis: times}, variables)

    def scrambled(self) -> "Samples":
        """Make data on which only identities hold, to tell those from facts about the experiment.

        Returns:
            Samples of unrelated smooth functions, in the range of each variable.
        """
        random = np.random.default_rng(0)
        count = min(int(_SCRAMBLED_POINTS ** (1 / len(self.shape))), 1_000)
        axes = {
            name: np.linspace(axis[0], axis[-1], count)
            for name, axis in jax.device_get(self.axes).items()
        }
        mesh = np.meshgrid(*[np.linspace(0, 1, count)] * len(axes), indexing="ij")

        def like(values: np.ndarray) -> np.ndarray:
            if values.ndim == 0:
                return values
            waves = random.uniform(-2 * np.pi, 2 * np.pi, (12, len(mesh))) * min(count / 60, 6)
            phases = np.tensordot(waves, mesh, 1).T + random.uniform(0, 2 * np.pi, 12)
            field = np.sin(phases).sum(axis=-1).T
            low, high = np.nan_to_num([np.fmin.reduce(values, None), np.fmax.reduce(values, None)])
            size = max(high - low, abs(low) / 2, abs(high) / 2) or 1.0
            return low + size * (field - field.min()) / np.ptp(field)

        variables = {name: like(np.asarray(v, float)) for name, v in self.variables.items()}
        return Samples({name: axes[name] for name in self.axis_names}, variables)

    def candidates(self) -> list[str]:
        """List the terms that advice may try on a fit that misses one.

        Returns:
            Monomials, sines and spatial derivatives of the variables, simplest first.
        """
        names = [name for name, values in self.variables.items() if values.ndim]
        if not 0 < len(names) <= _MOST_CANDIDATE_VARIABLES:
            return ["1", *names]
        degree = 3 if len(names) <= 6 else 2
        space = [axis for axis in self.axis_names if axis != "t" and len(self.shape) > 1]
        shapes = ["d{a}({v})", "d{a}({v}, 2)", "d{a}({v}^2)", "d{a}({v}, 3)", "d{a}({v}, 4)"]
        return [
            *expand(f"poly({', '.join(names)}, degree={degree})"),
            *(shape.format(a=axis, v=name) for shape in shapes for axis in space for name in names),
            *(f"{function}({name})" for function in ("sin", "cos") for name in names),
        ]

    def _variable(self, name: str, values: object) -> Array:
        array = real_array(values, f"Variable {name!r}")
        if array.shape not in ((), self.shape):
            raise ValueError(
                f"Variable {name!r} has the shape {array.shape}, "
                f"but the axes ({', '.join(self.axis_names)}) make {self.shape}."
            )
        require_finite(array, f"Variable {name!r}", missing=array.ndim > 0)
        return array


def _axis(name: str, values: object) -> Array:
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
