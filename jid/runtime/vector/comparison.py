"""The user's own part of a traced function, as translated, against plain JAX at a few points.

jid's part is covered by its tests. A user's may hold what no test foresaw.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jid.runtime.arrays import NumArray, is_key
from jid.runtime.compiling import fast_compile_options
from jid.runtime.traces import bind, inner_jaxprs, nested_equations, type_of
from jid.runtime.vector.graph import ACROSS_LANES, as_numbers, is_alarm
from jid.runtime.vector.kernel import Kernel
from jid.runtime.vector.origins import SourceLine, line_of
from jid.runtime.vector.scalars import LANES, Untranslatable

# A longer scan may be chaotic, and a `while` may not end at a random point: their bodies are tried.
_LONGEST_SCAN = 64
# A result may differ by this many times what a nudge of its inputs, by √ε, does to it.
_MARGIN = 16
# The operations that have agreed, by their hashes, so that each is compared on its first use only.
_agreed: set[int] = set()


class Mismatch(Exception):
    """Its text names the lines."""


class _Part(NamedTuple):
    """The user's equations in one jaxpr, what they read, and the lines of what they hand on."""

    equations: list[core.JaxprEqn]
    inputs: list[core.Var]
    outputs: dict[core.Var, SourceLine]

    def __call__(self, arguments: Iterator[Array]) -> list[Array]:
        values = {variable: next(arguments) for variable in self.inputs}
        for equation in self.equations:
            operands = [
                x.val if isinstance(x, core.Literal) else values[x] for x in equation.invars
            ]
            values.update(zip(equation.outvars, bind(equation, operands), strict=True))
        return [values[variable] for variable in self.outputs]


def compare_with_jax(closed: core.ClosedJaxpr) -> None:
    """Raises `Mismatch` if a result differs by more than rounding can explain."""
    seen: set[int] = set()
    parts = [part for part in _parts(closed.jaxpr, None, seen, set()) if part.outputs]
    if parts:
        with jax.core.eval_context(), jax.enable_x64(True), np.errstate(all="ignore"):
            _compare(parts)
    _agreed.update(seen)


def _parts(
    jaxpr: core.Jaxpr, caller: SourceLine | None, seen: set[int], met: set[int]
) -> Iterator[_Part]:
    """Each operation is taken once, however often the function was traced."""
    chosen: dict[core.JaxprEqn, SourceLine] = {}
    for equation in jaxpr.eqns:
        line = line_of(equation) or caller
        if line and line.is_users and _can_be_tried(equation):
            if (key := _key(equation, line)) not in _agreed and key not in seen:
                seen.add(key)
                chosen[equation] = line
            continue
        for inner in inner_jaxprs(equation):
            if id(inner) not in met:
                met.add(id(inner))
                yield from _parts(inner, line, seen, met)
    made = {variable: line for equation, line in chosen.items() for variable in equation.outvars}
    read = (x for equation in chosen for x in equation.invars if isinstance(x, core.Var))
    rest = [x for equation in jaxpr.eqns if equation not in chosen for x in equation.invars]
    handed = (x for x in (*rest, *jaxpr.outvars) if isinstance(x, core.Var) and x in made)
    inputs = dict.fromkeys(variable for variable in read if variable not in made)
    yield _Part(list(chosen), list(inputs), {variable: made[variable] for variable in handed})


def _can_be_tried(equation: core.JaxprEqn) -> bool:
    """Whether it surely ends at any point, with one right result that heeds no other point."""
    inner = (each for jaxpr in inner_jaxprs(equation) for each, _ in nested_equations(jaxpr))
    return not any(
        each.primitive.name in ("while", "vectorised", *ACROSS_LANES)
        or each.params.get("length", 0) > _LONGEST_SCAN
        or is_alarm(each)
        # The sign of a singular vector or an eigenvector is anyone's choice.
        or each.params.get("compute_uv")
        or each.primitive.name == "eigh"
        for each in (equation, *inner)
    )


def _key(equation: core.JaxprEqn, line: SourceLine) -> int:
    operands = (repr(x.val if isinstance(x, core.Literal) else x.aval) for x in equation.invars)
    return hash((line, equation.primitive, repr(equation.params), *operands))


def _compare(parts: Sequence[_Part]) -> None:
    def function(*arguments: Array) -> list[Array]:
        given = iter(arguments)
        return [result for part in parts for result in part(given)]

    random = np.random.default_rng(0)
    points = [_points(type_of(variable), random) for part in parts for variable in part.inputs]
    traced = jax.jit(function).trace(*(rows[0] for rows in points))
    try:
        found = Kernel(traced.jaxpr, [True] * len(points))(LANES, *points)
    except Untranslatable:
        # The whole had a translation, so this lies in work whose result nothing needs.
        if len(parts) > 1:
            for part in parts:
                _compare([part])
        return
    plain = traced.lower().compile(fast_compile_options(0))

    def by_jax(arrays: Sequence[NumArray]) -> list[np.ndarray]:
        rows = [map(as_numbers, plain(*(x[lane] for x in arrays))) for lane in range(LANES)]
        return [np.stack(results) for results in zip(*rows, strict=True)]

    every = (type_of(x) for each, _ in nested_equations(traced.jaxpr.jaxpr) for x in each.outvars)
    floats = [np.float64, *(aval.dtype for aval in every if _is_inexact(aval))]
    nudge = max(float(np.finfo(dtype).eps) for dtype in floats) ** 0.5
    moved = [
        (x * (1 + nudge * random.choice([-1, 1], x.shape))).astype(x.dtype) if _is_inexact(x) else x
        for x in points
    ]
    lines = (line for part in parts for line in part.outputs.values())
    results = zip(lines, found, by_jax(points), by_jax(moved), strict=True)
    if wrong := {str(line) for line, *values in results if not _agrees(nudge, *values)}:
        raise Mismatch(" and ".join(sorted(wrong)[:3]))


def _is_inexact(array: NumArray | ShapedArray) -> bool:
    return not is_key(array) and np.issubdtype(array.dtype, np.inexact)


def _points(aval: ShapedArray, random: np.random.Generator) -> NumArray:
    """Half are positive, for roots and logarithms. Their sizes differ, to take other branches."""
    shape = (LANES, *aval.shape)
    if is_key(aval):
        return jax.random.split(jax.random.key(random.integers(2**31)), shape)
    if not _is_inexact(aval):
        return random.integers(0, 2 if aval.dtype == bool else 4, shape).astype(aval.dtype)
    sizes = np.resize([1, 0.3, 1, 4], LANES).reshape(-1, *[1] * aval.ndim)
    real, imag = sizes * random.normal(size=(2, *shape))
    real[: LANES // 2] = abs(real[: LANES // 2])
    return (real + 1j * imag if aval.dtype.kind == "c" else real).astype(aval.dtype)


def _agrees(nudge: float, found: np.ndarray, expected: np.ndarray, nearby: np.ndarray) -> bool:
    found, expected, nearby = (x.reshape(LANES, -1) for x in (found, expected, nearby))
    same = (found == expected) | ((found != found) & (expected != expected))
    if not _is_inexact(found):
        return bool((same | (nearby != expected)).all())
    size = abs(np.where(np.isfinite(expected), expected, 0.0)).max(axis=1, initial=0.0)[:, None]
    # An entry that is nothing but rounding has no size of its own.
    floor = np.where(size > nudge**1.5, nudge * size, nudge**1.5)
    close = abs(found - expected) <= _MARGIN * abs(nearby - expected) + floor
    return bool((same | close | (np.isfinite(nearby) != np.isfinite(expected))).all())
