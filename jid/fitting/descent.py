"""The descent on the error of a free run, for the search for a formula and for `refine`."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from jid.runtime.arrays import norm, ratio
from jid.shooting.descent import damped_step

# As a share of an output's spread: the error of a run that diverged.
DIVERGED = 30.0
# The change in an unknown that gives its slope, as a share of its usual size.
PROBE = 1e-6
# Each iteration offers these dampings, with these shares of the step, boldest first.
_DAMPINGS = np.array([0.0, 1e-9, 1e-6, 1e-4, 0.0, 1e-2, 1e-4, 1e-2])
SHARES = np.array([1.0, 1.0, 1.0, 1.0, 0.3, 1.0, 0.2, 0.03])


class WithLoss(Protocol):
    @property
    def loss(self) -> float: ...


RunT = TypeVar("RunT", bound=WithLoss)


def misses_of(observed: np.ndarray, simulated: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """As shares of the `spreads`; zero where there is no reading."""
    with np.errstate(all="ignore"):
        # These two give the limit for NaN too.
        misses = np.fmax(np.fmin((observed - simulated) / spreads, DIVERGED), -DIVERGED)
    return np.asarray(misses * ~np.isnan(observed))


def trial_steps(columns: np.ndarray) -> np.ndarray:
    """`(trials, unknowns)`, from the rows [J | r]. Each is to be taken by one of the `SHARES`."""
    sizes = norm(columns[:, :-1])
    slopes = ratio(columns[:, :-1], sizes)
    steps = damped_step(slopes.T @ slopes, -columns[:, -1] @ slopes, _DAMPINGS, sizes == 0)
    return np.asarray(ratio(steps, sizes))


def descended(
    run: RunT, stepped: Callable[[RunT], tuple[RunT, float]], iterations: int, settled: float
) -> RunT:
    """`stepped` gives the best trial, and the loss that the boldest would have in a linear run."""
    for _ in range(iterations):
        trial, promised = stepped(run)
        before, run = run, trial if trial.loss < run.loss else run
        # After a step that did just what it promised, the next would promise nothing.
        if min(before.loss - run.loss, abs(run.loss - promised)) < settled:
            break
    return run
