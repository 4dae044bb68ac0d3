"""The error that noise makes in the tested columns, found by adding that noise again."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jid.formula.expression import Expression, may_have_kinks
from jid.runtime.arrays import hashed, signs
from jid.runtime.backend import mapped, surely
from jid.runtime.sparse import along
from jid.samples.line import line_of
from jid.samples.roughness import KINK_ORDER, smoothed
from jid.samples.rule import Rule
from jid.samples.weak_form import WeakForm
from jid.solver.system import DRAWS

# Below this share of a variable's range, the square of its noise is lost beside the noise.
_SLIGHT = 1e-6
_LEAST_STRIDE = 3.0


def draws(form: WeakForm) -> Any:
    """(draws, rows, columns).

    A large field is drawn on blocks of samples: under tests that are smooth over a block, its one
    value with 1/√size of the noise does what all of its samples would.
    """
    large = max(form.thin) > 1 and form.plan.regular
    steps = [
        scale.block if large and isinstance(next(iter(tests.values())), form.xp.ndarray) else 1
        for scale, tests in zip(form.scales, form.rule.tests, strict=True)
    ]
    kept = tuple(slice(step // 2, None, step) for step in steps)
    values = {name: array[kept] for name, array in form.fixed.values.items()}
    sizes = {name: _noise_at(form, name, steps) / math.sqrt(math.prod(steps)) for name in values}
    rule = form.rule if max(steps) == 1 else _on_blocks(form, steps)
    fields = rule.fields(values)
    # A jump lies anywhere between two samples.
    kinks = {
        integrand: sum(
            abs(along(line.differences(KINK_ORDER), fields(integrand), axis))
            for axis, line in enumerate(rule.lines)
        )
        for integrand in dict.fromkeys(piece.integrand for piece in form.formula.pieces)
        if may_have_kinks(integrand)
    }
    found = _moved(form, rule, values, sizes | kinks, 2 * np.arange(DRAWS))
    # Their mean is the second-order bias, which is counted apart.
    found = found - found[0]
    return (found - found.mean(axis=0)) * math.sqrt(DRAWS / (DRAWS - 1))


def remaining_bias(form: WeakForm) -> Any:
    """The mean change under some noise and under its negative, beyond what was corrected for."""
    values, xp = form.fixed.values, form.xp
    ranges = (
        xp.nan_to_num(e.noise).max() <= _SLIGHT * xp.ptp(values[n]) for n, e in form.errors.items()
    )
    slight = xp.stack([xp.asarray(True), *ranges]).all()
    if surely(slight):
        return 0.0
    everywhere = [1] * len(form.thin)
    sizes = {n: _noise_at(form, n, everywhere) / e.colour for n, e in form.errors.items()}
    mean = _moved(form, form.rule, values, sizes, np.arange(2)).mean(axis=0)
    return xp.where(slight, 0.0, mean - form.raw + form.unbiasing)


def _moved(
    form: WeakForm, rule: Rule, values: Mapping[str, Any], sizes: Mapping[Any, Any], versions: Any
) -> Any:
    """[G | b] with random signs times `sizes` added to variables, by name, or to integrands.

    Versions 2k and 2k + 1 have opposite signs.
    """
    xp, pieces, count = form.xp, form.formula.pieces, math.prod(rule.shape)
    bits = {
        key: hashed(xp.arange(k * count, (k + 1) * count, dtype=np.uint32)).reshape(rule.shape)
        for k, key in enumerate(sizes)
    }

    def columns(some: Any) -> Any:
        some = some.reshape(-1, *[1] * len(rule.shape))

        def added(key: Any) -> Any:
            return sizes[key] * signs(bits[key] >> some // 2 ^ some % 2)

        moved = {name: added(name) + values[name] for name in values if name in sizes}
        fields, before = rule.fields({**values, **moved}), rule.fields(values)

        def integrand(expression: Expression) -> Any:
            found = xp.broadcast_to(fields(expression), (len(some), *rule.shape))
            # Noise may step outside a function's domain.
            if not surely(xp.isfinite(found.sum())):
                found = xp.where(xp.isfinite(found), found, before(expression))
            return found + added(expression) if expression in sizes else found

        return form.formula.mix(rule.tested(integrand, pieces, len(some)))

    together = math.gcd(len(versions), 1 << rule.capacity.bit_length() - 1)
    found = mapped(columns, xp.asarray(versions, np.uint32).reshape(-1, together))
    return found.reshape(len(versions), *found.shape[2:])


def _noise_at(form: WeakForm, name: str, steps: Sequence[int]) -> Any:
    """The RMS noise in each block of samples, from those at which it was examined."""
    xp, own = form.xp, form.fixed.measured[name]
    if name in form.plan.held:
        # A switch that may be midway is anywhere in its step.
        line = own.line or form.fixed.lines[0]
        jumps = abs(own.values - own.values[xp.maximum(line.entries - 1, line.first)])
        return xp.maximum(jumps * (0 in form.plan.timings) / 12**0.5, own.eps * abs(own.values))
    noise = form.errors[name].noise
    for axis, (thin, step) in enumerate(zip(form.thin, steps, strict=True)):
        if step > thin:
            power = smoothed(xp.moveaxis(noise, axis, -1) ** 2, (step - 1) // thin // 2 + 1)
            noise = xp.moveaxis(xp.sqrt(power), -1, axis)
    noise = xp.nan_to_num(noise)
    for axis, (size, thin, step) in enumerate(zip(own.values.shape, form.thin, steps, strict=True)):
        if max(thin, step) > 1:
            noise = xp.take(noise, np.arange(step // 2, size, step) // thin, axis, mode="clip")
    return noise


def _on_blocks(form: WeakForm, steps: list[int]) -> Rule:
    lines, tests = [], []
    for line, step, matrices in zip(form.fixed.lines, steps, form.rule.tests, strict=True):
        lines.append(line_of(line.times[step // 2 :: step]))
        blocks = np.minimum(np.arange(line.size) // step, lines[-1].size - 1)
        sums = step > 1 and np.eye(lines[-1].size)[blocks]
        tests.append({k: own @ sums if step > 1 else own for k, own in matrices.items()})
    smoothing = {
        node: stride / steps[node.axis]
        for node, stride in form.rule.smoothing.items()
        if stride >= _LEAST_STRIDE * steps[node.axis]
    }
    return dataclasses.replace(form.rule, lines=lines, tests=tests, smoothing=smoothing)
