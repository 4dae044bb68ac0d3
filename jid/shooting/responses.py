"""What a finished fit would do under other forcings, or under a push on its state."""

import numpy as np

from jid.runtime.arrays import ratio
from jid.shooting.likelihood import MultipleShooting
from jid.shooting.segments import Segments


def response(fit: MultipleShooting, forcings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The changes in the residuals and in the gaps under other `forcings`."""
    segments = Segments(fit.track._replace(forcings=forcings), fit.field, fit.size)
    found = fit.shoot(fit.nodes, fit.point, segments)
    gaps = fit.gaps(found, fit.nodes) - fit.gaps(fit.solution, fit.nodes)
    return _finite(found.residuals - fit.solution.residuals), _finite(gaps)


def pushes_of(fit: MultipleShooting, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`(sources, segments, states)`: the gaps that a standard normal push leaves.

    The forcings come first, with noise of these `levels`, and then a disturbance in each equation.
    Second is the mean gap that each forcing's noise leaves through a curved term.
    """

    def gaps(changes: np.ndarray) -> np.ndarray:
        end = fit.shoot(fit.nodes, fit.point, fit.segments.shifted(changes)).end
        return _finite((end - fit.solution.end) / fit.scales)

    shape = len(levels), *fit.nodes.shape
    up, down = (np.reshape(list(map(gaps, np.diag(s * levels))), shape) for s in (1, -1))
    highest = np.eye(shape[2])[np.cumsum([order for _, order in fit.field.orders]) - 1]
    highest = highest[: len(highest) - fit.field.memory]
    durations = fit.segments.steps.lengths.sum(axis=1, keepdims=True)
    disturbances = highest[:, None] * np.sqrt(ratio(durations, durations.max()))
    pushes = np.concatenate([(up - down) / (2 * np.sqrt(fit.size)), disturbances])
    return pushes * fit.segments.linked[:, None], (up + down) / 2


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0, neginf=0)
