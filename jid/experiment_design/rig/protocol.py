"""`Protocol`: a designed run, as its rig needs it, and what it is expected to give."""

import csv
import io
import math
import os
from collections.abc import Callable

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jid.experiment_design.result import Design
from jid.io.atomic import write_atomically
from jid.models.text import wrapped

_MOST_TIMES_SHOWN = 40


class Protocol(Design):
    """The result of `design_run`: a `Design`, with all that the rig needs. Print it for a report.

    Attributes:
        inputs: Each input, as a function of time.
        start: Where each state starts.
        sample_times: When to read the sensors. Times that nearly coincide are repeated readings.
        sensors: Which to read.
        run: The times `"t"`, and at those the inputs and the predicted states and sensors. They are
            even times, each change of a held level, and the `sample_times`.
        band: The inputs' lowest and highest frequency, or None if there is no multisine.
        values: Each aim's present value.
        standard_errors: Each aim's after the run; infinite if it is undetermined. None unless the
            noise is known.
        comparison: The error of each conventional run as a multiple of this one's.
        certificate: That of the likelihood fit to this run without noise.
        history: The criterion at each step of each start, with the penalty for passing limits.
        notes: What else to know, in sentences.
    """

    start: dict[str, float]
    sample_times: np.ndarray
    sensors: tuple[str, ...] = eqx.field(static=True)
    run: dict[str, np.ndarray]
    band: tuple[float, float] | None
    aims: tuple[str, ...] = eqx.field(static=True)
    aim_values: np.ndarray
    notes: tuple[str, ...] = eqx.field(static=True)

    @property
    def inputs(self) -> dict[str, Callable[[ArrayLike], Array]]:
        return self.input

    @property
    def values(self) -> dict[str, float]:
        return dict(zip(self.aims, self.aim_values.tolist(), strict=True))

    @property
    def standard_errors(self) -> dict[str, float] | None:
        if self.predicted_error is None:
            return None
        return dict(zip(self.aims, self.predicted_error.tolist(), strict=True))

    def to_dict(self) -> dict[str, object]:
        """Returns plain JSON values, in which an infinite number is None."""

        def finite(numbers: dict[str, float]) -> dict[str, float | None]:
            return {name: x if math.isfinite(x) else None for name, x in numbers.items()}

        return {
            "status": str(self.status),
            "start": self.start,
            "t": self.run["t"].tolist(),
            "inputs": {name: self.run[name].tolist() for name in self.inputs},
            "sample_times": self.sample_times.tolist(),
            "sensors": list(self.sensors),
            "band": self.band and list(self.band),
            "standard_errors": self.standard_errors and finite(self.standard_errors),
            "comparison": finite(self.comparison),
            "notes": list(self.notes),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `run` as CSV to `path`. A failure leaves any file of that name as it was.

        If the sample times are uneven, a last column says how many readings to take in each row.
        """
        text, columns = io.StringIO(), list(self.run.items())
        if not self._evenly_read:
            columns.append(("readings", (self.run["t"][:, None] == self.sample_times).sum(axis=1)))
        names, values = zip(*columns, strict=True)
        csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(names)
        csv.writer(text, lineterminator="\n").writerows(np.array(values).T.tolist())
        write_atomically(path, lambda file: file.write(text.getvalue().encode()))

    @property
    def _evenly_read(self) -> bool:
        even = np.linspace(0, self.run["t"][-1], len(self.sample_times))
        return len(even) > 2 and bool(np.allclose(self.sample_times, even))

    def __str__(self) -> str:
        times = self.sample_times
        when = f"{len(times):,} even samples"
        if not self._evenly_read:
            when = ", ".join(f"{t:.4g}" for t in times[:_MOST_TIMES_SHOWN])
            when = f"t = {when}, …" if len(times) > _MOST_TIMES_SHOWN else f"t = {when}"
        ratios = [
            f"{name} {ratio:.3g}×" if ratio < math.inf else f"{name} fails"
            for name, ratio in self.comparison.items()
        ]
        parts = {
            "Start:": ", ".join(f"{name} = {value:.6g}" for name, value in self.start.items()),
            "Band:": self.band and "{:.4g} to {:.4g} cycles per unit of time".format(*self.band),
            "Read:": f"{', '.join(self.sensors)} at {when}",
            "Others:": ratios and f"against this run's error, {', '.join(ratios)}",
        }
        lines = [self._headline]
        lines += [wrapped(text, label.ljust(8)) for label, text in parts.items() if text]
        lines += [
            f"  {name} stays between {values.min():.4g} and {values.max():.4g}"
            for name, values in list(self.run.items())[1:]
        ]
        if self.standard_errors:
            lines.append("Standard errors to expect:")
        for name, error in (self.standard_errors or {}).items():
            shown = f"± {error:.2g}" if error < math.inf else "is undetermined"
            lines.append(f"  {name} = {self.values[name]:.4g} {shown}")
        return "\n".join([*lines, *(wrapped(note, "  - ") for note in self.notes)])
