"""The kinks that an input's switches and corners put into a response.

In a precise record they are far rougher than the noise. They pass for an error, which would excuse
the residual of a missing term.
"""

from collections.abc import Callable

import numpy as np

from jid.formula.expression import Name, shift_of
from jid.runtime.arrays import changed, ratio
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
# An integrator that leaves less roughness than this has followed the corners closely.
_TIGHT = 1e-7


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
        correlated = errors.correlated > 0 and not form.plan.switched
        return bool(errors.ripple > 0 or correlated or _is_uneven(form, name))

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
    if (apart.weights > 0).sum() < FEWEST * len(formula.terms):
        return form
    states = sorted(moving_names(formula) & apart.errors.keys())
    if any(_has_other_errors(apart, name) for name in states):
        return form
    left = Leftovers.fitted(apart.weights, apart.raw, len(formula.terms))
    draws = np.sum([channel_draws(apart, name) for name in apart.errors], axis=0)
    if not left.louder_than(left.left_by(draws)).any():
        return form
    if not loses_a_term(apart, form):
        return apart
    # The pulses must stay, but their kinks no longer count as noise.
    shares = [min(float(ratio(apart.variances[n], form.variances[n])), 1.0) ** 0.5 for n in states]
    return form.under(changed(form.plan, quiet=tuple(zip(states, shares, strict=True))))


def _is_uneven(form: SampleForm, name: str) -> bool:
    calm = np.nanquantile(form.errors[name].noise, _CALM)
    return bool(form.variances[name] > (CHANCE * calm) ** 2)


def _has_other_errors(form: SampleForm, name: str) -> bool:
    """A loose integrator, or rounding at a rest, leaves more residual than white noise."""
    values, errors = form.data.values[name], form.errors[name]
    rests = (np.diff(values) == 0) & (values[1:] != values[0])
    loose = max(errors.ripple, errors.white * _is_uneven(form, name)) > _TIGHT
    return bool(loose or rests.mean() > _CALM)
