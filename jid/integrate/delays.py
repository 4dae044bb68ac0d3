"""A run of a model with delayed states, on fixed steps that are no longer than any delay."""

import itertools
import math

import numpy as np
from jax import Array

from jid.formula.dynamics import Dynamics, Forcings
from jid.integrate.fixed import FixedSteps, ModelStepper, Recall, path_of
from jid.integrate.forcing import PiecewiseCubic
from jid.runtime.arrays import is_traced
from jid.runtime.compiling import is_outermost

# A kink comes back after each delay, one derivative smoother. Past this many it does no harm.
_ECHOES, _MOST_ECHOED = 3, 6
# No step is longer than this share of the span, or the second where no error can be checked.
_LONGEST, _LONGEST_TRACED = 1 / 128, 1 / 4_096
_MOST_SUBSTEPS = 64


def march(
    field: Dynamics, start: Array, times: np.ndarray, signals: Forcings, rtol: float, max_steps: int
) -> Array:
    """The states at known `times`. Among the `signals`, a delayed state stands for its past."""
    delays, span = field.state_delays, times[-1] - times[0]
    sums = itertools.combinations_with_replacement([0.0, *delays[:_MOST_ECHOED]], _ECHOES)
    sampled = (signal for signal in signals.values() if isinstance(signal, PiecewiseCubic))
    knots = [np.asarray(signal.knots) for signal in sampled if not is_traced(signal.knots)]
    marks = np.concatenate([times[0] + np.r_[list(map(sum, sums)), delays], *knots])
    marks = np.union1d(times, marks[(marks > times[0]) & (marks < times[-1])])
    traced = is_traced((field, start, signals)) or not is_outermost()
    longest = min([*delays, span * (_LONGEST_TRACED if traced else _LONGEST)])
    counts, substeps = np.ceil(np.diff(marks) / longest - 1e-9).clip(min=1), 1
    stepper = ModelStepper(field, "checked", signals)
    while True:
        if counts.sum() * substeps > max_steps:
            raise RuntimeError(f"The run needs over {max_steps:,} steps: raise max_steps or rtol.")
        places = np.r_[0, np.cumsum(counts * substeps)].astype(int)
        # Steps of no length at the end let runs of like size share their compiled code.
        grid = np.interp(np.arange(2 ** int(places[-1] - 1).bit_length() + 1), places, marks)
        recall = Recall.of(field, grid[:-1], np.diff(grid))
        steps = FixedSteps(grid[:-1], np.diff(grid), {}, recall)
        states, error = path_of(stepper, start, steps, recall.depth if traced else len(grid))
        if traced or error <= rtol or substeps >= _MOST_SUBSTEPS:
            return states[places[np.searchsorted(marks, times)]]
        factor = 1.2 * (error / rtol) ** 0.2 if np.isfinite(error) else 8
        substeps = min(math.ceil(substeps * factor), _MOST_SUBSTEPS)
