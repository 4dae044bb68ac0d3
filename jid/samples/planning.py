"""The choices that need known values: repeats, jumps, timings, and smoothing."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jid.formula.expression import Derivative
from jid.runtime.arrays import NumArray, changed, norm, ratio
from jid.samples.band import sine_scales
from jid.samples.channels import Run
from jid.samples.draws import inner_derivatives
from jid.samples.jumps import differentiated, jump_steps
from jid.samples.kinks import between_corners, cornered, loses_a_term
from jid.samples.plan import Plan
from jid.samples.quadrature import QUADRATURES
from jid.samples.scales import bulk_lag, moving_names, pace, spline_scales
from jid.samples.smoothing import FINEST_STRIDE, smoothing_stride
from jid.samples.switching import is_rounded, is_staircase, is_switched
from jid.samples.timing import timed
from jid.samples.weak_form import SampleForm
from jid.solver.margins import CLEARLY_WORSE, EXPLAINED, FEWEST, LOST, SAFETY

FormOf = Callable[[Sequence[Run], Plan], SampleForm]
Jumping = tuple[tuple[str, int], ...]

# With a relative residual above this, the tests may be too fine.
_SWAMPED = 0.3
# With so many levels, a converter's rounding is noise like any other.
_FINE_LEVELS = 100


def planned(form_of: FormOf, runs: Sequence[Run], plan: Plan) -> SampleForm:
    """The form of known runs, under a plan in which nothing is left open."""
    form = _with_repeats(form_of, runs, plan)
    states, forcings = _jumping(form)

    def cut_at(jumping: Jumping) -> SampleForm:
        apart = _with_repeats(form_of, runs, changed(plan, jumping=jumping))
        if not apart.data.lines[0].usable.any():
            return form
        return form if _forcings(form) and loses_a_term(apart, form) else apart

    def better(apart: SampleForm) -> SampleForm:
        limit = max(CLEARLY_WORSE * _residual(apart, apart.raw), EXPLAINED)
        return form if _residual(form, form.raw) < limit else apart

    if states:
        # An input may explain the jumps.
        form = better(cut_at(states)) if _forcings(form) else cut_at(states)
    if forcings:
        # When a forcing jumps says nothing of whether it is held between its jumps.
        form = cut_at((*form.plan.jumping, *forcings))
    return between_corners(form, functools.partial(form_of, runs))


def _jumping(form: SampleForm) -> tuple[Jumping, Jumping]:
    """The series that jump: those with a derivative, and those that are not simply switched."""
    line, measured, orders = form.fixed.lines[0], form.fixed.measured, differentiated(form.formula)
    states = {n: order for n, order in orders.items() if n in measured and n not in form.inputs}
    forcings = {
        n: 1 for n, values in _forcings(form).items() if orders and not is_switched(values, True)
    }

    def among(orders: dict[str, int]) -> Jumping:
        return tuple(
            (name, order)
            for name, order in sorted(orders.items())
            if jump_steps(measured[name].line or line, measured[name].values, order).any()
        )

    return among(states), among(forcings)


def _with_repeats(form_of: FormOf, runs: Sequence[Run], plan: Plan) -> SampleForm:
    form = _settled(form_of, runs, plan)
    stairs = frozenset(
        name
        for run in runs
        for name, values in run.variables.items()
        if values.ndim == 1 and plan.family == "compact" and is_staircase(values)
    )
    if not stairs:
        return form
    # What is differentiated is a state. Anything else may be a slow sensor or controller.
    moving = moving_names(form.formula)
    choices = {stairs & moving, stairs - (set(form.inputs) - moving)}
    # Rounding delays nothing, so all the samples of a fine converter may serve better.
    rounded = {
        name for name in stairs & moving if all(is_rounded(run.variables[name]) for run in runs)
    }
    choices |= {names - rounded for names in choices}
    forms = [
        _settled(form_of, runs, changed(plan, repeated=names)) if names else form
        for names in sorted(tuple(sorted(names)) for names in choices)
    ]
    # With no rows to spare, a residual is small whatever the choice.
    least = len(form.formula.terms) + FEWEST
    usable = [x for x in forms if x.data.lines[0].usable.any() and (x.weights > 0).sum() >= least]
    return min(usable, key=lambda option: _residual(option, option.raw), default=form)


def lowest_sines(form: SampleForm) -> NumArray:
    """Give a regular series the paper's sines, and say whether they serve it. It may be traced."""
    data, formula = form.fixed, form.formula
    form.scales, enough = sine_scales(data, formula, None, widen=False)
    form.plan = changed(form.plan, scales=form.scales)
    enough &= ~data.lines[0].erratic
    if formula.orders[0] > 1:
        # The sines follow the variables' band, but a second derivative's may be far wider.
        lag, _ = pace(data, formula, form.noises(correlated=True), 0)
        enough &= data.shape[0] / (np.pi * lag) <= form.scales[0].rows
    return enough


