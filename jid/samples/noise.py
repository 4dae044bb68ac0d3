"""What the sensors of a record may do to its tested columns: their noise, and their drift."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jid.formula.expression import may_have_kinks
from jid.runtime.arrays import NumArray, ratio
from jid.runtime.backend import if_any, stop_gradient, surely
from jid.runtime.devices import on_cpu
from jid.runtime.sparse import along
from jid.samples.draws import (
    NUDGE,
    Responses,
    Source,
    changes,
    inner_derivatives,
    tested_changes,
    tested_responses,
)
from jid.samples.integrators import trends
from jid.samples.line import line_of
from jid.samples.roughness import smoothed
from jid.samples.rule import Rule, columns_of
from jid.samples.smoothing import FINEST_STRIDE
from jid.samples.weak_form import SLIGHT, SampleForm
from jid.solver.margins import DRAWS, DRIFT, ORDER, SAFETY

# Up to this many samples, twice the draws cost little and give steadier standard errors.
_MOST_DOUBLED = 1 << 13
# A smoothing spline passes tones of up to so many radians to a cell. Stencils act like these cells.
_PASSED, _STENCIL_CELL = 2.6, 1.3


class SensorErrors(NamedTuple):
    """`draws` and `slow` are as in `Uncertainty`. `bias` is the size of what is not corrected.

    `loudest` is the largest noise, as a share of its variable's spread.
    """

    draws: Float[NumArray, "draws rows columns"]
    slow: Float[NumArray, "shapes rows columns"] | None
    bias: Float[NumArray, "rows columns"]
    loudest: Float[NumArray, ""]


def sensor_errors(form: SampleForm, duration: NumArray) -> SensorErrors:
    """A large field is drawn on blocks of samples. Under tests that are smooth over a block, its
    one value with 1/√size of the noise does what all of its samples would."""
    xp, large = form.xp, max(form.thin) > 1 and form.plan.regular
    steps = [
        scale.block if large and isinstance(next(iter(tests.values())), xp.ndarray) else 1
        for scale, tests in zip(form.scales, form.rule.tests, strict=True)
    ]
    thinned = tuple(slice(None, None, step) for step in form.thin)
    spreads = {name: values[thinned].std() for name, values in form.fixed.values.items()}
    quiet = dict(form.plan.quiet)
    shares = {n: quiet.get(n, 1.0) * ratio(form.variances[n] ** 0.5, spreads[n]) for n in spreads}
    loudest = xp.stack([xp.zeros(()), *shares.values()]).max()
    slight = loudest <= SLIGHT

    count = 2 * DRAWS if math.prod(form.data.shape) <= _MOST_DOUBLED else DRAWS
    rule = form.rule if max(steps) == 1 else _on_blocks(form, steps)
    draws, bias = _drawn(form, rule, steps, spreads, count)
    if max(steps) > 1 and not surely(slight):
        # The bias follows each sample's noise, not a block's.
        bias = _drawn(form, form.rule, [1] * len(steps), spreads, 1).bias
    bias = xp.abs(xp.where(slight, 0.0, bias + form.unbiasing)) + _correlated_bias(form)
    slow = _drifts(form, rule, steps, spreads, shares, duration) if spreads else None
    return SensorErrors(draws, slow, bias, loudest)


def channel_draws(form: SampleForm, name: str) -> NumArray:
    """Those of the noise in one channel of a series."""
    sizes: dict[Source, NumArray] = {name: noise_at(form, name, [1])}
    return tested_responses(
        form.rule, form.formula, form.fixed.values, form.raw, sizes, DRAWS
    ).draws


def _drawn(
    form: SampleForm, rule: Rule, steps: Sequence[int], spreads: Mapping[str, NumArray], count: int
) -> Responses:
    xp, missing, values = form.xp, form.fixed.missing, _middles(form, steps)
    sizes: dict[Source, NumArray] = {}
    for name in values:
        sizes[name] = noise_at(form, name, steps)
        if missing is not None:
            # A value that was filled in may be wrong by the whole spread.
            sizes[name] = xp.where(missing, spreads[name], sizes[name])
    integrands = dict.fromkeys(piece.integrand for piece in form.formula.pieces)
    kinked = list(filter(may_have_kinks, integrands))
    for integrand in kinked:
        # A jump lies anywhere between two samples.
        field = rule.fields(values)(integrand)
        rough = [along(line.differences(ORDER), field, k) for k, line in enumerate(rule.lines)]
        sizes[integrand] = xp.abs(xp.stack(rough)).sum(axis=0)
    # A traced sparse product holds many copies of its operand, which must fit a CPU's cache.
    singly = xp is not np and on_cpu() and form.plan.family != "sines"
    raw, spikes = stop_gradient(form.raw), [*form.plan.switched, *kinked]
    return tested_responses(rule, form.formula, values, raw, sizes, count, spikes, singly)


def _drifts(
    form: SampleForm,
    rule: Rule,
    steps: Sequence[int],
    spreads: Mapping[str, NumArray],
    shares: Mapping[str, NumArray],
    duration: NumArray,
) -> Float[NumArray, "shapes rows columns"]:
    """The change when a sensor is offset, or drifts along a ramp or a parabola, by about its noise.

    Only noise that lasts leaves an offset, as rounding does in a record that comes to rest.
    """
    xp, formula, values = form.xp, form.formula, _middles(form, steps)

    def shapes(name: str) -> NumArray:
        elapsed = form.fixed.measured[name].elapsed
        if elapsed is None:
            axis = formula.axes.index("t") if "t" in formula.axes else 0
            mesh = xp.meshgrid(*(line.times for line in rule.lines), indexing="ij", sparse=True)
            progress = (mesh[axis] - mesh[axis].min()) / xp.ptp(mesh[axis])
        else:
            progress = elapsed / duration
        level, ramp, parabola, _ = trends(progress)
        lasting = 1 - 1 / form.errors[name].colour if name in form.errors else 0.0
        return xp.stack([level * lasting * SAFETY / DRIFT, ramp / 2, parabola / 2])

    change = {
        name: changes(rule, values, {name: array + NUDGE * spreads[name] * shapes(name)})
        for name, array in values.items()
    }
    parts = zip(change, tested_changes(rule, formula, change, 3), strict=True)
    return xp.concatenate([part * (shares[name] / NUDGE) for name, part in parts])


def _correlated_bias(form: SampleForm) -> NumArray | float:
    """Hum or slow noise bends a nonlinear term's mean, even if no test function passes it."""
    xp, rule, values = form.xp, form.rule, form.fixed.values
    sizes = {name: errors.correlated for name, errors in form.errors.items()}
    if not sizes or not (curved := form.formula.curved):
        return 0.0

    def bias() -> NumArray:
        moves = {name: size * _waveform(form, name) for name, size in sizes.items()}
        up = changes(rule, values, {name: values[name] + moves[name] for name in moves})
        down = changes(rule, values, {name: values[name] - moves[name] for name in moves})
        bends = rule.tested(lambda integrand: (up(integrand) + down(integrand)) / 2, curved)
        return xp.abs(columns_of(form.formula, bends, curved))

    present = (xp.stack(list(sizes.values())) != 0).any()
    return if_any(present, bias, lambda: xp.zeros(form.raw.shape))


