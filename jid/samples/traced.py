"""Assembly of traced values: the same weak forms, as one program whose shapes are fixed."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jid.runtime.arrays import NumArray, changed, mean_where
from jid.runtime.backend import if_any, stop_gradient
from jid.runtime.vector.primitive import vectorised
from jid.samples.channels import Run
from jid.samples.integrators import TRENDS
from jid.samples.plan import Plan
from jid.samples.planning import lowest_sines
from jid.samples.record import Record
from jid.samples.weak_form import SampleForm
from jid.solver.compression import rotated
from jid.solver.system import LinearSystem


@eqx.filter_jit
@vectorised
def traced_system(record: Record) -> tuple[LinearSystem, list[Plan]]:
    """Second comes the plan of each batch, if the values did not have to choose a branch."""
    plan, free = record.plan, record.plan.family is None
    general = changed(plan, family=plan.family or "compact", regular=bool(plan.regular))
    if plan.regular is not None or not (plan.family == "sines" or record.may_suit_sines):
        forms = _forms(record, general)
        system = record.whole(list(map(record.part, forms)), general.family)
        return system, [changed(form.plan, scales=form.scales) for form in forms]

    # Most records are regular, and then a batch shares its tests. The rest take a second branch,
    # whose rows are rotated into the shape of the first.
    regular = changed(plan, family="sines", regular=True)
    forms = [record.form([_filled(run)], regular) for run in record.runs]
    suits = jnp.stack([record.regular, *map(lowest_sines, forms if free else ())]).all()
    first = record.whole(list(map(record.part, forms)), "sines")
    rows = max(len(first.G), 2 * len(record.formula.columns) + TRENDS) if free else len(first.G)
    first = _padded(first, rows, len(first.terms))

    def mended() -> LinearSystem:
        parts = map(record.part, _forms(record, general))
        smaller = [(rotated(system) if free else system, radians) for system, radians in parts]
        second = _padded(
            record.whole(smaller, general.family), rows, len(first.uncertainty.jacobian)
        )
        return jax.tree.map(functools.partial(jnp.where, suits), first, second)

    return if_any(~suits, mended, lambda: first), []


@eqx.filter_jit
def traced_columns(record: Record) -> Array:
    """The raw [G | b] under a plan that leaves nothing open."""
    return jnp.concatenate([form.raw for form in _forms(record, record.plan)])


def _forms(record: Record, plan: Plan) -> list[SampleForm]:
    return [record.form(runs, plan) for runs in record.groups(plan)]


def _filled(run: Run) -> Run:
    """Without NaN, which would reach a gradient even through a branch that is not taken."""
    variables = jax.tree.map(
        lambda v: jnp.where(v == v, v, stop_gradient(mean_where(v, v == v))) if v.ndim else v,
        run.variables,
    )
    return run._replace(variables=variables)


def _padded(system: LinearSystem, rows: int, probes: int) -> LinearSystem:
    """With rows of no weight, and at least this many `probes` in the Jacobian."""

    def pad(array: NumArray, size: int = rows) -> NumArray:
        if not array.ndim:
            return array
        axis, widths = max(array.ndim - 2, 0), [(0, 0)] * array.ndim
        widths[axis] = 0, max(size - array.shape[axis], 0)
        return jnp.pad(array, widths)

    errors = jax.tree.map(pad, changed(system.uncertainty, jacobian=None))
    errors = changed(errors, jacobian=pad(system.uncertainty.jacobian, probes))
    return changed(system, G=pad(system.G), b=pad(system.b), uncertainty=errors)
