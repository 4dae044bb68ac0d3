"""What the residual of a trajectory that misfits points to."""

from collections.abc import Iterator

import numpy as np
from scipy.fft import dct

from jid.runtime.arrays import norm, ratio
from jid.shooting.likelihood import MultipleShooting
from jid.shooting.optimum import too_loud
from jid.shooting.spectrum import input_changes, persistence

# The degree of a curve through the residual, and the share of it that a cause must explain.
_DEGREE, _MOSTLY = 4, 0.3


def causes(fit: MultipleShooting) -> list[str]:
    """In sentences: stated noise that is contradicted, and the worst sensor's likeliest cause."""
    sensors, excess = fit.field.sensors, ratio(fit.noise, fit.levels.stated)
    found = [
        f"The residual of {sensors[sensor]} is {excess[sensor]:.2g} times its stated noise."
        for sensor in np.flatnonzero(too_loud(fit))
    ]
    if fit.disturbed or fit.track.lateness:
        return found
    sensor = int(np.argmax(persistence(fit.residuals)))
    residuals = fit.residuals[read := ~np.isnan(fit.track.observed[:, sensor]), sensor]
    shares = {
        cause: _explained(shapes, residuals) for cause, shapes in _suspects(fit, sensor, read)
    }
    cause = max(shares, key=shares.__getitem__)
    if shares[cause] > _MOSTLY:
        found.append(f"{shares[cause]:.0%} of the residual of {sensors[sensor]} {cause}.")
    elif not found:
        found.append(
            f"The residual of {sensors[sensor]} follows neither its reading, the inputs nor the "
            "clock. That points to a disturbance, a filter in the sensor, or a missing state."
        )
    return found


def _suspects(
    fit: MultipleShooting, sensor: int, read: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Each cause, with the shapes that it would leave."""
    track, residuals = fit.track, fit.residuals[read, sensor]
    runs = np.repeat(np.arange(len(track.lengths)), track.lengths)[read]
    fitted, elapsed = fit.fitted[read, sensor], track.times[read]
    elapsed = elapsed - track.times[track.firsts][runs]
    yield "is a curve of the reading, as a missing term or a bent sensor leaves", _curves(fitted)
    yield "is a slow trend, as a drift or a missing slow state leaves", _curves(elapsed)
    if len(track.lengths) > 1:
        apart = (runs[:, None] == np.unique(runs)) * np.abs(fitted)[:, None]
        yield "lies between the runs, so try per_run for a parameter that may differ", apart
    for name, values in zip(fit.field.forcings, track.forcings[read, :, 0].T, strict=True):
        yield f"is a curve of {name}, which may act nonlinearly or on the sensor", _curves(values)
        yield (
            f"follows the changes of {name}, as a delay or a missing lag makes it",
            input_changes(values[:, None]),
        )
    loudest = np.argmax(abs(dct(residuals)))
    if loudest > 2 * _DEGREE:
        waves = np.outer(np.arange(len(residuals)) + 0.5, loudest + np.arange(-2, 3))
        period = 2 * len(residuals) / loudest * track.step * len(read) / read.sum()
        cause = f"is a wave of period {period:.3g}, as hum or a missing resonance leaves"
        yield cause, np.cos(np.pi * waves / len(residuals))


def _curves(values: np.ndarray) -> np.ndarray:
    return np.vander(ratio(values - values.mean(), np.ptp(values)), _DEGREE + 1)


def _explained(shapes: np.ndarray, residuals: np.ndarray) -> float:
    """The share of the variance, beyond what so many shapes would explain by chance."""
    weights, _, rank, _ = np.linalg.lstsq(unit := ratio(shapes, norm(shapes)), residuals)
    left = ratio(norm(residuals - unit @ weights), norm(residuals)) ** 2
    return float(1 - left * len(residuals) / (len(residuals) - rank)) if 2 * rank < len(unit) else 0