def needs_splines(form: SampleForm) -> bool:
    """Whether a known series has switches, jumps, corners, repeats, a lag or a noisy slope."""
    stepwise = (
        (is_staircase(values) and not _has_fine_levels(values))
        or is_switched(values, name in form.inputs)
        for name, values in form.data.values.items()
    )
    return any(stepwise) or bool(
        any(_jumping(form)) or cornered(form) or _smoothing(form) or timed(form).plan.timings
    )


def _has_fine_levels(values: NumArray) -> bool:
    return bool(is_rounded(values) and np.ptp(values) > _FINE_LEVELS * abs(np.diff(values)).max())


def _settled(form_of: FormOf, runs: Sequence[Run], plan: Plan) -> SampleForm:
    regular = not plan.repeated and all(run.regular for run in runs)
    form = form_of(runs, changed(plan, regular=bool(regular)))
    if not all(line.usable.any() for line in form.data.lines):
        return form
    if plan.family == "compact":
        switched = (
            name for name, values in _forcings(form).items() if _is_switched(form, name, values)
        )
        form.plan = changed(form.plan, switched=tuple(switched))
        form.plan = changed(form.plan, smoothing=_smoothing(form))
    form.plan = changed(form.plan, scales=form.scales, width=form.width)
    return timed(_coarsened(form_of, runs, form)) if plan.family == "compact" else form


def _coarsened(form_of: FormOf, runs: Sequence[Run], form: SampleForm) -> SampleForm:
    """Wider splines, if those in hand follow a fine structure that is mostly error.

    They first pass over correlated noise, and then over all but the bulk of the signal. So they
    hide no term that shapes it.
    """
    data, formula = form.fixed, form.formula
    if len(data.lines) > 1 or not formula.orders[0] or formula.homogeneous:
        return form
    for to_bulk in (False, True):
        residual = _residual(form, form.raw) / np.sqrt(len(formula.targets))
        if not residual > _SWAMPED:
            break
        lag = bulk_lag(data, formula) / SAFETY if to_bulk else 0.0
        scales = spline_scales(data, formula, form.noises(correlated=True), lag)
        if scales[0].lag >= SAFETY * form.scales[0].lag:
            wider = form_of(runs, changed(form.plan, scales=scales))
            remaining = _residual(wider, wider.raw) / np.sqrt(len(formula.targets))
            form = wider if SAFETY * remaining < residual or residual > LOST > remaining else form
    return form


def _forcings(form: SampleForm) -> dict[str, NumArray]:
    """The values of each series on the common clock that the formula does not differentiate."""
    moving, common = moving_names(form.formula), form.data.lines[0]
    return {
        name: channel.values[(channel.line or common).usable]
        for name, channel in form.data.measured.items()
        if channel.values.ndim == 1 and name not in moving
        if channel.line is None or np.isin(common.source[common.usable], channel.line.source).all()
    }


def _is_switched(form: SampleForm, name: str, values: NumArray) -> bool:
    stated = form.data.measured[name].stated.any()
    return not stated and is_switched(values, name in form.inputs or bool(is_staircase(values)))


def _smoothing(form: SampleForm) -> tuple[tuple[Derivative, float], ...]:
    inner = inner_derivatives(form.formula.pieces)
    strides: dict[Derivative, float] = {}
    data = form.data
    for node in inner:
        rule = form.rule_of(QUADRATURES["high-order"], tested=False)
        operand = dataclasses.replace(rule, smoothing=strides).fields(data.values)(node.operand)
        if stride := smoothing_stride(data.lines[node.axis], operand, node.axis):
            strides[node] = stride
    if inner and len(data.lines) == 1 and not form.formula.homogeneous:
        strides = _widened(form, inner, strides)
    return tuple(strides.items())


def _widened(
    form: SampleForm, inner: Sequence[Derivative], strides: dict[Derivative, float]
) -> dict[Derivative, float]:
    """With more smoothing, if the equation then holds better for the bulk of the signal.

    The samples alone take correlated noise for signal, and a derivative magnifies that.
    """
    data, formula, lag = form.data, form.formula, bulk_lag(form.data, form.formula)
    scales = spline_scales(data, formula, form.noises(), lag)
    plan = changed(form.plan, family="compact", scales=scales)
    rule = SampleForm(data, formula, form.functions, form.inputs, plan).rule

    def residual(smoothing: dict[Derivative, float]) -> float:
        return _residual(form, form.columns_by(dataclasses.replace(rule, smoothing=smoothing)))

    correlated = any(errors.correlated > 0 for errors in form.errors.values())
    least = residual(strides) / (1.0 if correlated else CLEARLY_WORSE)
    stride = max(strides.values(), default=FINEST_STRIDE)
    while (stride := SAFETY * stride) < lag:
        if (left := residual(wider := dict.fromkeys(inner, stride))) < least:
            least, strides = left, wider
    return strides


def _residual(form: SampleForm, columns: NumArray) -> float:
    unit = np.nan_to_num(ratio(columns, norm(columns)))
    G, b = np.split(unit, [len(form.formula.terms)], axis=1)
    return float(np.linalg.norm(b - G @ np.linalg.lstsq(G, b)[0]))
