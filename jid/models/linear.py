"""A model's linearisation, and the poles and gains of a linear one."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Derivative, Expression, Name, Number
from jid.formula.orders import highest_orders
from jid.integrate.forcing import polynomial
from jid.models.text import listed, wrapped
from jid.runtime.arrays import NumArray, require_finite
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.messages import few
from jid.runtime.serial import serially

_PADE = 4
# A law in discrete time may look back on this many steps at most.
_MOST_LAGS = 2_000
# Beside the fastest pole, or a delay of one step, this is zero.
_ZERO = 1e-9


class StateMatrices(NamedTuple):
    """x′ = A x + B u and y = C x + D u. With a `step`, x′ is the next state."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray
    step: float = 0.0


def is_linear(expression: Expression) -> bool:
    """Whether a term is a constant, a variable or a derivative of one."""
    if isinstance(expression, Derivative):
        return is_linear(expression.operand)
    return isinstance(expression, Name | Number)


def linearised(
    field: Dynamics, state: Mapping[str, float], inputs: Mapping[str, float], delays: bool = True
) -> StateMatrices:
    """Without `delays`, an ODE's forcings act at once."""
    point = _by_name(state, field.states, "state") | _by_name(inputs, field.inputs, "inputs")
    highest = highest_orders(field.expressions)
    levels = np.zeros(
        (1 + max((highest[n] for n in field.forcings), default=0), len(field.sources))
    )
    levels[0] = [point[variable] for variable, _ in field.sources]
    with serially():
        found = _slopes(field, np.array([point[name] for name in field.states]), levels)
    (A, B), (C, D) = jax.tree.map(np.array, found)
    if not all(np.isfinite(matrix).all() for matrix in (A, B, C, D)):
        raise ValueError("The model has no finite slopes at this operating point.")
    lags = np.array(field.lags(np.asarray(field.values)) or [0.0] * len(field.sources), float)
    if field.discrete:
        return _of_law(field, B[:, 0], lags)
    # A state less its share of a forcing's derivative needs one derivative fewer.
    for level in range(len(levels) - 1, 0, -1):
        B[:, level - 1] += A @ B[:, level]
        D[:, level - 1] += C @ B[:, level]
    if D[:, 1:].any():
        raise ValueError("An output follows an input's derivative, which no state space can hold.")
    return _connected(field, StateMatrices(A, B[:, 0], C, D[:, 0]), lags * delays)


def response(field: Dynamics) -> str:
    """For a report. A delayed state has infinitely many poles, and gets none."""
    if field.state_delays and not field.discrete:
        return ""
    try:
        A, B, C, D, step = linearised(field, {}, {}, delays=False)
    except ValueError:
        return ""
    poles = np.linalg.eigvals(A).astype(complex)
    # Those at the origin of a law in discrete time only hold its inputs back.
    poles = poles[(poles.imag >= 0) & ((abs(poles) > _ZERO) | (not step))]
    rates = np.log(poles) / step if step else poles
    poles, rates = (array[np.argsort(-rates.real)] for array in (poles, rates))
    least = _ZERO * abs(rates).max(initial=0.0)
    lines = {"Poles in z:" if step else "Poles:": list(map(_pole, poles))}
    lines["Time constants:"] = [f"{-1 / rate.real:.4g}" for rate in rates if rate.real < -least]
    lines["Periods:"] = [f"{2 * np.pi / rate.imag:.4g}" for rate in rates if rate.imag]
    if (rates.real < -least).all():
        gains = D + C @ np.linalg.solve(bool(step) * np.eye(len(A)) - A, B)
        lines["Steady gain:"] = [
            f"{gains[j, k]:.4g} from {field.inputs[k]} to {field.sensors[j]}"
            for j, k in np.ndindex(gains.shape)
        ]
    elif field.inputs:
        lines["Steady gain:"] = ["none, since the model does not settle"]
    return "\n".join(wrapped(listed(items), f"{name:16}") for name, items in lines.items() if items)


def _pole(pole: complex) -> str:
    return f"{pole.real:z.4g} ± {pole.imag:.4g}i" if pole.imag else f"{pole.real:z.4g}"


