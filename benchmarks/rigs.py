"""Rigs to design for. Each has its equations twice: as text for jid, and as code for its rivals."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

import jid


class Case(NamedTuple):
    """`field(state, u, *values)` gives the rates, and `read` picks the sensors from the state.

    A direct search shapes the input at this many `knots`.
    """

    model: jid.Mechanism
    rig: jid.Rig
    values: dict[str, float]
    field: Callable
    read: list[int]
    knots: int


def _tanks(state, u, k1, k3, k4):
    upper, lower = jnp.sqrt(jnp.maximum(state, 1e-9))
    return [k4 * u - k1 * upper, k1 * upper - k3 * lower]


def _pathway(state, u, b1, k1, k2, k3, K, k4, k5, k6):
    a, b, c, d, e = state
    made = k3 * c / (K + c)
    return [
        b1 * u - k1 * a - k6 * a * c,
        k1 * a - k2 * b,
        k2 * b - made,
        made - k4 * d,
        k4 * d - k5 * e,
    ]


def _body(state, _, ka, ke, k12, k21):
    gut, blood, tissue = state
    exchange = k12 * blood - k21 * tissue
    return [-ka * gut, ka * gut - ke * blood - exchange, exchange]


def cases() -> dict[str, Case]:
    pathway = [
        "dt(a) = b1*u - k1*a - k6*a*c",
        "dt(b) = k1*a - k2*b",
        "dt(c) = k2*b - k3*c/(K + c)",
        "dt(d) = k3*c/(K + c) - k4*d",
        "dt(e) = k4*d - k5*e",
    ]
    body = ["dt(g) = -ka*g", "dt(c) = ka*g - ke*c - k12*c + k21*p", "dt(p) = k12*c - k21*p"]
    tanks = ["dt(x) = k4*u - k1*sqrt(x)", "dt(y) = k1*sqrt(x) - k3*sqrt(y)"]
    rest = {"x": 0, "dt(x)": 0}
    return {
        "resonator": Case(
            jid.Mechanism("dt(x, 2) = b*u - k*x - c*dt(x)", inputs=["u"]),
            jid.Rig(1.0, {"u": (-1, 1)}, start=rest, samples=2001, noise=0.05),
            {"b": 2e4, "k": 4e4, "c": 20.0},
            lambda s, u, b, k, c: [s[1], b * u - k * s[0] - c * s[1]],
            [0],
            1000,
        ),
        "duffing": Case(
            jid.Mechanism("dt(x, 2) = b*u - k*x - c*dt(x) - a*x^3", inputs=["u"]),
            jid.Rig(30.0, {"u": (-1, 1)}, slew={"u": 1}, start=rest, samples=501, noise=0.02),
            {"b": 1.0, "k": 1.0, "c": 0.2, "a": 1.0},
            lambda s, u, b, k, c, a: [s[1], b * u - k * s[0] - c * s[1] - a * s[0] ** 3],
            [0],
            125,
        ),
        "tanks": Case(
            jid.Mechanism(tanks, observe=["y"], inputs=["u"]),
            jid.Rig(
                1000.0,
                {"u": (0, 10), "x": (0.5, 10), "y": (0.5, 10)},
                start={"x": 4, "y": 4},
                samples=501,
                noise=0.05,
            ),
            {"k1": 0.05, "k3": 0.06, "k4": 0.03},
            _tanks,
            [1],
            125,
        ),
        "pathway": Case(
            jid.Mechanism(pathway, observe=["b", "e"], inputs=["u"]),
            jid.Rig(
                20.0,
                {"u": (0, 2)},
                hold=2,
                start=dict.fromkeys("abcde", 0),
                samples=201,
                noise=0.01,
            ),
            {"b1": 1.0, "k1": 1.2, "k2": 0.8, "k3": 1.5, "K": 0.5, "k4": 0.6, "k5": 0.4, "k6": 0.3},
            _pathway,
            [1, 4],
            10,
        ),
        "drug": Case(
            jid.Mechanism(body, observe=["c"]),
            jid.Rig(48.0, start={"g": 100, "c": 0, "p": 0}, samples=501, sample_times=8, noise=0.1),
            {"ka": 2.0, "ke": 0.15, "k12": 0.5, "k21": 0.2},
            _body,
            [1],
            8,
        ),
    }


def emps() -> tuple[jid.Mechanism, jid.Rig, dict[str, float]]:
    """A positioning stage with dry friction. The values are Janot, Gautier and Brunot's."""
    model = jid.Mechanism("M*dt(q, 2) = f - Fv*dt(q) - Fc*sign(dt(q)) - offset", inputs=["f"])
    limits = {"f": (-150, 150), "q": (0, 0.25), "dt(q)": (-0.15, 0.15)}
    values = {"M": 95.1089, "Fv": 203.5034, "Fc": 20.3935, "offset": -3.1648}
    return model, jid.Rig(10.0, limits, start={"q": 0.1}, noise=1e-4), values
