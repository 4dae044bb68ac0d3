"""Term selection: the smallest set in which each term stands clear, and which no other beats."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from jid.fitting.regression import Regression
from jid.fitting.subsets import Subset, SubsetFits

# The chance that noise alone adds a term to an equation.
_FALSE_ALARM = 0.01
# In standard errors: data that would separate two terms by less than the first cannot choose, and
# a term that is further than the second from zero beside a rival has beaten it.
_INSEPARABLE, _BEATEN = 1.2, 3.5
# The search ends this many sizes past the last set whose terms all stood clear.
_PATIENCE = 5
# Enough terms, or enough noise, make up anything. So substitutes must be few, and leave at most
# this share of the term; more if it is the whole equation, so that nothing else confirms it.
_MOST_SUBSTITUTES, _CLOSE, _CLOSE_ALONE = 3, 0.03, 0.3
# The size of the noise is known to about a tenth.
_AS_NOISE = 1.1


class Selection(NamedTuple):
    """The terms to keep. A rival (kept, other) is a costlier term that would fit about as well."""

    terms: list[int]
    rivals: list[tuple[int, int]]


def select_terms(regression: Regression, target: int) -> Selection:
    """Where the data cannot choose between two terms at all, both are kept."""
    terms = len(regression.system.terms)
    fits = SubsetFits(regression, [*range(terms), terms + target])
    threshold = stdtrit(len(fits.draws) or np.inf, 1 - _FALSE_ALARM / (2 * terms))
    clear: list[Subset] = []
    for subsets in fits.best_subsets():
        clear += [subset for subset in subsets if fits.scores(subset).min() > threshold]
        clear = clear or subsets[:1]
        near_enough = fits.residual(subsets[0]) <= 2 * fits.least_residual
        if near_enough and len(subsets[0]) >= len(clear[-1]) + _PATIENCE:
            break

    def unbeaten(subset: Subset) -> bool:
        others = (other for other in clear if not set(other) <= set(subset))
        return all(fits.j_statistic(other, subset) <= threshold for other in others)

    def preferred(first: Subset, second: Subset) -> Subset:
        gain = fits.j_statistic(second, first) ** 2 - fits.j_statistic(first, second) ** 2
        return second if gain > fits.penalty(second) - fits.penalty(first) else first

    sizes_up = (list(filter(unbeaten, group)) for _, group in itertools.groupby(clear, len))
    chosen = functools.reduce(
        preferred, next(filter(None, sizes_up), [min(clear, key=fits.residual)])
    )
    kept, rivals, sizes = set(chosen), [], fits.estimates(chosen).sizes
    for other in (term for term in range(terms) if term not in chosen):
        beside = fits.estimates((*chosen, other))
        for place in np.flatnonzero(beside.scores[:-1] < _BEATEN).tolist():
            if fits.scores((*chosen[:place], *chosen[place + 1 :], other))[-1] <= threshold:
                continue
            if sizes[place] - beside.biases[place] < _INSEPARABLE * beside.errors[place]:
                kept.add(other)
            else:
                rivals.append((chosen[place], other))
    return Selection(sorted(kept), [pair for pair in rivals if pair[1] not in kept])


def substitutes(regression: Regression, kept: Sequence[int]) -> set[int]:
    """The few other terms that together equal a kept one, to within the noise.

    A travelling wave has them: its own equation makes up the one term that is enough to fit it.
    """
    found: set[int] = set()
    terms = len(regression.system.terms)
    for term in kept if terms > len(kept) else ():
        others = [other for other in range(terms) if other != term]
        fits = SubsetFits(regression, [*others, term])
        sizes_up = itertools.islice(fits.best_subsets(), len(kept) - 1 + _MOST_SUBSTITUTES)
        for subset in itertools.chain.from_iterable(sizes_up):
            added = {others[place] for place in subset} - set(kept)
            allowed = min(_AS_NOISE * fits.error(subset), _CLOSE if len(kept) > 1 else _CLOSE_ALONE)
            if len(added) <= _MOST_SUBSTITUTES and fits.residual(subset) <= allowed:
                found |= added
                break
    return found
