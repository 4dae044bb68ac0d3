"""A sensor that also sees an input, and so jumps when that does.

Between the jumps such a record obeys other coefficients exactly, so only the jumps can tell.
"""

from jid.formula.expression import Name
from jid.runtime.arrays import NumArray, namespace, ratio
from jid.runtime.backend import stop_gradient
from jid.samples.draws import change_between, tested_changes
from jid.samples.scales import moving_names
from jid.samples.weak_form import SampleForm
from jid.solver.margins import SAFETY


def feedthrough(form: SampleForm) -> list[NumArray]:
    """For each input that jumps, the change in [G | b] as each sensor is rid of its share."""
    plan, data, formula = form.plan, form.fixed, form.formula
    states = moving_names(formula) | set(plan.states)
    inputs = sorted({*plan.switched, *dict(plan.jumping)} - states)
    inputs = [name for name in inputs if name in formula.spelled]
    if not inputs or data.elapsed is None or not formula.orders[0]:
        return []
    xp, (line,) = form.xp, data.lines
    values = {name: form.plain(Name(name)) for name in data.measured if name in formula.spelled}
    lapses = xp.diff(data.elapsed)
    # Neither a new run nor a gap is a jump.
    unbroken = line.usable[1:] & (lapses > 0) & (lapses < SAFETY * line.mean_step)
    found, before = [], form.rule.fields(data.values)
    for name in inputs:
        steps, change = xp.diff(values[name]) * unbroken, {}
        for sensor in sorted(values.keys() - {name, *plan.switched}):
            share = _share(xp.diff(values[sensor]) * unbroken, steps)
            rid = {Name(sensor): values[sensor] - share * values[name]}
            change[sensor] = change_between(before, form.rule.fields(data.values, rid))
        found += tested_changes(form.rule, formula, change) if change else []
    return stop_gradient(found)


def _share(changes: NumArray, steps: NumArray) -> NumArray:
    """That of the input's `steps` in a sensor's `changes`, at once or a sample later."""
    xp = namespace(changes, steps)
    weights = ratio(steps, xp.abs(steps).max()) ** 3
    # A held input bends the record just between those two changes, so each is compared outwards.
    at_once, later = (
        weights @ (xp.roll(changes, -here) - xp.roll(changes, -beside))
        for here, beside in ((0, -1), (1, 2))
    )
    return ratio(xp.where(abs(at_once) > abs(later), at_once, later), weights @ steps)
