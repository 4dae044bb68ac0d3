"""`Rig`: what an apparatus allows, as plain numbers that are checked once."""

import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

from jid.runtime.arrays import whole_number
from jid.shooting.conditions import Ends, Range, checked_range
from jid.solver.noise import Noise, NoiseOption, Written

MAX_SAMPLES, MAX_SAMPLE_TIMES = 100_000, 500

Given = TypeVar("Given")
Checked = TypeVar("Checked")


@dataclass(frozen=True, init=False)
class Rig:
    """What one run of an apparatus may do, for `design_run`. All limits hold together.

    Args:
        duration: How long the run lasts, from time zero.
        limits: `(low, high)` for each input, and for any state, sensor, derivative or expression
            of them, such as `"dt(q)"`. None is no limit. They hold between samples too.
        start: Where a state starts, or `(low, high)` to let the design choose.
        slew: The fastest that an input may change, per unit of time, by name.
        rms: The largest root mean square of an input, by name. It caps the energy.
        at_rest: Whether each input starts and ends at zero, or as near as its limits allow.
        band: `(low, high)` for the inputs' frequencies, in cycles per unit of time. By default it
            follows the model's time scales.
        hold: Make the inputs of levels that each last this long, and not of sines.
        samples: How many even samples the run has. By default they follow the band.
        sample_times: Measure only this many times, and let the design choose when.
        spacing: The least time between two of those.
        sensors: The names of those to read, or how many of them the design may choose.
        noise: A standard deviation, a share of the reading such as "5%", "constant" or
            "proportional", for all sensors or by name. What is not stated is as the fit found it.

    Example:
        >>> rig = jid.Rig(10.0, {"u": (-1, 1), "dt(x)": (None, 2)}, start={"x": 0}, slew={"u": 5})
        >>> rig.limits["dt(x)"]
        (-inf, 2.0)
    """

    duration: float
    limits: dict[str, Range]
    start: dict[str, Range]
    slew: dict[str, float]
    rms: dict[str, float]
    at_rest: bool
    band: Range | None
    hold: float | None
    samples: int | None
    sample_times: int | None
    spacing: float
    sensors: int | tuple[str, ...] | None
    noise: Noise | dict[str, Noise | None] | None

    def __init__(
        self,
        duration: float,
        limits: Mapping[str, Ends] | None = None,
        *,
        start: Mapping[str, float | Ends] | None = None,
        slew: Mapping[str, float] | None = None,
        rms: Mapping[str, float] | None = None,
        at_rest: bool = False,
        band: Sequence[float] | Sequence[str] | None = None,
        hold: float | None = None,
        samples: int | None = None,
        sample_times: int | None = None,
        spacing: float | None = None,
        sensors: int | Sequence[str] | None = None,
        noise: NoiseOption = None,
    ) -> None:
        if band is not None and hold is not None:
            raise ValueError("Give a band for a multisine or a hold for held levels, not both.")
        duration = _positive(duration, "The duration")
        holds = 3 if at_rest else 1
        if hold is not None and duration < _positive(hold, "The hold") * (holds - 1e-9):
            raise ValueError("The run must last one hold at least, or three if it is at rest.")
        frequencies = None if band is None else checked_range(band, "The band")
        if frequencies and (frequencies[0] < 0 or frequencies[1] == math.inf):
            raise ValueError(f"The band must be two frequencies from zero up, not {frequencies}.")
        readings = _count(sample_times, "sample_times", 1, MAX_SAMPLE_TIMES)
        spacing = _positive(spacing, "The spacing") if spacing is not None and spacing != 0 else 0.0
        if spacing and not (readings and (readings - 1) * spacing <= duration):
            raise ValueError("A spacing needs sample_times, and a run that has room for them all.")
        vars(self).update(
            duration=duration,
            limits=_by_name(limits, "limits", checked_range),
            start=_by_name(start, "start", _start),
            slew=_by_name(slew, "slew", _positive),
            rms=_by_name(rms, "rms", _positive),
            at_rest=bool(at_rest),
            band=frequencies,
            hold=None if hold is None else float(hold),
            samples=_count(samples, "samples", 3, MAX_SAMPLES),
            sample_times=readings,
            spacing=spacing,
            sensors=_sensors(sensors),
            noise=_by_name(noise, "noise", _noise)
            if isinstance(noise, Mapping)
            else _noise(noise, "The noise"),
        )


def spelt(name: object) -> str:
    """One spelling for `dt(q, 2)` and `dt(q,2)`."""
    return re.sub(r"\s", "", str(name)).replace(",", ", ")


def _by_name(
    given: Mapping[str, Given] | None, what: str, check: Callable[[Given, str], Checked]
) -> dict[str, Checked]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by name, not {given!r}.")
    return {spelt(n): check(value, f"The {what} of {n}") for n, value in (given or {}).items()}


def _positive(value: float, what: str) -> float:
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not is_number or not 0 < value < math.inf:
        raise ValueError(f"{what} must be positive, not {value!r}.")
    return float(value)


def _count(value: object, what: str, least: int, most: int) -> int | None:
    return None if value is None else whole_number(value, what, least, most)


def _start(value: float | Ends, what: str) -> Range:
    given = np.asarray(value, object)
    ends = checked_range((given if given.ndim else given.repeat(2)).tolist(), what)
    if not math.isfinite(sum(ends)):
        raise ValueError(f"{what} must be finite, not {value!r}.")
    return ends


def _sensors(sensors: int | Sequence[str] | None) -> int | tuple[str, ...] | None:
    if sensors is None or isinstance(sensors, int | numbers.Real):
        return _count(sensors, "sensors", 1, 1_000)
    if not (names := tuple(dict.fromkeys([sensors] if isinstance(sensors, str) else sensors))):
        raise ValueError("sensors must name at least one sensor.")
    return names


def _noise(written: Written | None, what: str) -> Noise | None:
    # A rig may be described before 64-bit floats are turned on.
    with jax.enable_x64(True):
        noise = None if written is None else Noise.of(written)
    if noise is not None and noise.size is not None:
        _positive(np.asarray(noise.size).tolist(), what)
    return noise
