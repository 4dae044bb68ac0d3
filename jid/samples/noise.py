"""The error that noise makes in the tested columns, found by adding that noise again."""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jid.formula.expression import Expression, may_have_kinks
from jid.runtime.arrays import hashed, ratio
from jid.runtime.backend import mapped, surely
from jid.runtime.devices import on_cpu
from jid.runtime.sparse import along
from jid.samples.integrators import trends
from jid.samples.line import line_of
from jid.samples.roughness import smoothed
from jid.samples.rule import Rule
from jid.samples.weak_form import WeakForm
from jid.solver.margins import DRAWS, KINK_ORDER

# Below this share of a variable's range, the square of its noise is lost beside the noise.
_SLIGHT = 1e-6
_LEAST_STRIDE = 3.0
_NUDGE = 1e-6
# Up to this many samples, twice the draws cost little and give steadier standard errors.
_MOST_DOUBLED = 1 << 13


def responses(form: WeakForm, duration: Any) -> tuple[Any, Any, Any]:
    """Draws of the noise's error, the change under each shape of drift, and the size of the bias.

    A large field is drawn on blocks of samples: under tests that are smooth over a block, its one
    value with 1/√size of the noise does what all of its samples would.
    """
    xp, large = form.xp, max(form.thin) > 1 and form.plan.regular
    steps = [
        scale.block if large and isinstance(next(iter(tests.values())), xp.ndarray) else 1
        for scale, tests in zip(form.scales, form.rule.tests, strict=True)
    ]
    names = list(form.data.measured)
    count = 2 * DRAWS if math.prod(form.data.shape) <= _MOST_DOUBLED else DRAWS
    # Each version has a bit for its random signs, a factor for them, and a drift.
    drifts = [(0, 0, k, power) for k in range(len(names)) for power in (1, 2)]
    versions = [(0, 0, 0, 0), (0, -1, 0, 0), *((bit, 1, 0, 0) for bit in range(count)), *drifts]
    thinned = tuple(slice(None, None, step) for step in form.thin)
    spreads = xp.stack([own[thinned] for own in form.fixed.values.values()] or [xp.ones(1)])
    spreads = spreads.reshape(len(spreads), -1).std(axis=1)
    found = _moved(form, steps, np.array(versions), spreads, duration)
    found = found - found[0]
    random = found[2 : 2 + count]
    # Their mean is the second-order bias, which is counted apart.
    random = (random - random.mean(axis=0)) * math.sqrt(count / (count - 1))
    sizes = xp.stack([form.variances[name] ** 0.5 for name in names] or [1.0])
    shares = ratio(sizes, spreads)
    slight = (shares <= _SLIGHT).all()
    bias = found[1:3].mean(axis=0)
    if max(steps) > 1 and not surely(slight):
        bias = (
            _moved(form, [1] * len(steps), np.array(versions[1:3]), spreads, duration).mean(axis=0)
            - form.raw
        )
    slow = found[2 + count :] * shares.repeat(2)[:, None, None] / _NUDGE if drifts else None
    bias = abs(xp.where(slight, 0.0, bias + form.unbiasing))
    return random, slow, bias + _correlated_bias(form)


def _correlated_bias(form: WeakForm) -> Any:
    """Hum or slow noise bends a nonlinear term's mean, even if no test function passes it."""
    values, sizes = form.fixed.values, {name: own.correlated for name, own in form.errors.items()}
    if all(surely(own == 0) for own in sizes.values()):
        return 0.0
    xp, rule = form.xp, form.rule
    moved = ({n: values[n] + sign * sizes[n] for n in sizes} for sign in (0, 1, -1))
    here, up, down = (rule.fields(values | own) for own in moved)

    def bend(integrand: Expression) -> Any:
        found = (up(integrand) + down(integrand)) / 2 - here(integrand)
        return xp.where(xp.isfinite(found), found, 0.0)

    return abs(form.formula.mix(rule.tested(bend, form.formula.pieces)))


