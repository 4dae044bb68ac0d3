"""`CompactForm`: one formula on some channels, with its noise, scales, rules and columns."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from jid.formula.expression import Derivative, Functions, Name, Piece
from jid.formula.formula import Formula
from jid.runtime.arrays import norm, ratio
from jid.samples.compact.channels import Channels
from jid.samples.compact.rule import Rule, test_matrices, whitening
from jid.samples.compact.scales import choose_scales, moving_names
from jid.samples.compact.unbiased import correction
from jid.samples.grid.roughness import Roughness, roughness
from jid.samples.splines import Splines
from jid.samples.switching import is_staircase, is_switched

_WIDTHS = (8, 6, 4, 2)
_CLEARLY_WORSE = 1.3
# A field's noise is examined on about this many points.
_EXAMINED_POINTS, _LEAST_EXAMINED = 30_000, 24
# With fewer samples the noise is too uncertain to correct for; with less noise, not worth it.
_LEAST_CORRECTED_SAMPLES, _LEAST_CORRECTED_NOISE = 200, 1e-7


class CompactForm:
    """`inputs` were set, not measured, so what looks like noise in them is not corrected for."""

    def __init__(
        self, data: Channels, formula: Formula, functions: Functions, inputs: Collection[str]
    ) -> None:
        self.data, self.formula, self.functions, self.inputs = data, formula, functions, inputs
        self.thin = _thinning(data)
        self.switched = [
            name
            for name, own in data.measured.items()
            if own.values.ndim == 1
            and own.anchors is None
            and not own.stated.any()
            and name not in moving_names(formula)
            and is_switched(own.values, name in inputs or is_staircase(own.values))
        ]
        self.errors: dict[str, Roughness] = {
            name: roughness(own.values, own.lines, own.eps, own.stated, self.thin)
            for name, own in data.measured.items()
            if name not in self.switched
        }
        if self.switched:
            # The kinks that switches put into a response would pass for strongly coloured noise.
            for name, found in self.errors.items():
                self.errors[name] = found._replace(noise=found.noise / found.colour, colour=1.0)
        for line in (line for channel in data.measured.values() for line in channel.lines):
            line.forget()
        variances = {name: np.mean(each.noise**2) for name, each in self.errors.items()}
        self.scales = choose_scales(data, formula, dict.fromkeys(self.switched, 0.0) | variances)
        self._whitenings: list[np.ndarray | None] = []
        self._strides: dict[Derivative, float | None] = {}

    @property
    def rates(self) -> np.ndarray:
        """The data's angular frequency along each axis."""
        pairs = zip(self.data.lines, self.scales, strict=True)
        return np.array([1 / (np.median(line.steps) * scale.lag) for line, scale in pairs])

    @cached_property
    def splines(self) -> list[Splines]:
        each = zip(self.data.lines, self.scales, self.formula.orders, strict=True)
        return [Splines(line, scale.stride, scale.degree, zeros) for line, scale, zeros in each]

    @cached_property
    def rule(self) -> Rule:
        return self.timings[0]

    @cached_property
    def timings(self) -> list[Rule]:
        """The rule for each time at which a switch may act that the data allow, likeliest first."""
        plain = self.rule_of(self.width)
        if not self.switched:
            return [plain]
        rules = [dataclasses.replace(plain, hold=hold) for hold in (1, 0, -1)]
        residuals = np.array([residual_of(self.columns_by(rule), self.formula) for rule in rules])
        allowed = residuals <= _CLEARLY_WORSE * residuals.min()
        return [rules[place] for place in np.argsort(residuals) if allowed[place]] or [plain]

    def noise(self, name: str) -> np.ndarray:
        """The size of each examined sample's error. A switch midway is anywhere in its step."""
        if name in self.errors:
            return self.errors[name].noise
        own = self.data.measured[name]
        jumps = np.abs(np.diff(own.values, prepend=0.0))
        jumps[own.lines[0].starts] = 0.0
        midway = any(rule.hold == 0 for rule in self.timings)
        return np.maximum(jumps * midway / np.sqrt(12), own.eps * np.abs(own.values))

    def rule_of(self, width: int, finer: bool = False) -> Rule:
        """Integrals and interpolation through `width` samples, or for a `finer` rule two more."""
        width, spare = (width + 2, 0) if finer else (width, 2)
        tests = [
            test_matrices(splines, scale, {0, *orders}, width, spare)
            for splines, scale, orders in zip(self.splines, self.scales, self._orders, strict=True)
        ]
        if len(tests) > 1:
            # Every rule has the first one's rows.
            self._whitenings = self._whitenings or list(map(whitening, tests, self.rates))
            tests = [
                own if mix is None else {order: mix @ matrix for order, matrix in own.items()}
                for own, mix in zip(tests, self._whitenings, strict=True)
            ]
        data = self.data
        interpolations = {
            name: own.lines[0].interpolation(own.anchors, data.lines[0].times, width, spare)
            for name, own in data.measured.items()
            if own.anchors is not None
        }
        axes, functions = self.formula.axes, self.functions
        return Rule(
            data.lines,
            axes,
            tests,
            interpolations,
            data.exact,
            functions,
            self._strides,
            finer,
            self.switched,
        )

    def columns_by(self, rule: Rule) -> np.ndarray:
        return self.formula.mix(rule.tested(rule.fields(self.data.values), self.formula.pieces))

    @cached_property
    def raw(self) -> np.ndarray:
        """[G | b] of the samples as they are."""
        return self.columns_by(self.rule)

    @cached_property
    def unbiasing(self) -> np.ndarray:
        """What to add to `raw` for the bias that noise puts into polynomial terms."""
        variances = {n: v for n in self.errors if (v := self._typical_variance(n))}
        added = [correction(piece.integrand, variances) for piece in self.formula.pieces]
        pairs = zip(self.formula.pieces, added, strict=True)
        pieces = [Piece(piece.orders, extra) for piece, extra in pairs if extra is not None]
        tested = np.zeros((len(self.raw), len(added)))
        if pieces:
            biased = [extra is not None for extra in added]
            tested[:, biased] = self.rule.tested(self.rule.fields(self.data.values), pieces)
        return self.formula.mix(tested)

    @property
    def _orders(self) -> list[Sequence[int]]:
        return list(zip(*(piece.orders for piece in self.formula.pieces), strict=True))

    def _typical_variance(self, name: str) -> float:
        """That of the noise which is everywhere: jumps and outliers do not count."""
        errors, own = self.errors[name], self.data.measured[name]
        few = own.values.size < _LEAST_CORRECTED_SAMPLES and not own.stated.any()
        if few or name in self.inputs or own.anchors is not None:
            return 0.0
        power = (errors.noise / errors.colour) ** 2
        variance = float(power[power <= 10 * np.median(power)].mean())
        return variance * (variance > (_LEAST_CORRECTED_NOISE * np.ptp(own.values)) ** 2)

    @cached_property
    def width(self) -> int:
        """The stencil width at which the tested variables change least when it grows by two."""
        if not any(line.erratic for own in self.data.measured.values() for line in own.lines):
            return _WIDTHS[0]
        highest = self.formula.orders
        pieces = [Piece(highest, Name(name)) for name in self.data.measured]
        rules = (self.rule_of(width) for width in (_WIDTHS[0] + 2, *_WIDTHS))
        tested = np.array([rule.tested(rule.fields(self.data.values), pieces) for rule in rules])
        sizes = np.quantile(np.abs(tested[-1]), 0.75, axis=0)
        moves = np.quantile(np.abs(np.diff(tested, axis=0)), 0.75, axis=1)
        return _WIDTHS[np.argmin((moves[:, sizes > 0] / sizes[sizes > 0]).sum(axis=1))]


def residual_of(columns: np.ndarray, formula: Formula) -> float:
    unit = np.nan_to_num(ratio(columns, norm(columns)))
    G, b = np.split(unit, [len(formula.terms)], axis=1)
    return float(np.linalg.norm(b - G @ np.linalg.lstsq(G, b)[0]))


def _thinning(data: Channels) -> list[int]:
    """Steps along each axis that leave a field about `_EXAMINED_POINTS` points."""
    steps = [1] * len(data.lines)
    while len(steps) > 1:
        left = [len(line) / step for line, step in zip(data.lines, steps, strict=True)]
        longest = int(np.argmax(left))
        if math.prod(left) <= _EXAMINED_POINTS or left[longest] < 2 * _LEAST_EXAMINED:
            break
        steps[longest] += 1
    return steps
