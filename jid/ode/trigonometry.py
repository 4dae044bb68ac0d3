"""Sine and cosine as plain arithmetic, which a CPU vectorises; XLA calls libm once per trial."""

import math

import jax.numpy as jnp
from jax import Array

# π in three parts, the first two so short that their products with a turn count are exact.
_HEAD = math.ldexp(round(math.ldexp(math.pi, 28)), -28)
_PI = _HEAD, math.pi - _HEAD, math.sin(math.pi)
_MOST_TURNS = 2**20
_TAYLOR = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11, 0, -1)]


def sine(angle: Array) -> Array:
    turns = jnp.round(angle / math.pi)
    return _signed(angle, turns, turns)


def cosine(angle: Array) -> Array:
    turns = jnp.floor(angle / math.pi)
    return -_signed(angle, turns + 0.5, turns)


def _signed(angle: Array, turns: Array, parity: Array) -> Array:
    """(−1)^parity · sin(angle − turns·π). Too large an angle gives NaN, and so a slower stage."""
    rest = angle
    for part in _PI:
        rest = rest - turns * part
    square, series = rest * rest, jnp.zeros_like(rest)
    for coefficient in _TAYLOR:
        series = (series + coefficient) * square
    sign = 1 - 2 * (parity - 2 * jnp.floor(parity / 2))
    return jnp.where(jnp.abs(turns) <= _MOST_TURNS, sign * (rest + rest * series), jnp.nan)
