"""The kinks that an input's switches and corners put into a response.

In a precise record they are far rougher than the noise. They pass for an error, which would excuse
the residual of a missing term.
"""

from collections.abc import Callable

import numpy as np

from jid.formula.expression import Name, shift_of
from jid.runtime.arrays import changed
from jid.samples.hindsight import Leftovers
from jid.samples.noise import channel_draws
from jid.samples.plan import Plan
from jid.samples.scales import moving_names
from jid.samples.switching import corners
from jid.samples.timing import forcings_of
from jid.samples.weak_form import SampleForm
from jid.solver.margins import CHANCE, FEWEST, SAFETY

# At least this share of a response lies far from its kinks.
_CALM = 0.1


def loses_a_term(apart: SampleForm, form: SampleForm) -> bool:
    """That of a train of pulses lives on them alone."""
    whole, rest = (np.abs(f.raw[:, : len(f.formula.terms)]).mean(axis=0) for f in (form, apart))
    return not (rest >= whole / 4).all()


def cornered(form: SampleForm) -> tuple[str, ...]:
    """The inputs that switch or turn, if a response has kinks far rougher than its noise."""
    states, formula = moving_names(form.formula) & form.errors.keys(), form.formula
    if len(form.data.lines) > 1 or formula.homogeneous or not formula.orders[0]:
        return ()

    def is_kinked(name: str) -> bool:
        errors = form.errors[name]
        # The samples beside a switch are already spared when correlated noise is looked for.
        if errors.ripple > 0 or (errors.correlated > 0 and not form.plan.switched):
            return True
        return bool(form.variances[name] > (CHANCE * np.nanquantile(errors.noise, _CALM)) ** 2)

    forcings = [name for name in forcings_of(form) if shift_of(name).variable not in states]
    if not forcings or not any(map(is_kinked, states)):
        return ()
    times, usable = form.data.lines[0].times, form.data.lines[0].usable
    return tuple(n for n in forcings if corners(times[usable], form.plain(Name(n))[usable]).any())


def between_corners(form: SampleForm, under: Callable[[Plan], SampleForm]) -> SampleForm:
    """Cut at those, if the residual is then more than noise. `under` makes the same runs' forms."""
    if not form.data.lines[0].usable.any() or not (parted := cornered(form)):
        return form
    formula = form.formula
    apart = under(changed(form.plan, parted=parted, scales=None))
    if SAFETY * apart.data.lines[0].usable.sum() < form.data.lines[0].usable.sum():
        return form
    apart.plan = changed(apart.plan, scales=apart.scales)
    if (apart.weights > 0).sum() < FEWEST * len(formula.terms) or loses_a_term(apart, form):
        return form
    left = Leftovers.fitted(apart.weights, apart.raw, len(formula.terms))
    draws = np.sum([channel_draws(apart, name) for name in apart.errors], axis=0)
    return apart if left.louder_than(draws).any() else form
