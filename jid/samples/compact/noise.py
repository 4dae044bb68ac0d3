"""The error that noise makes in the tested columns, found by adding that noise again."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.ndimage import correlate1d
from scipy.sparse import csr_array

from jid.formula.expression import Expression, may_have_kinks
from jid.samples.compact.form import CompactForm
from jid.samples.compact.rule import Rule
from jid.samples.grid.roughness import KINK_ORDER
from jid.samples.line import Line
from jid.solver.system import DRAWS

# The draws need this many samples in a cell of the test functions.
_SAMPLES_PER_CELL = 3.0
# Below this share of a variable's range, the square of its noise is lost beside the noise.
_SLIGHT = 1e-6
_LEAST_STRIDE = 3.0


def draws(form: CompactForm) -> np.ndarray:
    """(draws, rows, columns).

    A large field is drawn on blocks of samples: under tests that are smooth over a block, its one
    value with 1/√size of the noise does what all of its samples would.
    """
    large = max(form.thin) > 1
    steps = [
        max(int(scale.stride / _SAMPLES_PER_CELL), 1) if large and len(line.lengths) == 1 else 1
        for scale, line in zip(form.scales, form.data.lines, strict=True)
    ]
    kept = tuple(slice(step // 2, None, step) for step in steps)
    values = {name: np.ascontiguousarray(v[kept]) for name, v in form.data.values.items()}
    sizes = {name: _noise_at(form, name, kept) / math.sqrt(math.prod(steps)) for name in values}
    rule = form.rule if max(steps) == 1 else _on_blocks(form, steps)
    fields, pieces = rule.fields(values), form.formula.pieces
    # A jump lies anywhere between two samples.
    kinks: dict[Expression, Any] = {
        integrand: sum(
            np.abs(line.differences(fields(integrand), axis, KINK_ORDER))
            for axis, line in enumerate(rule.lines)
        )
        for integrand in dict.fromkeys(piece.integrand for piece in pieces)
        if may_have_kinks(integrand)
    }
    random = np.random.default_rng(0)

    def draw() -> np.ndarray:
        moved = {name: values[name] + _flipped(size, random) for name, size in sizes.items()}
        extra = {integrand: _flipped(size, random) for integrand, size in kinks.items()}
        return _columns(form, rule, values, moved, extra)

    # Their mean is the second-order bias, which is counted apart.
    found = np.stack([draw() for _ in range(DRAWS)])
    found -= found[0].copy()
    return (found - found.mean(axis=0)) * math.sqrt(DRAWS / (DRAWS - 1))


def curvature(form: CompactForm) -> np.ndarray:
    """The second-order bias: the mean change under some noise and under its negative."""
    values, total = form.data.values, 0.0
    if all(form.noise(name).max() <= _SLIGHT * np.ptp(values[name]) for name in form.errors):
        return -form.unbiasing
    everywhere = (slice(None),) * len(form.data.lines)
    for sign in (1.0, -1.0):
        random, moved = np.random.default_rng(0), dict(values)
        for name in form.errors:
            moved[name] = _flipped(_noise_at(form, name, everywhere), random)
            moved[name] *= sign / form.errors[name].colour
            moved[name] += values[name]
        total = total + _columns(form, form.rule, values, moved, {})
    return total / 2 - form.raw


def _columns(
    form: CompactForm,
    rule: Rule,
    values: Mapping[str, np.ndarray],
    moved: Mapping[str, np.ndarray],
    extra: Mapping[Expression, np.ndarray],
) -> np.ndarray:
    fields, before = rule.fields(moved), rule.fields(values)

    def integrand(expression: Expression) -> np.ndarray:
        found = fields(expression)
        # Noise may step outside a function's domain.
        if not np.isfinite(found.sum()):
            found = np.where(np.isfinite(found), found, before(expression))
        return found + extra[expression] if expression in extra else found

    return form.formula.mix(rule.tested(integrand, form.formula.pieces))


def _flipped(sizes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    bits = np.unpackbits(
        np.frombuffer(random.bytes(-(-sizes.size // 8)), np.uint8), count=sizes.size
    )
    return sizes * (2 * bits.view(np.int8) - 1).reshape(sizes.shape)


def _noise_at(form: CompactForm, name: str, kept: tuple[slice, ...]) -> np.ndarray:
    """The RMS noise around each of the `kept` samples, from those at which it was examined."""
    noise, shape = form.noise(name), form.data.measured[name].values.shape
    for axis, (size, step) in enumerate(zip(shape, form.thin, strict=True)):
        width = -(-(kept[axis].step or 1) // step)
        if width > 1:
            noise = np.sqrt(correlate1d(noise**2, np.full(width, 1 / width), axis))
        if step > 1 or width > 1:
            noise = noise.take(np.arange(size)[kept[axis]] // step, axis, mode="clip")
    return noise


def _on_blocks(form: CompactForm, steps: list[int]) -> Rule:
    lines, tests = [], []
    for line, step, matrices in zip(form.data.lines, steps, form.rule.tests, strict=True):
        times, samples = line.times[step // 2 :: step], np.arange(len(line))
        blocks = csr_array(
            (np.ones(len(line)), (samples, np.minimum(samples // step, len(times) - 1)))
        )
        lines.append(line if step == 1 else Line(times, np.array([len(times)])))
        tests.append({order: matrix @ blocks for order, matrix in matrices.items()})
    strides = {
        node: stride / steps[node.axis]
        if stride and stride >= _LEAST_STRIDE * steps[node.axis]
        else None
        for node, stride in form.rule.strides.items()
    }
    return dataclasses.replace(form.rule, lines=lines, tests=tests, strides=strides)
