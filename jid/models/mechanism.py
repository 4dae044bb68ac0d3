"""`Mechanism`: equations with named parameters, and the sensors that watch them."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
from jax import Array
from jaxtyping import PyTree

from jid.formula.expression import Functions
from jid.formula.parametric import ParametricDynamics
from jid.integrate.scheme import Scheme
from jid.models import simulation
from jid.models.sensitivity import SensitivityExperiment, as_forcings
from jid.models.text import wrapped
from jid.ode.experiment import MAX_STEPS
from jid.runtime.arrays import real_array, require_finite, require_x64, whole_number
from jid.runtime.serial import serially
from jid.runtime.serialisation import Picklable


class Mechanism(Picklable):
    """ODEs with named parameters, of which sensors may see only a part.

    Each name that is no state, input, function or `t` is a parameter. The unknowns are the
    parameters and the starts, such as `"S(0)"` and `"dt(q)(0)"`, at a record's first time.

    Args:
        equations: One for each state, of any order, and linear in the highest derivatives.
        observe: Each sensor's expression, by name. By default each state is a sensor.
        inputs: The names that are set from outside, as functions of time. One may act late, by a
            number or by a parameter, as in `u(t - tau)`.
        functions: Your own elementwise JAX functions, by the name used in the equations.

    Example:
        >>> model = jid.Mechanism(["dt(S) = -b*S*I", "dt(I) = b*S*I - g*I"], observe={"cases": "I"})
        >>> model.unknowns
        ('b', 'g', 'S(0)', 'I(0)')
        >>> run = model.simulate({"b": 0.002, "g": 0.5, "S(0)": 760, "I(0)": 3}, times=[0, 5])
        >>> round(float(run["cases"][-1]))
        196
    """

    field: ParametricDynamics
    equations: tuple[str, ...] = eqx.field(static=True)
    _observe: tuple[tuple[str, str], ...] = eqx.field(static=True)

    def __init__(
        self,
        equations: str | Sequence[str],
        observe: Mapping[str, str] | Sequence[str] | None = None,
        inputs: Sequence[str] = (),
        functions: Functions | None = None,
    ) -> None:
        require_x64()
        self.equations = (equations,) if isinstance(equations, str) else tuple(equations)
        if observe is not None and not isinstance(observe, Mapping):
            observe = {name: name for name in ([observe] if isinstance(observe, str) else observe)}
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        self.field = ParametricDynamics(self.equations, observe, inputs, functions or {})
        self._observe = tuple((observe or {name: name for name in self.field.sensors}).items())

    @property
    def observe(self) -> dict[str, str]:
        """Each sensor's expression, by name."""
        return dict(self._observe)

    @property
    def states(self) -> tuple[str, ...]:
        """The entries of the state, such as `("q", "dt(q)")`."""
        return self.field.states

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.field.inputs

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.field.parameters

    @property
    def starts(self) -> tuple[str, ...]:
        return tuple(f"{label}(0)" for label in self.states)

    @property
    def unknowns(self) -> tuple[str, ...]:
        """The parameters, and then the starts."""
        return (*self.parameters, *self.starts)

    @serially()
    def simulate(
        self,
        values: Mapping[str, Any],
        times: Any,
        inputs: Mapping[str, Any] | None = None,
        *,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float = 1e-10,
        max_steps: int = 2**21,
    ) -> dict[str, Array]:
        """Integrate the equations. With functions as inputs, `jit`, `vmap` and `grad` apply.

        Args:
            values: A number for each of the `unknowns`.
            times, inputs, solver, rtol, max_steps: As for `Model.simulate`.

        Returns:
            Each state and each sensor at `times`. A sensor hides a state of the same name.
        """
        numbers, count = list(self._complete(values).values()), len(self.parameters)
        field, inputs = self.field.with_values(numbers[:count]), inputs or {}
        scheme = Scheme(diffrax.Tsit5() if solver is None else solver, rtol)
        max_steps = whole_number(max_steps, "max_steps", 1, 10**9)
        if set(inputs) != set(self.inputs):
            raise ValueError(f"inputs must give exactly: {', '.join(self.inputs) or 'none'}.")
        times = simulation.increasing(times, "times")
        forcings = as_forcings(field, numbers, signals_of(self, inputs, times))
        states = simulation.simulate(field, numbers[count:], times, forcings, scheme, max_steps)
        seen = jax.vmap(lambda t, y: field.observe(t, y, forcings))(times, list(states.values()))
        return states | dict(zip(field.sensors, seen, strict=True))

    def experiment(
        self,
        values: Mapping[str, Any],
        times: Any,
        setup: Callable[[PyTree], Mapping[str, Any]] | None = None,
        *,
        known: Sequence[str] = (),
        noise: float | Mapping[str, float] | None = None,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float = 1e-10,
        max_steps: int = MAX_STEPS,
    ) -> SensitivityExperiment:
        """Make an experiment for `monte_carlo`, `fewest_shots` or `design`.

        Its G holds the derivatives of every sensor at every time by the unknowns, and its b is G
        times their values. With `noise`, GᵀG is the Fisher information.

        Args:
            values: A number for each of the `unknowns` that the input does not set.
            times: The start, and then each time at which the sensors are read. Repeat the start
                to read them there too.
            setup: `setup(input)` returns a dict: each of the `inputs` as a function of time, a
                number for any unknown, and perhaps other times as `"t"`. Without it, the input is
                that dict.
            known: The unknowns that are not to be estimated, such as a start that is set.
            noise: Each sensor's standard deviation, by which its rows are divided.
            solver, rtol, max_steps: As for `ODEExperiment`.

        Returns:
            A function from an input to a `LinearSystem`, whose terms are the unknowns.
        """
        left_out = self.by_name(dict.fromkeys(known), "known")
        if len(left_out) == len(self.unknowns):
            raise ValueError("Everything is known, so there is nothing to determine.")
        levels = noise if isinstance(noise, Mapping) else dict.fromkeys(self.observe, noise or 1.0)
        if set(levels) != set(self.observe):
            raise ValueError(f"noise must give a level for each of {', '.join(self.observe)}.")
        return SensitivityExperiment(
            field=self.field,
            values=self._numbers(values),
            times=real_array(times, "times").astype(float),
            noise=real_array([levels[name] for name in self.observe], "noise"),
            setup=setup,
            scheme=Scheme(diffrax.Dopri8() if solver is None else solver, rtol),
            names=self.unknowns,
            terms=tuple(name for name in self.unknowns if name not in left_out),
            max_steps=whole_number(max_steps, "max_steps", 1, 10**9),
        )

    def by_name(self, given: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
        """Returns `given` with its keys spelt as in `unknowns`; an error names `what` it is."""
        if not isinstance(given or {}, Mapping):
            raise TypeError(f"{what} must be a dict by name, such as {{{self.unknowns[0]!r}: …}}.")
        spelt, found = {name.replace(" ", ""): name for name in self.unknowns}, {}
        for name, value in (given or {}).items():
            if (key := str(name).replace(" ", "")) not in spelt:
                close = [f"{key}(0)"] if f"{key}(0)" in spelt else []
                close = close or difflib.get_close_matches(key, spelt, 1)
                raise ValueError(
                    f"{what} names {name!r}, but the unknowns are {', '.join(self.unknowns)}."
                    + "".join(f" Did you mean {own!r}?" for own in close)
                )
            found[spelt[key]] = value
        return found

    def _numbers(self, values: Mapping[str, Any]) -> dict[str, Array]:
        found = {
            n: real_array(v, n).astype(float) for n, v in self.by_name(values, "values").items()
        }
        for name, value in found.items():
            require_finite(value, name)
            if value.shape:
                raise ValueError(f"{name} must be one number; use jax.vmap for a batch.")
        return found

    def _complete(self, values: Mapping[str, Any]) -> dict[str, Array]:
        found = self._numbers(values)
        if missing := [name for name in self.unknowns if name not in found]:
            raise ValueError(f"values lacks {', '.join(missing)}.")
        return {name: found[name] for name in self.unknowns}

    def __str__(self) -> str:
        sensors = [n if n == text else f"{n} = {text}" for n, text in self._observe]
        kinds = {"States": self.states, "Inputs": self.inputs, "Parameters": self.parameters}
        return "\n".join(
            wrapped(", ".join(names) or "none", f"{kind}:".ljust(12))
            for kind, names in (kinds | {"Sensors": sensors}).items()
        )


def signals_of(
    model: Mechanism, inputs: Mapping[str, Any], times: Array, hold: int | None = None
) -> dict[str, Any]:
    """Each input as a function of time. Samples are joined as `hold` says in `cubics`."""
    field = model.field
    pairs = zip(field.forcings, field.sources, strict=True)
    smooth = {name for own, (name, _) in pairs if own in field.differentiated_forcings}
    return {n: simulation.signal(n, v, times, n in smooth, hold=hold) for n, v in inputs.items()}