def _waveform(form: SampleForm, name: str) -> NumArray | float:
    """One of unit size. A derivative inside a term feels the fastest part that is not smoothed."""
    # The innermost derivative along an axis is the one that meets the noise.
    inner = reversed(inner_derivatives(form.formula.pieces))
    strides = {node.axis: form.rule.smoothing.get(node, _STENCIL_CELL) for node in inner}
    if not strides:
        return 1.0
    xp, errors = form.xp, form.errors[name]
    rate, mesh = ratio(errors.slope, errors.correlated), np.indices(form.data.shape, sparse=True)
    phase = sum(mesh[k] * xp.minimum(rate, _PASSED / stride) for k, stride in strides.items())
    power = xp.minimum(ratio(errors.density, errors.correlated) ** 2 / min(strides.values()), 1.0)
    return xp.sqrt(1 - power) + xp.sqrt(2 * power) * xp.cos(phase)


def _middles(form: SampleForm, steps: Sequence[int]) -> dict[str, NumArray]:
    """The values in the middle of each block."""
    kept = tuple(slice(step // 2, None, step) for step in steps)
    return {name: array[kept] for name, array in form.fixed.values.items()}


def noise_at(form: SampleForm, name: str, steps: Sequence[int]) -> NumArray:
    """The noise in the mean of each block of samples, from those at which it was examined."""
    xp, channel = form.xp, form.fixed.measured[name]
    values = channel.values
    if name in form.plan.switched:
        rounding = channel.eps * xp.abs(values)
        if not form.plan.midway:
            return rounding
        # A switch that may be midway is anywhere in its step.
        line = channel.line or form.fixed.lines[0]
        jumps = xp.abs(values - values[xp.maximum(line.entries - 1, line.first)])
        return xp.maximum(jumps / 12**0.5, rounding)
    noise = dict(form.plan.quiet).get(name, 1.0) * form.errors[name].noise
    for axis, (thin, step) in enumerate(zip(form.thin, steps, strict=True)):
        if step > thin:
            power = smoothed(xp.moveaxis(noise, axis, -1) ** 2, (step - 1) // thin // 2 + 1)
            noise = xp.moveaxis(xp.sqrt(power), -1, axis)
    noise = xp.where(noise == noise, noise, 0.0) / math.sqrt(math.prod(steps))
    for axis, (size, thin, step) in enumerate(zip(values.shape, form.thin, steps, strict=True)):
        if max(thin, step) > 1:
            noise = xp.take(noise, np.arange(step // 2, size, step) // thin, axis, mode="clip")
    return noise


def _on_blocks(form: SampleForm, steps: Sequence[int]) -> Rule:
    lines, tests = [], []
    for line, step, matrices in zip(form.fixed.lines, steps, form.rule.tests, strict=True):
        lines.append(line_of(line.times[step // 2 :: step]))
        if step > 1:
            blocks = np.minimum(np.arange(line.size) // step, lines[-1].size - 1)
            sums = np.eye(lines[-1].size)[blocks]
            matrices = {order: matrix @ sums for order, matrix in matrices.items()}
        tests.append(matrices)
    smoothing = {
        node: stride / steps[node.axis]
        for node, stride in form.rule.smoothing.items()
        if stride >= FINEST_STRIDE * steps[node.axis]
    }
    return dataclasses.replace(form.rule, lines=lines, tests=tests, smoothing=smoothing)
