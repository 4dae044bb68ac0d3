"""When each channel of a series was really read.

Any channel may be early or late by a fraction of a step: a controller holds its output, a logger
takes a backward difference or reads its channels in turn, a sensor lags, a stated delay is a little
off. Where the residual shows a lag, the channel is read that much later. The solver's bounds cover
whatever further lag the residual leaves open.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.optimize

from jid.formula.expression import shift_of
from jid.runtime.arrays import EPS, NumArray, changed, norm, ratio
from jid.samples.plan import Timing
from jid.samples.scales import moving_names
from jid.samples.weak_form import SampleForm
from jid.solver.lags import projection
from jid.solver.margins import CHANCE, CLEARLY_WORSE, COMPUTED, FADE, FEWEST, LATE, SAFETY

# A longer lag is a delay, which belongs in the formula.
_LONGEST = 1.25
_MOST_EVALUATIONS = 6


def lag_shapes(form: SampleForm, noise: NumArray) -> NumArray | None:
    """As in `Uncertainty`, for sensors whose loudest `noise` is this share of their spread.

    The states of a computed record share one clock, unless it has shown otherwise.
    """
    if form.lag_responses is None:
        return None
    measured = 1.0 if form.plan.timings else 1 - 1 / (1 + (noise / COMPUTED) ** FADE)
    forcings, common, sizes = forcings_of(form), form.fixed.lines[0], []
    # One state that is late against all others is this far from a lag that they all share.
    alone = np.sqrt(1 - 1 / max(len(form.fixed.measured), 2))
    for name in form.formula.spelled:
        channel = form.fixed.measured.get(shift_of(name).variable)
        step = ((channel and channel.line) or common).mean_step / common.mean_step
        sizes.append(LATE * step * (1.0 if name in forcings else measured * alone))
    return form.xp.stack(sizes)[:, None, None] * form.lag_responses


def undone(form: SampleForm) -> list[NumArray]:
    """The change in [G | b] without its lags. No missing term could pass for that of a switch."""
    switches = tuple(each for each in form.plan.timings if _is_switch(form, each.name))
    return [] if switches == form.plan.timings else [form.retimed(switches).raw - form.raw]


def timed(form: SampleForm) -> SampleForm:
    """A known form under the timings that its residual shows, starting from those of its plan."""
    if form.lag_responses is None or not np.isfinite(form.raw).all():
        return form
    taken = {each.name for each in form.plan.timings}
    switches = [name for name in forcings_of(form) if _is_switch(form, name)]
    if switches:
        others = tuple(each for each in form.plan.timings if each.name not in switches)
        anywhere = form.retimed(others)
        form = min([_held(form, switches, -0.5), _held(form, switches, 0.5), anywhere], key=_misfit)
        form.plan = changed(form.plan, midway=not _clearly_better(form, anywhere, everywhere=False))
    if smooth := [name for name in forcings_of(form) if name not in {*switches, *taken}]:
        # In a closed loop a hold may show to second order alone, where no slope leads to it.
        held = _held(form, smooth, -0.5)
        form = held if _clearly_better(held, form) else form
    for _ in form.formula.spelled:
        better = next((each for each in _refits(form) if _clearly_better(each, form)), None)
        if better is None:
            break
        form = better
    return form


def forcings_of(form: SampleForm) -> list[str]:
    """The spellings of the channels that have no equation, and of all that are shifted."""
    states = moving_names(form.formula) | set(form.plan.states)
    channels = (n for n in form.formula.spelled if shift_of(n).variable in form.data.measured)
    return [name for name in channels if name not in states - set(form.inputs)]


def _is_switch(form: SampleForm, name: str) -> bool:
    return shift_of(name).variable in form.plan.switched


def _held(form: SampleForm, names: Sequence[str], lag: float) -> SampleForm:
    """A held value is the mean over its step. A second integration smooths its stairs."""
    blur = (-1 if form.formula.orders[0] == 1 else 1) / 24
    return _with(form, [Timing(name, lag, blur) for name in names])


def _with(form: SampleForm, timings: Sequence[Timing]) -> SampleForm:
    by_name = {each.name: each for each in (*form.plan.timings, *timings)}
    return form.retimed(tuple(by_name.values()))


def _refits(form: SampleForm) -> Iterator[SampleForm]:
    """With a free lag for the channel that promises most; then with free blurs."""
    assert form.lag_responses is not None
    left, traces = _residuals(form, form.raw, form.lag_responses)
    lags = -ratio(np.sum(traces * left, axis=(1, 2)), np.sum(traces**2, axis=(1, 2)))
    remaining = np.linalg.norm(left + lags[:, None, None] * traces, axis=1)[:, left.any(axis=0)]
    gains = -np.log(remaining + np.sqrt(EPS)).sum(axis=1) * (abs(lags) < SAFETY * _LONGEST)
    fitted = [each for each in form.plan.timings if not each.held]
    if gains.max() > _least_gain(form):
        # One of two channels may be late or the other early. Inputs are early, and sensors late.
        close, forcings = np.flatnonzero(gains > 0.9 * gains.max()).tolist(), forcings_of(form)
        place = max(close, key=lambda k: (form.formula.spelled[k] in forcings, lags[k] > 0))
        name = form.formula.spelled[place]
        before = next((each for each in form.plan.timings if each.name == name), Timing(name))
        free = [each for each in fitted if each.name != name]
        free.append(before._replace(lag=before.lag + lags[place]))
        if found := _fitted(form, free, blurs=False):
            lag = next(each.lag for each in found.plan.timings if each.name == name)
            held = _held(found, [name], math.copysign(0.5, lag))
            as_good = _misfit(held) < _misfit(found) + _chance(form)
            yield held if as_good and name in forcings else found
    if fitted and (found := _fitted(form, fitted, blurs=True)):
        yield found


def _fitted(form: SampleForm, free: Sequence[Timing], blurs: bool) -> SampleForm | None:
    """With the lags that fit best, unless one of them is too long."""
    sizes = _residuals(form, form.raw, unit=False)[0]
    sizes = norm(sizes) + EPS

    @functools.cache
    def trial(*numbers: float) -> SampleForm:
        pairs = zip(free, np.reshape(numbers, (len(free), -1)).tolist(), strict=True)
        return _with(form, [Timing(t.name, *[*row, t.blur][:2]) for t, row in pairs])

    def residuals(numbers: np.ndarray) -> np.ndarray:
        return (_residuals(form, trial(*numbers).raw, unit=False)[0] / sizes).ravel()

    limit = SAFETY * _LONGEST
    start = np.ravel([each[1 : 2 + blurs] for each in free]).clip(-_LONGEST, _LONGEST)
    best = scipy.optimize.least_squares(
        residuals, start, bounds=(-limit, limit), ftol=1e-3, gtol=EPS, max_nfev=_MOST_EVALUATIONS
    ).x
    return trial(*best) if abs(best).max() <= _LONGEST else None


def _residuals(
    form: SampleForm, columns: NumArray, changes: NumArray | None = None, unit: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """`(rows, targets)`: each target's residual, and what some `changes` of the columns add to it.

    Both are relative to the residual's size if `unit`, and otherwise to the target's.
    """
    formula, weights = form.formula, form.weights[:, None]
    columns = np.nan_to_num(columns, posinf=0.0, neginf=0.0)
    count, scales = len(formula.terms), ratio(1.0, norm(weights * columns))
    columns = weights * columns * scales
    changes = np.zeros((0, *columns.shape)) if changes is None else weights * changes * scales
    lefts, traces = [], []
    for terms, targets in formula.blocks or [(range(count), range(len(formula.targets)))]:
        given, wanted = np.array(terms), count + np.array(targets)
        basis, fits = projection(columns[:, given], columns[:, wanted])
        moved = changes[..., wanted] - changes[..., given] @ fits
        both = np.concatenate([columns[None, :, wanted], moved])
        both -= basis @ (basis.T @ both)
        lefts.append(both[0])
        traces.append(both[1:])
    left, trace = np.hstack(lefts), np.concatenate(traces, axis=-1)
    # What rounding leaves shows nothing.
    sizes = norm(left) * (norm(left) > np.sqrt(EPS)) if unit else 1.0
    return ratio(left, sizes), ratio(trace, sizes)


def _misfit(form: SampleForm, spared: int = 0) -> float:
    """Each equation has its own noise, so the logarithms of their residuals add up.

    The worst rows may be `spared`.
    """
    if not np.isfinite(form.raw).all():
        return np.inf
    left = np.sort(abs(_residuals(form, form.raw, unit=False)[0]), axis=0)
    return float(np.log(norm(left[: len(left) - spared]) + np.sqrt(EPS)).sum())


def _chance(form: SampleForm, deviations: float = CHANCE) -> float:
    """The fall in `_misfit` that one free number gains at so many standard deviations."""
    spare = max(int(np.count_nonzero(form.weights)) - len(form.formula.terms) - 1, 1)
    return float(np.log1p(deviations**2 / spare) / 2)


def _least_gain(form: SampleForm) -> float:
    return max(np.log(CLEARLY_WORSE), _chance(form, SAFETY * CHANCE))


def _clearly_better(form: SampleForm, other: SampleForm, everywhere: bool = True) -> bool:
    """A lag could also mend a few rows that are wrong for another reason, such as a fast start."""
    counts = [0, min(FEWEST, int(np.count_nonzero(form.weights)) // 10)] if everywhere else [0]
    return all(_misfit(other, n) - _misfit(form, n) > _least_gain(form) for n in counts)
