"""Where a traced function jumps or has a kink: its comparisons, roundings and searches."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Float, PyTree

from jid.runtime.traces import CALLS, Params, Traced, bind, interpret, opened, scan_counts, type_of

# From an operation's result and operands, its pairs of a mode and a level.
Rules = dict[str, Callable[..., list[tuple[Array, Array]]]]


class Modes(NamedTuple):
    """Each of the `modes` is a whole number. It changes where its smooth level passes zero."""

    modes: Float[Array, " modes"]
    levels: Float[Array, " modes"]


def modes_of(closed: core.ClosedJaxpr, arguments: Sequence[Array | None], kinks: bool) -> Modes:
    """Those that depend on the given arguments, and on none of those that are None."""

    def read(arguments: Sequence[Array | None]) -> Modes:
        terms = [None if x is None else _Term(x, True) for x in arguments]
        return _joined(_read(_JUMPS | _KINKS if kinks else _JUMPS, closed, terms)[1])

    reading = jax.make_jaxpr(read)(arguments)
    # Most of a function says nothing about its modes.
    needed, _ = dce_jaxpr(reading.jaxpr, [True, True], instantiate=True)
    return Modes(*jax.core.eval_jaxpr(needed, reading.consts, *jax.tree.leaves(arguments)))


class _Term(NamedTuple):
    """A value, and whether it moves with the given arguments. None stands for an unknown one."""

    value: Array
    moves: bool = False


Terms = list[_Term | None]


def _read(rules: Rules, function: Traced, arguments: Terms) -> tuple[Terms, list[Modes]]:
    modes: list[Modes] = []

    def apply(equation: core.JaxprEqn, operands: Terms) -> Terms:
        results, found = _apply(rules, equation, operands)
        modes.extend(found)
        return results

    jaxpr, constants = opened(function)
    terms = [*map(_Term, constants), *arguments]
    return interpret(jaxpr, terms, apply, lambda literal: _Term(literal.val)), modes


def _apply(rules: Rules, equation: core.JaxprEqn, operands: Terms) -> tuple[Terms, list[Modes]]:
    name, params = equation.primitive.name, equation.params
    known = [term for term in operands if term is not None]
    moves, modes = any(term.moves for term in known), []
    results: Terms = [None] * len(equation.outvars)
    if name in CALLS:
        return _read(rules, params[CALLS[name]], operands)
    if name == "call_hi_primitive":
        expand = functools.partial(equation.primitive.to_lojax, **params)
        return _read(rules, jax.make_jaxpr(expand)(*(x.aval for x in equation.invars)), operands)
    if name == "cond" and moves:
        modes = [
            each for branch in params["branches"] for each in _read(rules, branch, operands[1:])[1]
        ]
    if len(known) < len(operands) or equation.effects:
        return results, modes
    values = [term.value for term in known]
    if name == "scan" and moves:
        values, modes = _scanned(rules, params, known)
        return [_Term(value, True) for value in values], modes
    found = bind(equation, values)
    if moves and name in rules and jnp.issubdtype(type_of(equation.invars[0]).dtype, jnp.floating):
        axes = {"axis": params["axes"][0]} if "axes" in params else {}
        for mode, level in rules[name](found[0], *values, **axes):
            modes.append(
                Modes(*(x.astype(float).ravel() for x in jnp.broadcast_arrays(mode, level)))
            )
    return [_Term(value, moves) for value in found], modes


def _scanned(
    rules: Rules, params: Params, operands: Sequence[_Term]
) -> tuple[list[Array], list[Modes]]:
    """Such as a binary search among knots."""
    fixed, count = scan_counts(params)

    def turn(carry: list[Array], rows: list[Array]) -> tuple[list[Array], PyTree]:
        moving = [_Term(value, True) for value in (*carry, *rows)]
        results, modes = _read(rules, params["jaxpr"], [*operands[:fixed], *moving])
        values = [term.value for term in results if term is not None]
        return values[:count], (values[count:], _joined(modes))

    values = [term.value for term in operands[fixed:]]
    options = {"length": params["length"], "reverse": params["reverse"]}
    carry, (stacks, stacked) = lax.scan(turn, values[:count], values[count:], **options)
    return [*carry, *stacks], [Modes(stacked.modes.ravel(), stacked.levels.ravel())]


def _joined(modes: Sequence[Modes]) -> Modes:
    blank = Modes(jnp.zeros(0), jnp.zeros(0))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), blank, *modes)


def _whole(mode: Array, x: Array) -> list[tuple[Array, Array]]:
    return [(mode, jnp.sin(math.pi * x))]


def _leads(best: Array, x: Array, axis: int) -> list[tuple[Array, Array]]:
    """Each entry's lead over the largest of the others."""
    first = lax.broadcasted_iota(best.dtype, x.shape, axis) == jnp.expand_dims(best, axis)
    second = jnp.where(first, -jnp.inf, x).max(axis, keepdims=True)
    return [(first, x - jnp.where(first, second, x.max(axis, keepdims=True)))]


_JUMPS: Rules = {
    **dict.fromkeys(["lt", "le", "gt", "ge", "lt_to", "le_to"], lambda mode, a, b: [(mode, a - b)]),
    "sign": lambda mode, x: [(mode, x)],
    "atan2": lambda _, y, x: [(y > 0, y)],
    "argmax": _leads,
    "argmin": lambda best, x, axis: _leads(best, -x, axis),
    # This is how `copysign` and `signbit` read a sign.
    "bitcast_convert_type": lambda _, x: [(x > 0, x)],
    "floor": _whole,
    "ceil": _whole,
    "round": lambda mode, x: _whole(mode, x + 0.5),
    "rem": lambda rest, a, b: _whole(jnp.round((a - rest) / b), a / b),
    "convert_element_type": lambda to, x: _whole(to, x) if to.dtype.kind in "iu" else [],
}
_KINKS: Rules = {
    **dict.fromkeys(["max", "min"], lambda _, a, b: [(a > b, a - b)]),
    "abs": lambda _, x: [(x > 0, x)],
    "clamp": lambda _, low, x, high: [(x > low, x - low), (x > high, x - high)],
}
