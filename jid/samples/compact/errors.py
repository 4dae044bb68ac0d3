"""The `Uncertainty` of a `CompactForm`: each source of error, pushed through the same tests."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from jid.formula.expression import Name, evaluate, leaves
from jid.runtime.arrays import EPS, norm, ratio, rms
from jid.samples.compact.form import CompactForm
from jid.samples.compact.noise import curvature, draws
from jid.samples.compact.rule import Fields
from jid.samples.grid.integrator_signs import IntegratorSigns
from jid.samples.grid.roughness import QUADRATURE_MARGIN, Roughness
from jid.samples.smoothing import Stencils
from jid.solver.jacobian import probe_points, term_jacobian
from jid.solver.system import Uncertainty

# A row's weight falls once its error passes this multiple of the median row's.
_TYPICAL = 2.0
# The smooth error in every row, as a multiple of the level that shows.
_SMOOTH = 10.0
_ROUNDINGS = 8.0
# A PDE solver's error is smooth along every axis, so this much residual needs no other sign.
_FIELD_ALLOWANCE = 1e-6
_NUDGE = 1e-6


def uncertainty(form: CompactForm) -> Uncertainty:
    found = [errors._replace(noise=0.0) for errors in form.errors.values()]
    worst = Roughness(*np.vstack([np.zeros(len(Roughness._fields)), *found]).max(axis=0))
    worst = worst._replace(level=worst.level + EPS)
    finer = dataclasses.replace(form.rule_of(form.width, finer=True), hold=form.rule.hold)
    deviation = QUADRATURE_MARGIN * (form.columns_by(finer) - form.raw)
    del finer
    if len(form.timings) > 1:
        deviation += form.columns_by(form.timings[-1]) - form.raw
    random = draws(form)
    bound = np.abs(curvature(form) + form.unbiasing)
    fields = form.rule.fields(form.data.values)
    bound += _rounding(form, fields)
    weights = _weights(
        form, np.hypot(np.hypot(bound, deviation), norm(random) / np.sqrt(len(random))), worst
    )
    lines, formula = form.data.lines, form.formula
    bias = worst.bias
    if len(lines) == 1 and np.isfinite(form.raw).all() and np.isfinite(weights).all():
        bias = _integrator_bias(form, fields, weights, worst)
    clock = sum(line.clock_error * order for line, order in zip(lines, formula.orders, strict=True))
    if len(lines) == 1:
        jacobian = term_jacobian(formula, _slopes(form, fields), form.rates, norm(weights))
    else:
        # A field's rates are those of its steepest front, which would overstate the rest.
        jacobian = np.diag(norm(weights[:, None] * form.raw[:, : len(formula.terms)]))
    return Uncertainty(
        weights=weights,
        bound=bound,
        draws=random,
        jacobian=jacobian,
        level=np.asarray(worst.level),
        bias=np.asarray((bias + clock) * any(formula.orders)),
        allowance=np.asarray(worst.allowance + (EPS if len(lines) == 1 else _FIELD_ALLOWANCE)),
        deviation=deviation,
    )


def _weights(form: CompactForm, errors: np.ndarray, worst: Roughness) -> np.ndarray:
    """Rows over an outlier, a jump, a sparse stretch or a noisier run count for less.

    Only the targets and the terms linear in a variable decide, so no coefficient is needed.
    """
    formula = form.formula
    nonlinear = [not isinstance(piece.integrand, Name) for piece in formula.pieces]
    telling = np.count_nonzero(formula.mixing[nonlinear], axis=0) == 0
    telling[len(formula.terms) :] = True
    shares = norm(ratio(errors, norm(form.raw))[:, telling], axis=1)
    floor = _SMOOTH * worst.level * np.sqrt(telling.sum() / len(shares))
    typical = max(_TYPICAL * np.median(shares), floor)
    return typical / np.maximum(shares, typical)


def _rounding(form: CompactForm, fields: Fields) -> np.ndarray:
    pieces = form.formula.pieces
    examined = tuple(slice(None, None, step) for step in form.thin)
    sizes = {i: np.abs(fields(i)[examined]).mean() for i in {p.integrand for p in pieces}}
    gains: list[dict[int, np.ndarray]] = [
        {k: abs(matrix).sum(axis=1) for k, matrix in tests.items()} for tests in form.rule.tests
    ]
    columns = [
        sizes[integrand] * functools.reduce(np.kron, [gains[a][k] for a, k in enumerate(orders)])
        for orders, integrand in pieces
    ]
    return _ROUNDINGS * EPS * form.formula.mix(np.column_stack(columns), absolute=True)


def _integrator_bias(
    form: CompactForm, fields: Fields, weights: np.ndarray, worst: Roughness
) -> float:
    (line,), (scale,), (tests,) = form.data.lines, form.scales, form.rule.tests
    pieces, stencils = form.formula.pieces, Stencils(line, finer=False)

    def tested(arrays: Sequence[np.ndarray], order: int) -> np.ndarray:
        # Without tests for the first derivative, the samples are differentiated instead.
        own = order in tests
        return np.column_stack([tests[order] @ a if own else tests[0] @ slope(a) for a in arrays])

    slope = functools.partial(stencils, axis=0, order=1)
    signs = IntegratorSigns(tested, slope, form.raw, len(form.formula.terms), weights)
    moving = [fields(integrand) for integrand in {p.integrand: 0 for p in pieces if p.orders[0]}]
    return signs.bias(moving, np.pi * form.rates[0] * scale.lag / scale.stride, worst)


def _slopes(form: CompactForm, fields: Fields) -> np.ndarray:
    """(points, variables, pieces): each integrand's change when a variable moves by its spread."""
    integrands = [piece.integrand for piece in form.formula.pieces]
    used = dict.fromkeys(leaf for integrand in integrands for leaf in leaves(integrand))
    shape = form.rule.shape
    probes = np.unravel_index(probe_points(math.prod(shape)), shape)
    point = {leaf: fields(leaf)[probes] for leaf in used}
    fixed = set(map(Name, [*form.formula.axes, *form.data.exact]))

    def at(moved: dict) -> np.ndarray:
        values = [evaluate(i, (point | moved).__getitem__, form.functions, np) for i in integrands]
        return np.column_stack(np.broadcast_arrays(probes[0], *values)[1:])

    here, changes = at({}), [np.zeros((len(probes[0]), len(integrands)))]
    for leaf in (leaf for leaf in used if leaf not in fixed):
        step = _NUDGE * rms(point[leaf] - point[leaf].mean())
        up, down = at({leaf: point[leaf] + step}) - here, here - at({leaf: point[leaf] - step})
        # The smaller side passes over a jump.
        changes.append(np.where(np.abs(up) < np.abs(down), up, down) / _NUDGE)
    return np.nan_to_num(np.stack(changes, axis=1), posinf=0.0, neginf=0.0)