def _moved(
    form: WeakForm, steps: list[int], versions: np.ndarray, spreads: Any, duration: Any
) -> Any:
    """[G | b] for each version of the record."""
    xp, pieces, data = form.xp, form.formula.pieces, form.fixed
    rule = form.rule if max(steps) == 1 else _on_blocks(form, steps)
    kept = tuple(slice(step // 2, None, step) for step in steps)
    values = {name: array[kept] for name, array in data.values.items()}
    sizes: dict[Any, Any] = {name: _noise_at(form, name, steps) for name in values}
    if data.missing is not None:
        # A value that was filled in may be wrong by the whole spread.
        sizes = {n: xp.where(data.missing, spreads[k], sizes[n]) for k, n in enumerate(values)}
    before = rule.fields(values)
    for integrand in filter(may_have_kinks, dict.fromkeys(piece.integrand for piece in pieces)):
        # A jump lies anywhere between two samples.
        rough = (
            along(own.differences(KINK_ORDER), before(integrand), k)
            for k, own in enumerate(rule.lines)
        )
        sizes[integrand] = sum(map(abs, rough))
    # The signs follow the name, so that every formula on a record sees the same noise.
    count, seeds = math.prod(rule.shape), {key: zlib.crc32(str(key).encode()) for key in sizes}
    bits = {
        key: hashed(xp.arange(count, dtype=np.uint32) + np.uint32(seed)).reshape(rule.shape)
        for key, seed in seeds.items()
    }
    drifting = versions[:, 3].any()

    def progress_of(name: str) -> Any:
        if len(rule.lines) == 1:
            return data.measured[name].elapsed / duration
        axis = form.formula.axes.index("t") if "t" in form.formula.axes else 0
        times = rule.lines[axis].times.reshape(-1, *[1] * (len(rule.lines) - 1 - axis))
        return (times - times.min()) / xp.ptp(times)

    def columns(some: Any) -> Any:
        bit, factor, owner, power = some.T.reshape(4, -1, *[1] * len(rule.shape))

        def noise(key: Any) -> Any:
            odd = (bits[key] >> bit.astype(np.uint32)).astype(np.int8) & 1
            return sizes[key] * ((2 * odd - 1) * factor.astype(np.int8))

        moved = {}
        for k, (name, array) in enumerate(values.items()):
            moved[name] = noise(name)
            moved[name] += array
            if drifting and not surely((power == 0).all()):
                _, ramp, parabola, _ = trends(progress_of(name))
                shape = xp.where(power == 1, ramp, (power == 2) * parabola) / 2
                moved[name] += (owner == k) * _NUDGE * spreads[k] * shape
        fields = rule.fields(moved)

        def integrand(expression: Expression) -> Any:
            found = xp.broadcast_to(fields(expression), (len(some), *rule.shape))
            # Noise may step outside a function's domain.
            if not surely(xp.isfinite(found.sum())):
                found = xp.where(xp.isfinite(found), found, before(expression))
            return found + noise(expression) if expression in sizes else found

        return form.formula.mix(rule.tested(integrand, pieces, len(some)))

    # A traced sparse product holds many copies of its operand, which must fit a CPU's cache.
    singly = xp is not np and on_cpu() and form.plan.family != "sines"
    groups = len(versions) if singly else -(-len(versions) // rule.capacity)
    found = mapped(
        columns, xp.asarray(np.resize(versions, (groups, -(-len(versions) // groups), 4)))
    )
    return found.reshape(-1, *found.shape[2:])[: len(versions)]


def _noise_at(form: WeakForm, name: str, steps: Sequence[int]) -> Any:
    """The noise in the mean of each block of samples, from those at which it was examined."""
    xp, own = form.xp, form.fixed.measured[name]
    if name in form.plan.switched:
        # A switch that may be midway is anywhere in its step.
        line = own.line or form.fixed.lines[0]
        jumps = abs(own.values - own.values[xp.maximum(line.entries - 1, line.first)])
        return xp.maximum(jumps * (0 in form.plan.timings) / 12**0.5, own.eps * abs(own.values))
    noise = form.errors[name].noise
    for axis, (thin, step) in enumerate(zip(form.thin, steps, strict=True)):
        if step > thin:
            power = smoothed(xp.moveaxis(noise, axis, -1) ** 2, (step - 1) // thin // 2 + 1)
            noise = xp.moveaxis(xp.sqrt(power), -1, axis)
    noise = xp.where(noise == noise, noise, 0.0) / math.sqrt(math.prod(steps))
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
