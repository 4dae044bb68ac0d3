"""The error that noise makes in the tested columns, found by adding that noise again."""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jid.formula.expression import (
    Call,
    Derivative,
    Expression,
    Name,
    Number,
    Piece,
    may_have_kinks,
    nodes,
)
from jid.runtime.arrays import hashed, ratio, signs
from jid.runtime.backend import if_any, mapped, surely
from jid.runtime.devices import on_cpu
from jid.runtime.sparse import along
from jid.samples.dealing import DEALS, Deal
from jid.samples.integrators import trends
from jid.samples.line import line_of
from jid.samples.roughness import smoothed
from jid.samples.rule import Fields, Rule
from jid.samples.weak_form import SampleForm
from jid.solver.margins import DRAWS, KINK_ORDER

# Below this share of a variable's range, the square of its noise is lost beside the noise.
_SLIGHT = 1e-6
_LEAST_STRIDE = 3.0
_NUDGE = 1e-6
# Up to this many samples, twice the draws cost little and give steadier standard errors.
_MOST_DOUBLED = 1 << 13
# With fewer samples, a hand would hold too few.
_FEWEST_DEALT = 256


def responses(form: SampleForm, duration: Any) -> tuple[Any, Any, Any]:
    """Draws of the noise's error, the change under each shape of drift, and the bias's size."""
    xp, names, samples = form.xp, list(form.data.measured), math.prod(form.data.shape)
    count = 2 * DRAWS if samples <= _MOST_DOUBLED else DRAWS
    # A law in discrete time has a row for each sample, and every draw should have every row.
    dealt = len(form.data.lines) == 1 and samples >= _FEWEST_DEALT and not form.formula.discrete
    deal = Deal(samples, count // DEALS) if dealt and names else None
    thinned = tuple(slice(None, None, step) for step in form.thin)
    spreads = xp.stack([values[thinned] for values in form.fixed.values.values()] or [xp.ones(1)])
    spreads = spreads.reshape(len(spreads), -1).std(axis=1)
    sizes = xp.stack([form.variances[name] ** 0.5 for name in names] or [1.0])
    shares = ratio(sizes, spreads)
    slight = (shares <= _SLIGHT).all()
    if deal and _is_pointwise(form):
        (random, bias), slow = _all_at_once(form, deal), _drifts(form, spreads, duration)
    else:
        random, bias, slow = _one_by_one(form, deal, count, spreads, duration, slight)
    slow = slow * shares.repeat(2)[:, None, None] / _NUDGE if names else None
    bias = abs(xp.where(slight, 0.0, bias + form.unbiasing))
    return random, slow, bias + _correlated_bias(form)


def _is_pointwise(form: SampleForm) -> bool:
    """Whether a sample's noise changes the integrands at that sample alone, and has no spikes."""
    integrands = [piece.integrand for piece in form.formula.pieces]
    inner = any(isinstance(node, Derivative) for each in integrands for node in nodes(each))
    spiky = form.plan.switched or any(map(may_have_kinks, integrands))
    return not (inner or spiky or form.rule.interpolations or form.rule.timing)


def _all_at_once(form: SampleForm, deal: Deal) -> tuple[Any, Any]:
    """The draws and the bias, from two passes over the samples."""
    values, directions = form.fixed.values, np.array([[1.0], [-1.0]])
    noise = {n: _noise_at(form, n, [1]) * signs(_bits(form.rule, n)) for n in values}
    change = _change(form, {name: values[name] + directions * noise[name] for name in values})
    rule = dataclasses.replace(
        form.rule, tests=[{order: deal.of(tests) for order, tests in form.rule.tests[0].items()}]
    )
    noisy = [p for p in form.formula.pieces if not _names(p.integrand).isdisjoint(values)]
    tested = rule.tested(lambda integrand: change(integrand).ravel(), noisy, deal.hands)
    draws = form.columns_of(tested, noisy).reshape(DEALS * deal.hands, -1, form.raw.shape[1])
    mean = draws.mean(axis=0)
    return math.sqrt(deal.hands) * (draws[deal.order] - mean), deal.hands * mean


def _drifts(form: SampleForm, spreads: Any, duration: Any) -> Any:
    """The change when each variable is nudged by each shape. Only its own terms feel that."""
    values, pieces = form.fixed.values, form.formula.pieces
    shapes = form.xp.stack(trends(form.fixed.elapsed / duration)[1:3]) * _NUDGE / 2
    changes = {
        name: _change(form, {name: values[name] + spreads[k] * shapes})
        for k, name in enumerate(values)
    }
    felt = {name: [p for p in pieces if name in _names(p.integrand)] for name in values}

    def marked(name: str, piece: Piece) -> Piece:
        """One pass takes all, with the nudged name as a function. Bare variables move alike."""
        bare = isinstance(piece.integrand, Name)
        return Piece(piece.orders, Number(1.0) if bare else Call(name, (piece.integrand,)))

    def change(mark: Expression) -> Any:
        return changes[mark.function](*mark.arguments) if isinstance(mark, Call) else shapes

    marks = [marked(name, piece) for name in felt for piece in felt[name]]
    counts, bare = list(map(len, felt.values())), [mark.integrand == Number(1.0) for mark in marks]
    sizes = form.xp.where(np.array(bare), spreads[np.repeat(range(len(felt)), counts)], 1.0)
    tested = sizes * form.rule.tested(change, marks, len(shapes))
    parts = form.xp.split(tested, np.cumsum(counts)[:-1], axis=-1)
    return form.xp.concatenate(list(map(form.columns_of, parts, felt.values())))


def _change(form: SampleForm, moved: Mapping[str, Any]) -> Fields:
    """That of each integrand when some variables take these values."""
    xp, values = form.xp, form.fixed.values
    before, after = form.rule.fields(values), form.rule.fields({**values, **moved})

    def change(integrand: Expression) -> Any:
        found = after(integrand) - before(integrand)
        # Noise may step outside a function's domain.
        return found if surely(xp.isfinite(found.sum())) else xp.where(xp.isfinite(found), found, 0)

    return change


def _names(integrand: Expression) -> set[str]:
    return {node.name for node in nodes(integrand) if isinstance(node, Name)}


def _bits(rule: Rule, key: object) -> Any:
    """The signs follow the name, so that every formula on a record sees the same noise."""
    places = rule.xp.arange(math.prod(rule.shape), dtype=np.uint32)
    return hashed(places + np.uint32(zlib.crc32(str(key).encode()))).reshape(rule.shape)


def _correlated_bias(form: SampleForm) -> Any:
    """Hum or slow noise bends a nonlinear term's mean, even if no test function passes it."""
    xp, values = form.xp, form.fixed.values
    sizes = {name: errors.correlated for name, errors in form.errors.items()}
    curved = [p for p in form.formula.pieces if not isinstance(p.integrand, Name | Number)]
    if not sizes or not curved:
        return 0.0

    def bias() -> Any:
        up, down = (_change(form, {n: values[n] + k * sizes[n] for n in sizes}) for k in (1, -1))
        bends = form.rule.tested(lambda integrand: (up(integrand) + down(integrand)) / 2, curved)
        return abs(form.columns_of(bends, curved))

    present = (xp.stack(list(sizes.values())) != 0).any()
    return if_any(present, bias, lambda: xp.zeros(form.raw.shape))


def _one_by_one(
    form: SampleForm, deal: Deal | None, count: int, spreads: Any, duration: Any, slight: Any
) -> tuple[Any, Any, Any]:
    """The draws, the bias and the drifts, each from a version of the whole record.

    A large field is drawn on blocks of samples: under tests that are smooth over a block, its one
    value with 1/√size of the noise does what all of its samples would.
    """
    xp, large = form.xp, max(form.thin) > 1 and form.plan.regular
    steps = [
        scale.block if large and isinstance(next(iter(tests.values())), xp.ndarray) else 1
        for scale, tests in zip(form.scales, form.rule.tests, strict=True)
    ]
    # Each version has a bit for its random signs, a factor for them, a drift, and if it is dealt.
    whole = [(0, -1, 0, 0, 0), (0, 1, 0, 0, 0)]
    draws = [(bit, 1, 0, 0, 1) for bit in deal.order] if deal else whole[1:]
    draws += [(bit, 1, 0, 0, 0) for bit in range(len(draws), count)]
    drifts = [(0, 0, k, power, 0) for k in range(len(form.data.measured)) for power in (1, 2)]
    versions = [(0, 0, 0, 0, 0), *dict.fromkeys([*whole, *draws]), *drifts]
    found = _moved(form, steps, np.array(versions), deal, spreads, duration)
    found, end = found - found[0], len(versions) - len(drifts)
    random, bias = found[end - count : end], found[1:3].mean(axis=0)
    # Their mean is the second-order bias, which is counted apart.
    random = (random - random.mean(axis=0)) * math.sqrt(deal.hands if deal else count / (count - 1))
    if max(steps) > 1 and not surely(slight):
        both = _moved(form, [1] * len(steps), np.array(whole), None, spreads, duration)
        bias = both.mean(axis=0) - form.raw
    return random, bias, found[end:]


def _moved(
    form: SampleForm,
    steps: list[int],
    versions: np.ndarray,
    deal: Deal | None,
    spreads: Any,
    duration: Any,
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
            along(line.differences(KINK_ORDER), before(integrand), k)
            for k, line in enumerate(rule.lines)
        )
        sizes[integrand] = sum(map(abs, rough))
    bits = {key: _bits(rule, key) for key in sizes}
    holders = deal.draws(xp.arange(deal.size)) if deal else np.zeros(0)
    drifting = versions[:, 3].any()

    def progress_of(name: str) -> Any:
        if len(rule.lines) == 1:
            return data.measured[name].elapsed / duration
        axis = form.formula.axes.index("t") if "t" in form.formula.axes else 0
        times = rule.lines[axis].times.reshape(-1, *[1] * (len(rule.lines) - 1 - axis))
        return (times - times.min()) / xp.ptp(times)

    def columns(some: Any) -> Any:
        bit, factor, owner, power, dealt = some.T.reshape(5, -1, *[1] * len(rule.shape))

        def noise(key: Any) -> Any:
            place, gain = bit, factor.astype(np.int8)
            if deal and key in form.errors:
                # The same noise as in a formula that takes all draws at once.
                held = 1 * (holders[0] == bit) - 1 * (holders[1] == bit)
                place, gain = bit * (1 - dealt), xp.where(dealt, held, factor)
            elif deal:
                # Two lone spikes in one hand might cancel, so each is in every draw.
                gain = factor * xp.where(dealt, deal.hands**-0.5, 1.0)
            odd = (bits[key] >> place.astype(np.uint32)).astype(np.int8) & 1
            return sizes[key] * ((1 - 2 * odd) * gain)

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
        columns, xp.asarray(np.resize(versions, (groups, -(-len(versions) // groups), 5)))
    )
    return found.reshape(-1, *found.shape[2:])[: len(versions)]


def _noise_at(form: SampleForm, name: str, steps: Sequence[int]) -> Any:
    """The noise in the mean of each block of samples, from those at which it was examined."""
    xp, channel = form.xp, form.fixed.measured[name]
    if name in form.plan.switched:
        # A switch that may be midway is anywhere in its step.
        line = channel.line or form.fixed.lines[0]
        jumps = abs(channel.values - channel.values[xp.maximum(line.entries - 1, line.first)])
        return xp.maximum(
            jumps * (0 in form.plan.timings) / 12**0.5, channel.eps * abs(channel.values)
        )
    noise = form.errors[name].noise
    for axis, (thin, step) in enumerate(zip(form.thin, steps, strict=True)):
        if step > thin:
            power = smoothed(xp.moveaxis(noise, axis, -1) ** 2, (step - 1) // thin // 2 + 1)
            noise = xp.moveaxis(xp.sqrt(power), -1, axis)
    noise = xp.where(noise == noise, noise, 0.0) / math.sqrt(math.prod(steps))
    for axis, (size, thin, step) in enumerate(
        zip(channel.values.shape, form.thin, steps, strict=True)
    ):
        if max(thin, step) > 1:
            noise = xp.take(noise, np.arange(step // 2, size, step) // thin, axis, mode="clip")
    return noise


def _on_blocks(form: SampleForm, steps: list[int]) -> Rule:
    lines, tests = [], []
    for line, step, matrices in zip(form.fixed.lines, steps, form.rule.tests, strict=True):
        lines.append(line_of(line.times[step // 2 :: step]))
        blocks = np.minimum(np.arange(line.size) // step, lines[-1].size - 1)
        sums = step > 1 and np.eye(lines[-1].size)[blocks]
        tests.append({k: matrix @ sums if step > 1 else matrix for k, matrix in matrices.items()})
    smoothing = {
        node: stride / steps[node.axis]
        for node, stride in form.rule.smoothing.items()
        if stride >= _LEAST_STRIDE * steps[node.axis]
    }
    return dataclasses.replace(form.rule, lines=lines, tests=tests, smoothing=smoothing)
