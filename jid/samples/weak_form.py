"""`SampleForm`: one formula on some channels, with its noise, its tests and its columns.

What a plan leaves open is chosen here, by rules that also run on traced values.
"""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Collection
from functools import cached_property

import numpy as np

from jid.formula.expression import Functions, Name, Piece, shift_of
from jid.formula.formula import Formula
from jid.runtime.arrays import (
    NumArray,
    changed,
    mean_where,
    namespace,
    quantile_where,
    ratio,
    stepped,
)
from jid.runtime.backend import correlate, each, if_any, mapped, stop_gradient, surely
from jid.runtime.sparse import along
from jid.samples.band import sine_scales
from jid.samples.channels import Channels
from jid.samples.draws import NUDGE, change_between, tested_changes
from jid.samples.families import PointTests, SineTests, SplineTests, TabulatedTests, Tests
from jid.samples.line import Line
from jid.samples.plan import Even, Plan, Scale, Timing
from jid.samples.pointwise import possible_share
from jid.samples.quadrature import QUADRATURES, WIDEST, Quadrature, blurred, lagrange
from jid.samples.roughness import Differences, Roughness, roughness
from jid.samples.rule import Fields, Rule
from jid.samples.scales import moving_names, spline_scales
from jid.samples.smoothing import Stencils
from jid.samples.unbiased import unbiasing
from jid.solver.margins import NOISE_ERROR, SAFETY

_WIDTHS = np.array([10, 8, 6, 4, 2])
# A wider polynomial would magnify the noise where a lag reaches beyond the last sample.
_RETIMED_WIDTH = 4
# A signal with fewer steps to a radian passes the differences that measure noise.
_ROUGH_LAG = 3.0
# A field's noise is examined on about this many points.
_EXAMINED_POINTS, _LEAST_EXAMINED = 30_000, 24
# Below this share of a variable's spread, the square of its noise is not worth working out.
SLIGHT = 1e-6


