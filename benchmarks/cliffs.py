"""What an ordinary line in a user's field costs, against a plain spelling of much the same field.

python benchmarks/cliffs.py [FIELD ...]

The times are those of the processor, summed over its cores, for one trial of a repeated study.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from tables import show

import jid

jax.config.update("jax_enable_x64", True)

TRIALS, END = 1_024, 20.0
RANDOM = np.random.default_rng(0)
KNOTS = np.linspace(0.0, END, 41)
LEVELS = RANDOM.normal(size=len(KNOTS))


class Case(NamedTuple):
    """`make` builds an experiment around one of the two spellings, and gives the mean start."""

    make: Callable
    written: Callable
    plain: Callable


def forced(force):
    def field(t, y, args):
        return jnp.array([y[1], force(t) - 0.2 * y[1] - y[0] - y[0] ** 3])

    signals = {"f": lambda t, y, args: force(t)}
    formula = "dt(v) ~ f + poly(x, v, degree=3)"
    return jid.ODEExperiment(field, formula, ("x", "v"), (0, END), signals=signals), np.zeros(2)


def sines(t):
    return jnp.sin(1.3 * t) + 0.5 * jnp.cos(2.1 * t)


def spring(pull):
    def field(t, y, args):
        return jnp.array([y[1], -0.1 * y[1] - y[0] - pull(y)])

    signals = {"f": lambda t, y, args: pull(y)}
    experiment = jid.ODEExperiment(
        field, "dt(v) ~ x + v + f", ("x", "v"), (0, END), signals=signals
    )
    return experiment, np.array([2.0, 0.0])


def double_pendulum(solve):
    def field(t, y, args):
        (a, b), (u, v) = y[:2], y[2:]
        cosine, sine = jnp.cos(a - b), jnp.sin(a - b)
        mass = jnp.array([[2.0, cosine], [cosine, 1.0]])
        forces = jnp.array([-sine * v**2 - 2 * jnp.sin(a), sine * u**2 - jnp.sin(b)])
        return jnp.concatenate([y[2:], solve(mass, forces)])

    experiment = jid.ODEExperiment(field, "dt(a), dt(b) ~ u + v", ("a", "b", "u", "v"), (0, END))
    return experiment, np.zeros(4)


def cramer(mass, forces):
    (a, b), (c, d) = mass
    return jnp.array([d * forces[0] - b * forces[1], a * forces[1] - c * forces[0]]) / (
        a * d - b * c
    )


def cholesky(mass, forces):
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(mass), forces)


def network(activation):
    net = eqx.nn.MLP(2, "scalar", 8, 2, activation, key=jax.random.key(0))
    return net.__call__


def ring(derivative):
    def field(t, y, args):
        return -0.3 * derivative(y) - 0.1 * y - 0.05 * y**3

    names = [f"u{k}" for k in range(16)]
    return jid.ODEExperiment(
        field, "dt(u0) ~ " + " + ".join([*names, "u0^3"]), names, (0, END)
    ), np.zeros(16)


def spectral(y):
    return jnp.fft.irfft(1j * np.arange(9) * jnp.fft.rfft(y), 16)


def reactions(rates):
    def field(t, y, args):
        return np.array([[-1.0, 1, 0], [-2, 2, 1], [1, -1, -1]]) @ rates(y)

    formula = "dt(a), dt(b), dt(c) ~ a*b^2 + c + c^2"
    return jid.ODEExperiment(field, formula, ("a", "b", "c"), (0, END)), np.full(3, 2.5)


def energy(y):
    return y[0] ** 2 * y[1] ** 2 / 20 + jnp.cos(y[0])


def late_pulse(gate):
    def field(t, y, onset):
        return jnp.array([y[1], gate(t - 8 - onset) - 0.2 * y[1] - y[0] ** 3])

    options = {"setup": lambda x: (x[:2], x[2]), "signals": {"f": lambda t, y, x: gate(t - 8 - x)}}
    experiment = jid.ODEExperiment(field, "dt(v) ~ f + v + x^3", ("x", "v"), (0, END), **options)
    return experiment, np.zeros(3)


ORDERS = np.array([[1, 2, 0], [0, 0, 1], [0, 0, 2]])
TABLE = np.linspace(-4, 4, 9)
DIFFERENCES = np.array(jax.jacfwd(spectral)(np.zeros(16)))
CUBIC = diffrax.CubicInterpolation(
    jnp.array(KNOTS), diffrax.backward_hermite_coefficients(jnp.array(KNOTS), jnp.array(LEVELS))
)
CASES = {
    "solve": Case(double_pendulum, jnp.linalg.solve, cramer),
    "cholesky": Case(double_pendulum, cholesky, cramer),
    "interp": Case(forced, lambda t: jnp.interp(t, KNOTS, LEVELS), sines),
    "held": Case(forced, jid.HeldLevels(LEVELS[:-1], END / 40), sines),
    "cubic": Case(forced, lambda t: CUBIC.evaluate(t), sines),
    "tanh": Case(spring, network(jnp.tanh), network(lambda x: 2 / (1 + jnp.exp(-2 * x)) - 1)),
    "power": Case(
        spring,
        lambda y: 0.01 * (9 + y[0]) ** 2.5,
        lambda y: 0.01 * (9 + y[0]) ** 2 * jnp.sqrt(9 + y[0]),
    ),
    "abs": Case(spring, lambda y: abs(y[0] + 2j), lambda y: jnp.sqrt(y[0] ** 2 + 4)),
    "irfft": Case(ring, spectral, lambda y: DIFFERENCES @ y),
    "convolve": Case(
        ring,
        lambda y: jnp.convolve(jnp.pad(y, 1, "wrap"), np.array([1.0, 0, -1]), "valid"),
        lambda y: jnp.roll(y, -1) - jnp.roll(y, 1),
    ),
    "mass action": Case(
        reactions,
        lambda y: 0.05 * jnp.prod(y**ORDERS, axis=1),
        lambda y: 0.05 * jnp.array([y[0] * y[1] ** 2, y[2], y[2] ** 2]),
    ),
    "grad": Case(
        spring, lambda y: jax.grad(energy)(y)[0], lambda y: y[0] * y[1] ** 2 / 10 - jnp.sin(y[0])
    ),
    "pinv": Case(double_pendulum, lambda mass, forces: jnp.linalg.pinv(mass) @ forces, cramer),
    "norm": Case(
        spring,
        lambda y: jnp.linalg.norm(jnp.cross(jnp.r_[y, 1.0], jnp.array([1.0, 0, 0]))),
        lambda y: jnp.sqrt(1 + y[1] ** 2),
    ),
    "erf": Case(spring, network(lambda x: jax.nn.gelu(x, False)), network(jax.nn.gelu)),
    "softplus": Case(spring, network(jax.nn.softplus), network(lambda x: jnp.log(1 + jnp.exp(x)))),
    "error_if": Case(
        spring, lambda y: eqx.error_if(y[0], y[0] > 99, "Too far.") ** 3, lambda y: y[0] ** 3
    ),
    "drag": Case(spring, lambda y: 0.1 * y[1] * abs(y[1]), lambda y: 0.1 * y[1] ** 3),
    "saturation": Case(spring, lambda y: jnp.clip(y[0], -0.5, 0.5), lambda y: jnp.tanh(y[0]) / 2),
    "table": Case(
        spring, lambda y: jnp.interp(y[0], TABLE, np.tanh(TABLE)), lambda y: jnp.tanh(y[0])
    ),
    "own onset": Case(late_pulse, lambda t: 1.0 * (t > 0), jax.nn.sigmoid),
}


def microseconds(run: Callable[[], object], count: int) -> float:
    """The best of a few runs, so that compilation does not count."""
    seconds = []
    for _ in range(4):
        started = time.process_time()
        run()
        seconds.append(time.process_time() - started)
    return 1e6 * min(seconds) / count


def study_time(experiment: jid.ODEExperiment, mean: np.ndarray) -> float:
    def run() -> None:
        study = jid.monte_carlo(experiment, jid.Gaussian(mean, 0.5), TRIALS, key=jax.random.key(0))
        assert not study.failed.all(), study

    return microseconds(run, TRIALS)


def compare(name: str) -> dict:
    make, *spellings = CASES[name]
    written, plain = (study_time(*make(spelling)) for spelling in spellings)
    times = {"µs": f"{written:.0f}", "plain, µs": f"{plain:.0f}"}
    return {"field": name, **times, "ratio": f"{written / plain:.1f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fields", nargs="*", metavar="FIELD", help=", ".join(CASES))
    show("Studies", [compare(name) for name in parser.parse_args().fields or CASES])
