"""The size of the test functions along each axis, from how fast the data vary there."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jid.formula.expression import Derivative, Name, nodes
from jid.formula.formula import Formula
from jid.samples import sines
from jid.samples.compact.channels import Channel, Channels
from jid.samples.line import Line
from jid.samples.quadrature import difference_weights

# The solver's arrays hold 16 draws of each entry of [G | b].
_MOST_ENTRIES, _LEAST_ROWS = 600_000, 4_096
_MOST_PAIRS = 10_000
_SHORTEST_STRIDE = 2.0
# Radians to a cell. A series needs its harmonics to tell nonlinear terms apart, and gets finer
# tests still while noise stays this share of its derivative. A field has rows to spare.
_COARSEST, _FINEST, _AFFORDED = 1.25, 0.5, 3e-3
_FIELD = 1.2
# A sinusoid's second difference is as large as its first when it turns by this angle in one lag.
_ANGLE = math.pi / 3
# The signal must add this share to the noise's power in a difference before it counts.
_SIGNIFICANT = 0.1


class Scale(NamedTuple):
    """Splines of `degree` with `stride` steps to a cell, folded into at most `rows` tests.

    The data turn by about one radian in `lag` steps.
    """

    lag: float
    stride: float
    degree: int
    rows: int


def moving_names(formula: Formula) -> set[str]:
    """The variables that the formula differentiates."""
    found = (node for column in formula.columns for node in nodes(column))
    inside = (inner for node in found if isinstance(node, Derivative) for inner in nodes(node))
    return {node.name for node in inside if isinstance(node, Name)}


def choose_scales(data: Channels, formula: Formula, noise: Mapping[str, float]) -> list[Scale]:
    """`noise` is the variance of each channel's."""
    dimension, scales = len(data.lines), []
    # A field's signal often fills only a corner of it.
    least = (sines.dictionary_count(len(formula.terms)) * dimension**2) ** (1 / dimension)
    # An input may jump at every sample; the response is what sets the pace.
    names = [name for name in data.measured if name in moving_names(formula)] or list(data.measured)
    for axis, (line, order) in enumerate(zip(data.lines, formula.orders, strict=True)):
        order = max(order, 1)
        degree = order + 2
        paces = [_pace(data.measured[name], axis, order, noise[name], len(line)) for name in names]
        lag = min((each for each, _ in paces), default=len(line))
        if dimension == 1:
            noisiness = max((each for _, each in paces), default=0.0)
            stride = lag * np.clip(
                _COARSEST * (noisiness / _AFFORDED) ** (1 / (order + 0.5)), _FINEST, _COARSEST
            )
        else:
            # The highest derivative of such a spline is strongest near the data's own frequency.
            stride = _FIELD * lag * math.sqrt(12 * order / (degree + 1))
        stride = max(min(stride, len(line) / least), _SHORTEST_STRIDE)
        rows = len(line) / stride + len(line.lengths) * (degree + 1)
        scales.append(Scale(lag, stride, degree, math.ceil(rows)))
    budget = max(_MOST_ENTRIES // len(formula.columns), _LEAST_ROWS)
    for done, axis in enumerate(np.argsort([scale.rows for scale in scales])):
        rows = min(scales[axis].rows, int(budget ** (1 / (dimension - done))))
        scales[axis], budget = scales[axis]._replace(rows=rows), budget // rows
    return scales


def _pace(
    channel: Channel, axis: int, order: int, noise: float, common: int
) -> tuple[float, float]:
    """The steps, of `common` in all, per radian at the RMS frequency of this derivative.

    Second comes the noise in the derivative at that scale, as a share of its size.
    """
    values, line = channel.values, channel.lines[axis]
    others = tuple(slice(None, None, max(size // 24, 1)) for size in values.shape)
    lines = np.moveaxis(values[(*others[:axis], slice(None), *others[axis + 1 :])], axis, 0)
    lines = lines.reshape(len(line), -1) - lines.mean()
    # An odd hop does not beat with a period of two or four samples.
    places = np.arange(0, len(line), lines.size // _MOST_PAIRS | 1)
    room = (line.starts + line.lengths)[line.stretch[places]] - places
    longest = int(line.lengths.max())
    # White noise passes differences of these orders with these gains in power.
    lower, upper = (noise * math.comb(2 * k, k) for k in (order, order + 1))
    most = (longest - 1) / (order + 1)
    for lag in np.unique(np.geomspace(1, max(most, 1), 4 * longest.bit_length()).astype(int)):
        starts = places[room > (order + 1) * lag]
        if not starts.size:
            break
        stencils = starts[:, None] + lag * np.arange(order + 2)
        slope, bend = (
            _mean_square(lines, stencils[:, : k + 1], line) * math.comb(2 * k, k) - white
            for k, white in ((order, lower), (order + 1, upper))
        )
        if slope > 0 and bend >= max(
            slope, upper * max(_SIGNIFICANT, 10 / math.sqrt(starts.size * lines.shape[1]))
        ):
            angle = math.acos(1 - min(bend / slope, 2.0) / 2)
            return lag / angle * common / len(line), math.sqrt(lower / slope / lag)
    return longest / 2 / _ANGLE * common / len(line), 1.0


def _mean_square(lines: np.ndarray, stencils: np.ndarray, line: Line) -> float:
    """Of the divided differences, which do not take uneven steps for a rough signal."""
    weights = difference_weights(line.position[stencils[:1] if line.even else stencils])
    return float(np.mean((weights[:, None] @ lines[stencils]) ** 2))
