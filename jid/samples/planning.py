"""The choices that need known values: repeats, held inputs, and smoothing for inner derivatives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jid.formula.expression import Derivative, nodes
from jid.runtime.arrays import changed, norm, ratio
from jid.samples.band import sine_scales
from jid.samples.channels import Run
from jid.samples.plan import Plan
from jid.samples.quadrature import QUADRATURES
from jid.samples.scales import moving_names, pace
from jid.samples.smoothing import smoothing_stride
from jid.samples.switching import is_staircase, is_switched
from jid.samples.weak_form import WeakForm

FormOf = Callable[[Sequence[Run], Plan], WeakForm]

_CLEARLY_WORSE = 1.3


def planned(form_of: FormOf, runs: Sequence[Run], plan: Plan) -> WeakForm:
    """The form of known runs, under a plan in which nothing is left open."""
    form = _settled(form_of, runs, plan)
    stairs = {
        name
        for run in runs
        for name, values in run.variables.items()
        if values.ndim == 1 and plan.family == "compact" and is_staircase(values)
    }
    if not stairs:
        return form
    # What is differentiated is a state. Anything else may be a slow sensor or controller.
    moving = moving_names(form.formula)
    choices = {
        tuple(sorted(own)) for own in (stairs & moving, stairs - (set(form.inputs) - moving))
    }
    forms = [
        _settled(form_of, runs, changed(plan, repeated=own)) if own else form
        for own in sorted(choices, key=len)
    ]
    usable = [own for own in forms if own.data.lines[0].usable.any()]
    return min(usable, key=lambda own: _residual(own, own.raw), default=form)


def lowest_sines(form: WeakForm) -> tuple[WeakForm, Any]:
    """A regular series against the paper's sines, and whether they serve it. It may be traced."""
    data, formula = form.fixed, form.formula
    form.scales, enough = sine_scales(data, formula, None, widen=False)
    enough &= ~data.lines[0].erratic
    if formula.orders[0] > 1:
        # The sines follow the variables' band, but a second derivative's may be far wider.
        lag, _ = pace(data, formula, form.variances, 0)
        enough &= data.shape[0] / (np.pi * lag) <= form.scales[0].rows
    return form, enough


def needs_splines(form: WeakForm) -> bool:
    """Whether a known series has a switch, repeats, or a noisy inner derivative."""
    stepwise = (
        is_staircase(values) or is_switched(values, name in form.inputs)
        for name, values in form.data.values.items()
    )
    return any(stepwise) or bool(_smoothing(form))


def _settled(form_of: FormOf, runs: Sequence[Run], plan: Plan) -> WeakForm:
    regular = not plan.repeated and all(run.regular for run in runs)
    form = form_of(runs, changed(plan, regular=bool(regular)))
    if not all(line.usable.any() for line in form.data.lines):
        return form
    if plan.family == "compact":
        form.plan = changed(form.plan, held=_held(form), smoothing=_smoothing(form))
    form.plan = changed(form.plan, scales=form.scales, width=form.width)
    if form.plan.held:
        rules = [dataclasses.replace(form.rule, timing=timing) for timing in (1, 0, -1)]
        residuals = np.array([_residual(form, form.columns_by(rule)) for rule in rules])
        allowed = residuals <= _CLEARLY_WORSE * residuals.min()
        rules = [rules[place] for place in np.argsort(residuals) if allowed[place]] or [form.rule]
        form.rule = rules[0]
        form.plan = changed(form.plan, timings=tuple(rule.timing for rule in rules))
    return form


def _held(form: WeakForm) -> tuple[str, ...]:
    moving, common = moving_names(form.formula), form.data.lines[0]
    found = []
    for name, own in form.data.measured.items():
        if own.values.ndim > 1 or own.stated.any() or name in moving:
            continue
        line = own.line or common
        values = own.values[line.usable]
        shared = np.isin(common.source, line.source).all()
        if shared and is_switched(values, name in form.inputs or bool(is_staircase(values))):
            found.append(name)
    return tuple(found)


def _smoothing(form: WeakForm) -> tuple[tuple[Derivative, float], ...]:
    """The innermost derivatives come first, because the others are taken of them."""
    found = (node for piece in form.formula.pieces for node in nodes(piece.integrand))
    inner = dict.fromkeys(reversed([node for node in found if isinstance(node, Derivative)]))
    strides: dict[Derivative, float] = {}
    data = form.data
    for node in inner:
        rule = form.rule_of(QUADRATURES["high-order"], tested=False)
        operand = dataclasses.replace(rule, smoothing=strides).fields(data.values)(node.operand)
        if stride := smoothing_stride(data.lines[node.axis], operand, node.axis):
            strides[node] = stride
    return tuple(strides.items())


def _residual(form: WeakForm, columns: np.ndarray) -> float:
    unit = np.nan_to_num(ratio(columns, norm(columns)))
    G, b = np.split(unit, [len(form.formula.terms)], axis=1)
    return float(np.linalg.norm(b - G @ np.linalg.lstsq(G, b)[0]))
