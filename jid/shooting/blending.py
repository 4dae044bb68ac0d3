"""Between two fits that take the same samples under different timings of the inputs."""

import numpy as np

from jid.runtime.arrays import ratio
from jid.shooting.likelihood import MultipleShooting
from jid.shooting.spectrum import independent

# So many standard deviations rule a timing out.
DECISIVE = 5.0


def allowed_share(best: MultipleShooting, other: MultipleShooting) -> float:
    """How much of the way from the `best` to the `other` the data allow, from 0 to 1.

    The true timing may lie between two, as under a controller that runs faster than the logger.
    """
    weights = np.sqrt(independent(best.residuals).clip(max=best.counts) / best.counts) / best.noise
    left, change = (weights * own for own in (best.residuals, other.residuals - best.residuals))
    size = np.sqrt(np.nansum(change**2))
    reach = abs(ratio(np.nansum(left * change), size)) + DECISIVE
    return float(reach / max(size, reach))