class SampleForm:
    """`inputs` were set, not measured, so what looks like noise in them is not corrected for."""

    def __init__(
        self,
        data: Channels,
        formula: Formula,
        functions: Functions,
        inputs: Collection[str],
        plan: Plan,
    ) -> None:
        self.data, self.formula, self.functions = data, formula, functions
        self.inputs, self.plan, self.fixed = inputs, plan, stop_gradient(data)
        self.xp, self.thin = namespace(data.lines[0].times), _thinning(data.shape)

    @cached_property
    def errors(self) -> dict[str, Roughness]:
        """Of each channel but the switched ones."""
        data, xp, held = self.fixed, self.xp, self.plan.switched
        channels = {name: channel for name, channel in data.measured.items() if name not in held}
        states = moving_names(self.formula)
        apart = any(channel.line is not None for channel in channels.values())
        examined = [-(-size // step) for size, step in zip(data.shape, self.thin, strict=True)]
        parallel = [math.prod(examined) // size for size in examined]
        pairs, complete = zip(data.lines, parallel, strict=True), bool(self.plan.regular)
        shared = [] if apart else [self._differences(*pair, complete) for pair in pairs]

        def of(
            values: NumArray, stated: NumArray, eps: NumArray, line: Line | None, state: NumArray
        ) -> Roughness:
            if not self.plan.regular:
                usable = (clock.usable for clock in ([line] if line else data.lines))
                known = functools.reduce(operator.and_, xp.meshgrid(*usable, indexing="ij"))
                known = known if data.holes is None else known & ~data.holes
                values = xp.where(known, values, np.nan)
            axes = [self._differences(line)] if line else shared
            forcing = xp.logical_not(state) & (len(data.lines) == 1 and bool(states))
            return roughness(values, axes, eps, stated, state, forcing, self.thin)

        found = each(
            of, {name: (*channel[:4], name in states) for name, channel in channels.items()}
        )
        for name in found.keys() & self.plan.stated:
            found[name] = found[name].within(self.stated_levels[name])
        if any(self.formula.orders) or len(data.lines) > 1 or not found:
            return found
        share = xp.ones(())
        if not self.formula.homogeneous:
            rule = self.rule_of(QUADRATURES["high-order"], tested=False)
            sizes = {name: errors.noise for name, errors in found.items()}
            share = possible_share(self.formula, rule, data.values, sizes)
        # A richer law may explain part of a residual that is noise.
        colour = SAFETY if self.formula.discrete and not self.plan.stated else 1.0
        part = xp.minimum(share, 1.0)
        share = part if self.plan.stated else share

        def allowed(noise: NumArray) -> NumArray:
            """The roughness at a few jumps is no reason to doubt that of the other samples."""
            level = share * mean_where(noise**2, noise == noise) ** 0.5
            return xp.maximum(share * noise, xp.minimum(noise, level))

        return {
            name: Roughness(*(part * each for each in errors))._replace(
                noise=xp.maximum(allowed(errors.noise), channels[name].stated),
                colour=xp.maximum(part * errors.colour, colour),
            )
            for name, errors in found.items()
        }

    def _differences(self, line: Line, parallel: int = 1, complete: bool = False) -> Differences:
        """An input with a clock of its own, or a delay, may switch anywhere on the line."""
        xp, held = self.xp, [self.fixed.measured[name] for name in self.plan.switched]
        if not held:
            return Differences(line, parallel, complete)
        switches, common = xp.ones(line.size), all(channel.line is None for channel in held)
        if common and line is self.fixed.lines[0] and not self.formula.shifts:
            moves = sum(channel.values != xp.roll(channel.values, 1) for channel in held)
            # A kink may lie a sample before the switch that was logged, or after it.
            switches = correlate(1.0 * moves * (line.entries > 0), np.ones(3))
        return Differences(line, parallel, complete, switches)

    @cached_property
    def stated_levels(self) -> dict[str, NumArray]:
        """The RMS of the noise that the caller stated."""
        measured = self.fixed.measured
        sizes = {name: measured[name].stated for name in self.plan.stated if name in measured}
        return {name: mean_where(each**2, each == each) ** 0.5 for name, each in sizes.items()}

    @cached_property
    def variances(self) -> dict[str, NumArray]:
        noise = {name: (errors.noise,) for name, errors in self.errors.items()}
        found = each(lambda sizes: mean_where(sizes**2, sizes == sizes), noise)
        return dict.fromkeys(self.plan.switched, self.xp.zeros(())) | found

    def noises(self, correlated: bool = False) -> dict[str, tuple[NumArray, NumArray]]:
        """The variance of each channel's white noise, and that of any `correlated` noise.

        What passes for the second may be fine signal, so it counts only on request.
        """
        slower = {name: errors.correlated**2 for name, errors in self.errors.items()}
        return {n: (x, correlated * slower.get(n, x)) for n, x in self.variances.items()}

    @cached_property
    def scales(self) -> tuple[Scale, ...]:
        if self.plan.scales is not None:
            return self.plan.scales
        if self.plan.family == "sines":
            return sine_scales(self.fixed, self.formula, self.plan.counts)[0]
        return spline_scales(self.fixed, self.formula, self.noises())

    @property
    def is_slow(self) -> NumArray:
        """Whether the signal is too slow to make the samples rough."""
        return self.xp.asarray(self.scales[0].lag >= _ROUGH_LAG)

    @property
    def rates(self) -> NumArray:
        """The data's angular frequency along each axis."""
        pairs = zip(self.fixed.lines, self.scales, strict=True)
        return self.xp.stack([1 / (line.mean_step * scale.lag) for line, scale in pairs])

    @cached_property
    def tests(self) -> list[Tests]:
        axes, terms = len(self.data.lines), len(self.formula.terms)
        per_axis = zip(self.data.lines, self.scales, self.formula.orders, strict=True)
        if self.formula.discrete and self.plan.family == "compact":
            return [PointTests(self.data.lines[0])]
        if self.plan.even and self.data.lines[0].tabular is not None:
            return [self._tabulated(self.plan.even)]
        if self.plan.family == "sines":
            return [SineTests(*axis, terms, bool(self.plan.regular)) for axis in per_axis]
        found = [SplineTests(*axis, of_field=axes > 1) for axis in per_axis]
        # Combined tests would all touch a missing value.
        whole = self.data.missing is None or ~self.data.missing.any()
        for tests, rate in zip(found, self.rates, strict=True):
            tests.whiten(QUADRATURES["high-order"], rate, whole)
        return list(found)

    def _tabulated(self, even: Even) -> TabulatedTests:
        (order,), terms, sines = self.formula.orders, len(self.formula.terms), even.stride is None
        scale = changed(self.scales[0], stride=even.stride, sweep=even.sweep)

        def family(line: Line) -> SineTests | SplineTests:
            if sines:
                return SineTests(line, scale, order, terms, plain=True)
            return SplineTests(line, scale, order, of_field=False)

        rules = self.quadrature, self.quadrature.finer
        return TabulatedTests(self.data.lines[0], family, rules, order, power=int(sines))

    @cached_property
    def weights(self) -> NumArray:
        """Those of the tests. One that touches a missing value has none."""
        weights = functools.reduce(self.xp.kron, [tests.weights for tests in self.tests])
        if self.data.missing is None:
            return weights
        touched = 1.0 * self.data.missing
        for axis, tests in enumerate(self.tests):
            touched = (
                along(tests.supports(), touched, axis)
                if isinstance(tests, SplineTests)
                else touched.sum()
            )
        return weights * (touched.ravel() == 0)

    @cached_property
    def width(self) -> NumArray | int:
        """On erratic steps, the stencil width at which the tested variables change least."""
        usual, data = QUADRATURES[self.plan.quadrature].width, self.fixed
        if self.plan.even:
            return usual
        if self.plan.width is not None or self.plan.family == "sines" or not data.measured:
            return usual if self.plan.width is None else self.plan.width
        lines = [*data.lines, *(channel.line for channel in data.measured.values() if channel.line)]
        # In a short record most stencils are lopsided, which magnifies noise too.
        erratic = self.xp.stack(
            [line.erratic | (line.usable.sum() < 2 * WIDEST) for line in lines]
        ).any()
        pieces = [Piece(self.formula.orders, Name(name)) for name in data.measured]
        xp, counted = self.xp, self.weights > 0

        def tested(width: NumArray) -> NumArray:
            rule = self.rule_of(Quadrature(width))
            return stop_gradient(rule.tested(rule.fields(data.values), pieces))

        def steadiest() -> NumArray:
            each = mapped(tested, xp.asarray(_WIDTHS))
            both = xp.concatenate([xp.diff(each, axis=0), each[-1:]]).swapaxes(0, 1)
            *moves, sizes = quantile_where(abs(both), counted, 0.75)
            total = ratio(xp.stack(moves), sizes).sum(axis=1)
            # Two widths that both pass a short stretch's length are the same rule.
            return xp.asarray(_WIDTHS[1:])[xp.where(total > 0, total, np.inf).argmin()]

        return xp.where(erratic, if_any(erratic, steadiest, lambda: xp.asarray(usual)), usual)[()]

    @property
    def quadrature(self) -> Quadrature:
        return QUADRATURES[self.plan.quadrature]._replace(width=self.width)

    @cached_property
    def rule(self) -> Rule:
        return self.rule_of(self.quadrature)

    def rule_of(self, quadrature: Quadrature, tested: bool = True) -> Rule:
        """One that is not `tested` only makes fields."""
        data, plan, pieces = self.data, self.plan, self.formula.pieces
        orders = zip(*(piece.orders for piece in pieces), strict=True)
        pairs = zip(self.tests, orders, strict=True) if tested else ()
        matrices = [tests.matrices(quadrature, sorted({0, *used})) for tests, used in pairs]

        def interpolation(
            line: Line, at: NumArray, anchors: NumArray, held: NumArray
        ) -> tuple[NumArray, NumArray]:
            def weigh(nodes: NumArray, used: NumArray) -> NumArray:
                # A held value stands for its step, so a shifted step is the mean of those it spans.
                before = self.xp.where(used & (nodes <= 0), nodes, -np.inf).max(axis=0)
                after = self.xp.where(used & (nodes > 0), nodes, np.inf).min(axis=0)
                near = used & (~held | (nodes == before) | (nodes == after))
                return lagrange(nodes, near, np.zeros((1, 1)))[0]

            return line.stencils(quadrature._replace(paired=False), weigh, anchors, at)

        apart = {}
        for name, (at, anchors, _) in data.readings.items():
            variable, _, by = shift_of(name)
            held = np.bool_(by and variable in plan.switched)
            apart[name] = data.measured[variable].line, at, anchors, held
        interpolations = {
            name: data.lines[0].operator(*stencils)
            for name, stencils in each(interpolation, apart).items()
        }
        return Rule(
            data.lines,
            self.formula.axes,
            matrices,
            interpolations,
            data.exact,
            self.functions,
            dict(plan.smoothing),
            self._retiming(finer=not quadrature.spare),
            finer=not quadrature.spare,
            patch=data.patches and functools.partial(data.patches.fill, finer=not quadrature.spare),
        )

    def _retiming(self, finer: bool) -> dict[str, tuple[NumArray, NumArray]]:
        line, found = self.fixed.lines[0], {}
        for timing in self.plan.timings:
            name, lag, blur = timing
            switched = shift_of(name).variable in self.plan.switched
            # A hold lasts as long as its own step, but any other lag is the same at all times.
            at = line.times + lag * line.unit * (line.reach if switched or timing.held else 1.0)
            if switched:
                # A polynomial would carry a switch far beyond the end of its stretch.
                at = at.clip(line.times[line.first], line.times[line.last])
            anchors = (line.entries + math.floor(lag)).clip(line.first, line.last)
            rule = Quadrature(_RETIMED_WIDTH + 2 * finer, spare=0)
            found[name] = line.stencils(rule, functools.partial(blurred, blur=blur), anchors, at)
        return found

    def under(self, plan: Plan, errors: dict[str, Roughness] | None = None) -> "SampleForm":
        """The same with other `timings` or `quiet`, or with other hum in some `errors`."""
        other = copy.copy(self)
        other.plan = plan
        if errors:
            other.errors = self.errors | errors
        vars(other).pop("unbiasing", None)
        if plan.timings != self.plan.timings:
            for name in ("raw", "lag_responses"):
                vars(other).pop(name, None)
            other.rule = dataclasses.replace(self.rule, retiming=other._retiming(finer=False))
        return other

    def retimed(self, timings: tuple[Timing, ...]) -> "SampleForm":
        return self.under(changed(self.plan, timings=timings))

    @cached_property
    def slope(self) -> Stencils:
        """The derivative along the first axis."""
        return Stencils(self.fixed.lines[0])

    @cached_property
    def plain(self) -> Fields:
        """The channels on the common grid, at the times that the record gives them."""
        return dataclasses.replace(self.rule, retiming={}).fields(self.fixed.values)

    @cached_property
    def lag_responses(self) -> NumArray | None:
        """For each of the formula's spellings, the change in [G | b] if it is read a step later.

        Only the channels of a differential equation along one axis can be out of step.
        """
        data, formula, rule = self.fixed, self.formula, self.rule
        names = [name for name in formula.spelled if shift_of(name).variable in data.measured]
        # Unless the equation names the time, a lag of all its channels changes nothing. So that
        # of one is the opposite of the others' together.
        states = sorted(moving_names(formula) & set(names))
        reference = None if formula.axes[0] in formula.spelled else [*states, *names, None][0]
        names = [name for name in names if name != reference]
        if len(data.lines) > 1 or not formula.orders[0] or formula.homogeneous or not names:
            return None
        (line,), before = data.lines, rule.fields(data.values)
        values = self.xp.stack([self.plain(Name(name)) for name in names])
        nudged = values + NUDGE * line.unit * self.slope(values, -1, 1)
        change = {
            name: change_between(before, rule.fields(data.values, {Name(name): nudged[place]}))
            for place, name in enumerate(names)
        }
        found = dict(zip(names, stop_gradient(tested_changes(rule, formula, change)), strict=True))
        total = functools.reduce(operator.add, found.values())
        each = [found.get(name, -total * (name == reference)) for name in formula.spelled]
        return self.xp.stack(each) / NUDGE

    def columns_by(self, rule: Rule) -> NumArray:
        return self.formula.mix(rule.tested(rule.fields(self.data.values), self.formula.pieces))

    @cached_property
    def raw(self) -> NumArray:
        """[G | b] of the samples as they are."""
        return self.columns_by(self.rule)

    @cached_property
    def unbiasing(self) -> NumArray:
        """What to add to `raw` for the bias that noise puts into polynomial terms."""
        data, sensors = self.data, {}
        examined = tuple(slice(None, None, step) for step in self.thin)
        for name in self.formula.spelled:
            variable = shift_of(name).variable
            if variable in self.errors and variable not in self.inputs:
                channel, reading = data.measured[variable], data.readings.get(name)
                exact = reading and mean_where(reading.exact, data.lines[0].usable)
                stated = channel.stated[examined].any()
                # In a slow signal, roughness that no test passes is noise all the same.
                quiet = dict(self.plan.quiet).get(variable, 1.0)
                share = self.xp.where(self.is_slow, 1.0, quiet)
                sensors[name] = channel.values, share * self.errors[variable].noise, stated, exact
        variances = each(self._typical_variance, sensors)
        noisy = {
            name: variance for name, variance in variances.items() if not surely(variance == 0)
        }
        return self.xp.zeros_like(self.raw) + unbiasing(self.rule, self.formula, data.values, noisy)

    def _typical_variance(
        self, values: NumArray, noise: NumArray, stated: NumArray, exact: NumArray
    ) -> NumArray:
        """That of the noise which is everywhere: jumps and outliers do not count."""
        xp, known = self.xp, noise == noise
        # The variable's own variance carries the units, and so the derivative.
        unit = values[tuple(slice(None, None, step) for step in self.thin)].var()
        power = ratio(noise**2, stop_gradient(unit))
        usual = xp.exp(mean_where(xp.log(power), power > 0))
        share = stepped(mean_where(power, power <= 10 * usual), 128)
        # A variance from n samples is uncertain by √(2/n).
        enough = (known.sum() * NOISE_ERROR**2 >= 2) | stated
        if exact is not None:
            # Interpolation averages the noise, so most values must be the variable's own.
            enough &= exact > 0.9
        return xp.where(enough & (share > SLIGHT**2), share, 0.0) * unit


def _thinning(shape: tuple[int, ...]) -> list[int]:
    """Steps along each axis that leave a field about `_EXAMINED_POINTS` points."""
    steps = [1] * len(shape)
    while len(steps) > 1:
        left = [size / step for size, step in zip(shape, steps, strict=True)]
        longest = int(np.argmax(left))
        if math.prod(left) <= _EXAMINED_POINTS or left[longest] < 2 * _LEAST_EXAMINED:
            break
        steps[longest] += 1
    return steps
