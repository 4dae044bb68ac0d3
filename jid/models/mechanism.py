"""`Mechanism`: equations with named parameters, and the sensors that watch them."""

from collections.abc import Callable, Mapping, Sequence

import diffrax
import equinox as eqx
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jid.formula.dynamics import Dynamics
from jid.formula.equations import dynamics_of_text
from jid.formula.expression import Functions
from jid.integrate.scheme import Scheme
from jid.models.sensitivity import SensitivityExperiment
from jid.models.simulation import (
    MOST_STEPS,
    RTOL,
    Numbers,
    Signal,
    at_values,
    simulate,
    values_by_name,
)
from jid.models.text import wrapped
from jid.ode.experiment import MAX_STEPS
from jid.runtime.arrays import real_array, require_x64, whole_number
from jid.runtime.serialisation import Picklable
from jid.solver.noise import NoiseOption, noise_by_name


class Mechanism(Picklable):
    """ODEs with named parameters, of which sensors may see only a part.

    Each name that is no state, input, function or `t` is a parameter. The unknowns are the
    parameters and the starts, such as `"S(0)"` and `"dt(q)(0)"`, at a record's first time.

    Args:
        equations: One for each state, of any order, and linear in the highest derivatives. Others
            may name an expression, as `flow = k*x` does, or be events: `when t > lag: x = x + 1`.
        observe: Each sensor's expression, by name. By default each state is a sensor. A sensor
            may look back on a state, as the total `S(t - 7) - S` does.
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

    field: Dynamics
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
        self.field = dynamics_of_text(self.equations, observe, inputs, functions or {})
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
        return self.field.starts

    @property
    def unknowns(self) -> tuple[str, ...]:
        """The parameters, and then the starts."""
        return self.field.unknowns

    def simulate(
        self,
        values: Mapping[str, ArrayLike],
        times: Numbers,
        inputs: Mapping[str, Signal] | None = None,
        *,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float = RTOL,
        max_steps: int = MOST_STEPS,
    ) -> dict[str, Array]:
        """Integrate the equations. With functions as inputs, `jit`, `vmap` and `grad` apply.

        A model with events, or with a sensor that looks back, runs on the host by jid's own steps.

        Args:
            values: A number for each of the `unknowns`.
            times, inputs, solver, rtol, max_steps: As for `Model.simulate`.

        Returns:
            Each state and each sensor at `times`. A sensor hides a state of the same name.
        """
        return simulate(*at_values(self.field, values), times, inputs, solver, rtol, max_steps)

    def experiment(
        self,
        values: Mapping[str, ArrayLike],
        times: Numbers,
        setup: Callable[[PyTree], Mapping[str, PyTree]] | None = None,
        *,
        known: Sequence[str] = (),
        noise: NoiseOption = None,
        solver: diffrax.AbstractSolver | None = None,
        rtol: float = RTOL,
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
            noise: Each sensor's standard deviation, or a share of its reading such as "2%". Its
                rows are divided by that.
            solver, rtol, max_steps: As for `ODEExperiment`.

        Returns:
            A function from an input to a `LinearSystem`, whose terms are the unknowns.
        """
        self.field.require_plain("An experiment")
        left_out = self.field.by_name(dict.fromkeys(known), "known")
        if len(left_out) == len(self.unknowns):
            raise ValueError("Everything is known, so there is nothing to determine.")
        sensors = self.field.sensors
        levels = noise_by_name(1.0 if noise is None else noise, sensors, sensors)
        if len(levels) < len(sensors):
            raise ValueError(f"noise must give a level for each of {', '.join(sensors)}.")
        return SensitivityExperiment(
            field=self.field,
            values=values_by_name(self.field, values),
            times=real_array(times, "times").astype(float),
            noise=tuple(levels[name] for name in sensors),
            setup=setup,
            scheme=Scheme(diffrax.Dopri8() if solver is None else solver, rtol),
            names=self.unknowns,
            terms=tuple(name for name in self.unknowns if name not in left_out),
            max_steps=whole_number(max_steps, "max_steps", 1, 10**9),
        )

    def __str__(self) -> str:
        sensors = [n if n == text else f"{n} = {text}" for n, text in self._observe]
        kinds = {"States": self.states, "Inputs": self.inputs, "Parameters": self.parameters}
        return "\n".join(
            wrapped(", ".join(names) or "none", f"{kind}:".ljust(12))
            for kind, names in (kinds | {"Sensors": sensors}).items()
        )
