"""A mechanism as an experiment: the derivatives of its sensors by its unknowns."""

from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jid.formula.dynamics import Dynamics, Forcings
from jid.integrate.blocks import LONGEST, Integrator
from jid.integrate.flow import Flow
from jid.integrate.forcing import forcings_of
from jid.integrate.methods import with_columns
from jid.integrate.scheme import Scheme
from jid.runtime.arrays import is_traced, ratio
from jid.runtime.caching import jit
from jid.runtime.serial import serial, serially
from jid.runtime.vector.primitive import on_each_device
from jid.solver.noise import Noise
from jid.solver.system import LinearSystem

# A column's error against the integrator's tolerance, which holds for each step and not for a run.
_ACCUMULATED = 10.0
# A switch turns within this share of the span, which is also about the error that it leaves.
_TURN = 1e-6


class _Variational(eqx.Module):
    """The state, with a column beside it for its derivative by each unknown.

    A switch turns smoothly within the `lapse` of time, so that its own moment has a derivative.
    """

    field: Dynamics
    seeds: Float[Array, "parameters terms"]
    lapse: Float[Array, ""] | None

    def __call__(self, t: Array, state: Array, forcings: Forcings, name: str = "rates") -> Array:
        blur = None
        if self.lapse is not None and name == "rates":
            blur = [*(self.lapse * self.field(t, state[:, 0], forcings)), self.lapse]

        def function(y: list[Array], values: list[Array]) -> list[Array]:
            return getattr(self.field.with_values(values, blur), name)(t, y, forcings)

        return with_columns(function, state, list(self.field.values), self.seeds)


class SensitivityExperiment(eqx.Module):
    """What `Mechanism.experiment` returns. Rows run over the times, and then over the sensors."""

    field: Dynamics
    values: dict[str, Array]
    times: Float[Array, " times"]
    noise: tuple[Noise, ...]
    setup: Callable[[PyTree], Mapping[str, PyTree]] | None
    scheme: Scheme
    names: tuple[str, ...] = eqx.field(static=True)
    terms: tuple[str, ...] = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    __hash__ = object.__hash__

    @serially()
    def __call__(self, input: PyTree) -> LinearSystem:
        """Returns the `LinearSystem` of this `input`. A run that fails makes it invalid."""
        return _system(self, *self._settings(input))

    def _settings(self, input: PyTree) -> tuple[Array, Array, Forcings]:
        given = input if self.setup is None else self.setup(input)
        needed = [*self.names, *self.field.inputs, "t"]
        every = {"t": self.times, **self.values, **given} if isinstance(given, Mapping) else {}
        if set(every) != set(needed):
            raise ValueError(
                "The input, or what setup makes of it, must be a dict. With values, it must give "
                f"exactly {', '.join(needed[:-1])}."
            )
        times = jnp.asarray(every["t"], float)
        if times.ndim != 1 or len(times) < 2 or not (is_traced(times) or _ordered(times)):
            raise ValueError("times must hold the start and then later times, in order.")
        values = jnp.stack([jnp.asarray(every[name], float) for name in self.names])
        return values, times, forcings_of(self.field.with_values(values), every)


def _ordered(times: Array) -> bool:
    return bool((np.diff(times) >= 0).all() and np.ptp(np.asarray(times)) > 0)


@serial
@jit
@on_each_device
def _system(
    experiment: SensitivityExperiment, values: Array, times: Array, forcings: Forcings
) -> LinearSystem:
    count, names = len(experiment.field.parameters), experiment.names
    seeds = np.eye(len(names))[:, [names.index(term) for term in experiment.terms]]
    dynamics = experiment.field.with_values(list(values[:count]))
    jumps = bool(dynamics.levels(times[0], list(values[count:]), forcings))
    lapse = _TURN * (times[-1] - times[0]) if jumps else None
    field = _Variational(dynamics, jnp.array(seeds[:count]), lapse)
    start = jnp.column_stack([values[count:], seeds[count:]])
    flow = Flow(field, start, forcings, {}, {}, tuple(map(str, range(start.size))))
    integrator = Integrator(flow, experiment.scheme, times[np.array([0, -1])], experiment.max_steps)
    states, failed = integrator.record(times, LONGEST)
    states = jnp.where((times > times[0])[:, None, None], states.reshape(-1, *start.shape), start)
    seen = jax.vmap(lambda t, y: field(t, y, forcings, "observe"))(times[1:], states[1:])
    pairs = zip(experiment.noise, seen[..., 0].T, strict=True)
    deviations = jnp.column_stack([jnp.broadcast_to(n.deviation(y), y.shape) for n, y in pairs])
    G = ratio(seen[..., 1:], deviations[..., None]).reshape(-1, len(experiment.terms))
    error = (
        _ACCUMULATED * (experiment.scheme.rtol + (_TURN if jumps else 0.0)) * jnp.abs(G).max(axis=0)
    )
    b = G @ (values @ seeds)
    return LinearSystem(G, b, terms=experiment.terms, G_error=error, valid=~failed)