def _by_name(given: Mapping[str, float], names: Sequence[str], what: str) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict of numbers by name.")
    spelt, found = {name.replace(" ", ""): name for name in names}, dict.fromkeys(names, 0.0)
    for name, value in given.items():
        if (key := str(name).replace(" ", "")) not in spelt:
            raise ValueError(f"{what} names {name!r}, but may name: {few(names) or 'none'}.")
        require_finite(np.asarray(value, float), name)
        found[spelt[key]] = float(value)
    return found


@fast_compile_jit
def _slopes(field: Dynamics, state: NumArray, levels: NumArray) -> tuple[tuple[Array, Array], ...]:
    """Of the rates and of the sensors, by the state and by each derivative of each forcing."""

    def both(state: Array, levels: Array) -> tuple[Array, Array]:
        taylor = levels.T / np.array([math.factorial(k) for k in range(len(levels))])
        signals = (jax.tree_util.Partial(polynomial, row, 0.0) for row in taylor)
        t, forcings = jnp.zeros(()), dict(zip(field.forcings, signals, strict=True))
        if field.discrete:
            return jnp.stack(field.successor(t, forcings)), state
        return field(t, state, forcings), jnp.stack(field.observe(t, list(state), forcings))

    return tuple(jax.jacfwd(both, (0, 1))(state, levels))


def _of_law(law: Dynamics, slopes: np.ndarray, lags: np.ndarray) -> StateMatrices:
    """The state holds each variable's earlier values, at the longest step that divides the lags."""
    if not lags.max() > 0 or lags.min() < 0:
        raise ValueError("A state space needs a law that looks back in time, and never ahead.")
    shares = [Fraction(lag / lags.max()).limit_denominator(_MOST_LAGS) for lag in lags]
    step = lags.max() / math.lcm(*(share.denominator for share in shares))
    if lags.max() > _MOST_LAGS * step or not np.allclose(
        np.array(shares, float), lags / lags.max()
    ):
        raise ValueError("The shifts of this law are no multiples of one step.")
    names, ages = [*law.states, *law.inputs], np.round(lags / step).astype(int)
    reads = [(variable, age) for (variable, _), age in zip(law.sources, ages, strict=True)]
    depths = [max((age for variable, age in reads if variable == n), default=0) for n in names]
    held = [(n, age + 1) for n, depth in zip(names, depths, strict=True) for age in range(depth)]
    # Each value that the law can read, as a row over the state and then the inputs.
    entries = [*held, *((name, 0) for name in law.inputs)]
    rows = dict(zip(entries, np.eye(len(entries)), strict=True))
    outputs = slopes @ np.array([rows[read] for read in reads])
    rows |= {(name, 0): row for name, row in zip(law.states, outputs, strict=True)}
    later, size = np.array([rows[name, age - 1] for name, age in held]), len(held)
    return StateMatrices(
        later[:, :size], later[:, size:], outputs[:, :size], outputs[:, size:], step
    )


def _connected(field: Dynamics, plant: StateMatrices, lags: np.ndarray) -> StateMatrices:
    """Each forcing of the `plant` is an input or a state, passed through its delay."""
    names, count = [*field.states, *field.inputs], len(field.states)
    reads = np.eye(len(names))[[names.index(variable) for variable, _ in field.sources]]
    blocks = [_delay(lag)[:4] for lag in lags] or [(np.zeros((0, 0)),) * 4]
    a, b, c, d = (scipy.linalg.block_diag(*parts) for parts in zip(*blocks, strict=True))
    states, inputs = reads[:, :count], reads[:, count:]
    A, B, C, D, _ = plant
    return StateMatrices(
        np.block([[A + B @ d @ states, B @ c], [b @ states, a]]),
        np.vstack([B @ d @ inputs, b @ inputs]),
        np.hstack([C + D @ d @ states, D @ c]),
        D @ d @ inputs,
    )


def _delay(lag: float) -> StateMatrices:
    if not lag:
        return StateMatrices(np.zeros((0, 0)), np.zeros((0, 1)), np.zeros((1, 0)), np.ones((1, 1)))
    if lag < 0:
        raise ValueError("A state space cannot read an input ahead of time.")
    from scipy.signal import tf2ss

    powers = np.arange(_PADE, -1, -1)
    bottom = np.array([math.comb(_PADE, k) / math.perm(2 * _PADE, k) for k in powers])
    a, b, c, d = tf2ss(bottom * (-1.0) ** powers, bottom)
    return StateMatrices(a / lag, b / lag, c, d)
