"""Switches that turn smoothly within a width, for runs that stick to them and for designs."""

from collections.abc import Set
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jid.formula.expression import Call, Derivative, Expression
from jid.formula.substitution import names_of
from jid.runtime.arrays import ratio

# From here on, tanh rounds to one.
_TAIL = 19.0


def with_switches(expression: Expression, moving: Set[str]) -> Expression:
    """With each switch inside a derivative of order zero, which `evaluate` takes for a leaf.

    A switch is left sharp unless it reads one of the `moving` names.
    """
    if not isinstance(expression, Call):
        return expression
    switches = expression.function in ("sign", "floor", "<", "<=")
    if switches and not moving.isdisjoint(names_of([expression])):
        return Derivative(0, 0, expression)
    return replace(
        expression, arguments=tuple(with_switches(part, moving) for part in expression.arguments)
    )


def operand_of(switch: Call) -> Expression:
    """A comparison holds where this is positive."""
    return Call("-", switch.arguments[::-1]) if "<" in switch.function else switch.arguments[0]


def blurred(function: str, operand: Array, width: Array) -> Array:
    """Where the `width` is zero, the switch is sharp."""
    if function == "floor":
        nearest = jnp.floor(operand + 0.5)
        # Scaled to reach its ends halfway to the next whole number, where the next turn begins.
        turn = ratio(_tanh(ratio(operand - nearest, width)), _tanh(ratio(0.5, width)))
        return jnp.where(width > 0, nearest + (turn - 1) / 2, jnp.floor(operand))
    turn = _tanh(ratio(operand, width))
    if function == "sign":
        return jnp.where(width > 0, turn, jnp.sign(operand))
    return jnp.where(width > 0, (1 + turn) / 2, operand > 0 if function == "<" else operand >= 0)


def _tanh(x: Array) -> Array:
    """With a slope that keeps its digits in the tails, where a sensitivity grows from nothing."""
    side = jnp.where(x > 0, 1.0, -1.0)
    tail = jnp.where(side * x < _TAIL, jnp.exp(-2 * side * x), 0.0)
    return side * (1 - 2 * tail / (1 + tail))
