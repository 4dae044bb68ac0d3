"""`Protocol`: the experiments that ranges for each variable allow, as a design problem."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.experiment_design.design import design
from jid.experiment_design.projections import limit_amplitude
from jid.experiment_design.result import Design
from jid.fitting.model import Model
from jid.montecarlo.samplers import FourierSeries

Ranges = Mapping[str, Sequence[float]]


class Protocol:
    """An input holds the start and a series for each forcing, all scaled to lie within ±1."""

    def __init__(
        self, model: Model, duration: float, limits: Ranges, starts: Ranges, harmonics: int
    ) -> None:
        if not 0 < duration < math.inf:
            raise ValueError(f"The duration must be positive, not {duration!r}.")
        labels = [label.replace(" ", "") for label in model.states]
        governed = [name for name, _ in model.field.orders]
        for given, allowed in ((limits, [*governed, *model.forcings]), (starts, labels)):
            if unknown := [name for name in given if name not in allowed]:
                raise ValueError(f"{unknown[0]!r} is not one of {', '.join(allowed)}.")
        ranges = {
            **{label: (0.0,) for label in labels if label not in governed},
            **limits,
            **starts,
        }
        if missing := [name for name in [*labels, *model.forcings] if name not in ranges]:
            also = "" if missing[0] in model.forcings else f", or --start {missing[0]}=VALUE"
            raise ValueError(
                f"Say what {missing[0]} may be, with --limit {missing[0]}=LOW:HIGH{also}."
            )
        self.model, self.duration, self.harmonics = model, duration, harmonics
        self.starts = np.array([(ranges[label][0], ranges[label][-1]) for label in labels])
        self.ranges = {name: limits[name] for name in model.forcings}
        self.limits = {
            name: (limits[name][0], limits[name][1]) for name in governed if name in limits
        }
        if not np.ptp(self.starts, axis=1).any() and not model.forcings:
            raise ValueError(
                "The start is fixed and the model has no input: nothing is left to design."
            )

    def setup(self, input: Any) -> tuple[Array, dict[str, Any]]:
        start, series = input

        def forcing(name: str) -> Any:
            return lambda t: _between(self.ranges[name], series[name](t))

        return _between(self.starts.T, start), {name: forcing(name) for name in series}

    def design(
        self, formula: str | Sequence[str] | None, samples: int, noise: Any, steps: int, key: Array
    ) -> Design:
        experiment = self.model.experiment(
            (0.0, self.duration), self.setup, formula=formula, samples=samples
        )
        # Gentle enough to keep within the limits, and uneven enough to lie on no symmetry.
        random = np.random.default_rng(0)
        waves = 0.1 / self.harmonics * random.normal(size=(len(self.ranges), 2, self.harmonics + 1))
        series = {
            n: FourierSeries(wave[0], wave[1], self.duration)
            for n, wave in zip(self.ranges, waves, strict=True)
        }
        first = random.uniform(-0.2, 0.2, len(self.starts)), series
        return design(
            experiment,
            first,
            project=limit_amplitude(1.0),
            limits=self.limits,
            noise=noise,
            steps=steps,
            key=key,
        )

    def run(self, input: Any, samples: int) -> dict[str, np.ndarray]:
        """The times, the forcings and the predicted states."""
        times, (start, forcings) = np.linspace(0.0, self.duration, samples), self.setup(input)
        applied = {name: forcing(times) for name, forcing in forcings.items()}
        series = {"t": times, **applied, **self.model.simulate(start, times, forcings)}
        return {name: jax.device_get(values) for name, values in series.items()}


def _between(ends: Any, share: Array) -> Array:
    low, high = ends
    return jnp.asarray((low + high) / 2 + (high - low) / 2 * share)
