"""The `Uncertainty` of a `SampleForm`: each source of error, pushed through the same tests."""

import functools

import numpy as np

from jid.formula.expression import Name, evaluate, leaves
from jid.runtime.arrays import EPS, NumArray, golden_fractions, norm, quantile_where, ratio, stepped
from jid.runtime.backend import each, stop_gradient
from jid.runtime.sparse import along
from jid.samples.disturbance import lasting_bias
from jid.samples.draws import NUDGE
from jid.samples.feedthrough import feedthrough
from jid.samples.integrators import smooth_error, trends, unseen_bias
from jid.samples.noise import sensor_errors
from jid.samples.roughness import Roughness
from jid.samples.rule import Fields
from jid.samples.scales import moving_names
from jid.samples.timing import lag_shapes, undone
from jid.samples.weak_form import SampleForm
from jid.solver.jacobian import term_jacobian
from jid.solver.margins import CHANCE, HIDDEN, SAFETY, SOLVER_TOLERANCE
from jid.solver.system import Uncertainty

_PROBES = 128


def uncertainty(form: SampleForm, duration: NumArray) -> Uncertainty:
    """For a series, `drift` holds the tested shapes that one may take over this `duration`."""
    xp, formula, lines, raw = form.xp, form.formula, form.fixed.lines, stop_gradient(form.raw)
    found = [xp.stack(errors._replace(noise=xp.zeros(()))) for errors in form.errors.values()]
    worst = Roughness(*xp.stack([xp.zeros(len(Roughness._fields)), *found]).max(axis=0))
    fields = form.rule.fields(form.fixed.values)
    turn = _turn(form, fields)
    level, bias, allowance, evident, stepping = smooth_error(worst, turn, bool(form.plan.timings))
    finer = form.rule_of(form.quadrature.finer, tested=any(formula.orders))
    # An equation without derivatives holds at each sample, and so under any quadrature.
    finer.tests = finer.tests or form.rule.tests
    # The finer rule is better, but not exact.
    deviation = SAFETY * (form.columns_by(finer) - raw)
    random, slow, remaining, loudest = sensor_errors(form, duration)
    bound = remaining + _rounding(form, fields)
    weights, shapes = form.weights, None
    if form.plan.family == "compact":
        sizes = xp.hypot(xp.hypot(bound, deviation), norm(random) / np.sqrt(len(random)))
        weights = weights * _local_weights(form, stop_gradient(sizes), level)
    if form.fixed.elapsed is not None:
        bias = _unseen_bias(form, fields, weights, bias)
        volume = form.tests[0].volume(weights)
        jacobian = term_jacobian(formula, _slopes(form, fields), form.rates, volume)
        shapes = along(form.rule.tests[0][0], xp.stack(trends(form.fixed.elapsed / duration)), -1).T
    else:
        # A field's rates are those of its steepest front, which would overstate the rest.
        jacobian = xp.diag(norm(weights[:, None] * raw[:, : len(formula.terms)]))
        evident = allowance = allowance + SOLVER_TOLERANCE
    clock = sum(line.clock_error * order for line, order in zip(lines, formula.orders, strict=True))
    bias = bias + CHANCE * clock
    if not any(formula.orders):
        # No integrator acts on an equation without derivatives.
        bias = stepping = xp.zeros(())
    lasting = None
    if formula.discrete and not formula.homogeneous and len(random):
        states = moving_names(formula) | set(form.plan.states)
        driven = not form.data.measured.keys() <= states
        lasting = lasting_bias(raw, weights, len(formula.terms), len(random), driven)
    alternatives = [*undone(form), *feedthrough(form)]
    if form.fixed.rate_errors is not None:
        # A wrong rate scales each column by the order of its derivative.
        shares = np.array([piece.orders for piece in formula.pieces]) @ form.fixed.rate_errors
        largest, usual = (shares.T[..., None] * (formula.mixing != 0)).max(axis=1)
        lasting = xp.broadcast_to(usual * raw, random.shape)
        alternatives.append(SAFETY * largest * raw)
    return Uncertainty(
        weights=weights,
        bound=bound,
        draws=random,
        jacobian=jacobian,
        level=xp.asarray(level),
        bias=xp.asarray(bias),
        allowance=xp.asarray(allowance),
        evident=xp.asarray(evident),
        disturbance=_disturbance(form),
        deviation=deviation,
        drift=shapes,
        colour=xp.asarray(worst.colour),
        biases=lasting,
        slow=slow,
        lags=lag_shapes(form, xp.maximum(loudest, worst.filtered)),
        alternatives=xp.stack(alternatives) if alternatives else None,
        stepping=xp.asarray(stepping),
        shots=xp.ones(()),
        equations=xp.asarray((weights > 0).sum(), float),
    )


def _turn(form: SampleForm, fields: Fields) -> NumArray:
    """The angle by which the data turn in one step. A decay never turns back, but has its rate."""
    xp, (order, *others) = form.xp, form.formula.orders
    turn = 1 / xp.stack([scale.lag for scale in form.scales]).min()
    if others or not order or form.plan.family != "compact":
        return turn
    tests, line = form.rule.tests[0], form.fixed.lines[0]
    rows = xp.stack([fields(p.integrand) for p in form.formula.pieces if p.orders[0] == order])
    rows = rows - rows.mean(axis=1, keepdims=True)
    rates, sizes = (norm(form.weights * along(tests[k], rows, -1), 1) for k in (order, 0))
    return xp.maximum(
        turn, stop_gradient(ratio(rates, sizes).max() ** (1 / order) * line.mean_step)
    )


def _disturbance(form: SampleForm) -> NumArray:
    """As in `Uncertainty`. A residual may not plainly exceed what the stated noise leaves."""
    xp, stated = form.xp, form.stated_levels
    shares = [ratio(stated[name], form.variances[name] ** 0.5) for name in stated]
    share = xp.stack([xp.zeros(()), *shares]).max()
    return xp.where(share > 0, CHANCE * xp.minimum(share, 1.0), HIDDEN)


def _local_weights(form: SampleForm, errors: NumArray, level: NumArray) -> NumArray:
    """Rows over an outlier, a jump, a sparse stretch or a noisier run count for less.

    Only the targets and the terms linear in a variable decide, so no coefficient is needed.
    """
    formula, xp, counted = form.formula, form.xp, form.weights > 0
    nonlinear = [not isinstance(piece.integrand, Name) for piece in formula.pieces]
    deciding = np.count_nonzero(formula.mixing[nonlinear], axis=0) == 0
    deciding[len(formula.terms) :] = True
    sizes = norm(stop_gradient(form.raw) * counted[:, None])
    shares = norm(ratio(errors, sizes)[:, np.flatnonzero(deciding)], axis=1)
    # Every row has the smooth error, of which only some shows.
    floor = HIDDEN * level * xp.sqrt(deciding.sum() / counted.sum())
    typical = xp.maximum(SAFETY * quantile_where(shares, counted, 0.5), floor)
    return stepped(typical / xp.maximum(shares, typical), 4)


def _rounding(form: SampleForm, fields: Fields) -> NumArray:
    pieces, xp = form.formula.pieces, form.xp
    examined = tuple(slice(None, None, step) for step in form.thin)
    integrands = {str(piece.integrand): piece.integrand for piece in pieces}
    items = {key: (fields(integrand)[examined].copy(),) for key, integrand in integrands.items()}
    sizes = each(lambda values: abs(values).mean(), items)
    gains = {
        orders: functools.reduce(
            xp.kron, [t.rounding[k] for t, k in zip(form.tests, orders, strict=True)]
        )
        / EPS ** (len(orders) - 1)
        for orders in dict.fromkeys(piece.orders for piece in pieces)
    }
    columns = [sizes[str(integrand)] * gains[orders] for orders, integrand in pieces]
    return form.formula.mix(xp.stack(columns, axis=1), absolute=True)


def _unseen_bias(form: SampleForm, fields: Fields, weights: NumArray, bias: NumArray) -> NumArray:
    tests, slope = form.rule.tests[0], form.slope
    moving = dict.fromkeys(piece.integrand for piece in form.formula.pieces if piece.orders[0])
    if 1 not in tests:
        return bias
    rows = form.xp.stack(list(map(fields, moving)))
    slopes, bends = weights * along(tests[1], form.xp.stack([rows, slope(rows, -1, 2)]), -1)
    columns, terms = weights[:, None] * form.raw, len(form.formula.terms)
    return unseen_bias(
        bias,
        stop_gradient(columns),
        terms,
        *stop_gradient((slopes.T, bends.T)),
        form.tests[0].top_rate,
    )


def _slopes(form: SampleForm, fields: Fields) -> NumArray:
    """(points, variables, pieces): each integrand's change when a variable moves by its spread."""
    xp, integrands = form.xp, [piece.integrand for piece in form.formula.pieces]
    used = dict.fromkeys(leaf for integrand in integrands for leaf in leaves(integrand))
    probes = (golden_fractions(np.arange(_PROBES)) * form.fixed.lines[0].usable.sum()).astype(int)
    fixed = set(map(Name, [*form.formula.axes, *form.data.exact]))
    free = [leaf for leaf in used if leaf not in fixed]
    # The points as they are, then with each variable moved up, then with each moved down.
    moves = np.r_[np.zeros((1, len(free))), np.eye(len(free)), -np.eye(len(free))]
    points = {leaf: fields(leaf)[probes] for leaf in used}
    stacked = xp.stack([points[leaf] for leaf in free] or [xp.zeros(_PROBES)])
    spreads = norm(stacked.T - stacked.mean(axis=1)) / np.sqrt(_PROBES)
    for k, leaf in enumerate(free):
        points[leaf] = points[leaf] + moves[:, k, None] * NUDGE * spreads[k]
    values = [
        evaluate(integrand, points.__getitem__, form.functions, xp) for integrand in integrands
    ]
    here, up, down = xp.split(
        xp.stack([xp.broadcast_to(value, (len(moves), _PROBES)) for value in values], axis=-1),
        [1, 1 + len(free)],
    )
    # The smaller side passes over a jump.
    changes = xp.where(abs(up - here) < abs(here - down), up - here, here - down) / NUDGE
    return xp.nan_to_num(changes.swapaxes(0, 1), posinf=0.0, neginf=0.0)
