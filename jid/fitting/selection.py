"""Term selection: the smallest set in which each term stands clear, and which no other beats."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from jid.fitting.search import Subset
from jid.fitting.subsets import Reduced, SubsetFits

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


def select_terms(whole: Reduced, terms: int, target: int) -> Selection:
    """Where the data cannot choose between two terms at all, both are kept."""
    fits = SubsetFits(whole, [*range(terms), terms + target])
    threshold = stdtrit(fits.draws or np.inf, 1 - _FALSE_ALARM / (2 * terms))
    chosen = _chosen(fits, _clear(fits, threshold), threshold)
    kept, others = set(chosen), [term for term in range(terms) if term not in chosen]
    sizes = fits.estimates([chosen]).sizes[0]
    if not others:
        return Selection(sorted(kept), [])
    beside = fits.estimates([(*chosen, other) for other in others])
    doubted = np.argwhere(beside.scores[:, :-1] < _BEATEN).tolist()
    swapped = [(*chosen[:place], *chosen[place + 1 :], others[k]) for k, place in doubted]
    scores, rivals = fits.estimates(swapped).scores[:, -1] if swapped else np.zeros(0), []
    for (k, place), score in zip(doubted, scores, strict=True):
        if score <= threshold:
            continue
        if sizes[place] - beside.biases[k, place] < _INSEPARABLE * beside.errors[k, place]:
            kept.add(others[k])
        else:
            rivals.append((chosen[place], others[k]))
    return Selection(sorted(kept), [pair for pair in rivals if pair[1] not in kept])


def _clear(fits: SubsetFits, threshold: float) -> list[Subset]:
    """The good subsets in which every term stands clear, smallest first."""
    clear: list[Subset] = []
    waiting: list[Subset] = []
    for subsets in fits.best_subsets():
        waiting += subsets
        # The search cannot end before this size, so the subsets up to it are judged together.
        size, earliest = len(subsets[0]), _PATIENCE + (len(clear[-1]) if clear else 1)
        if size < min(earliest, fits.terms):
            continue
        stands = fits.least_scores(waiting) > threshold
        if not clear:
            stands[0] |= not stands[: sum(len(subset) == 1 for subset in waiting)].any()
        clear, waiting = [*clear, *itertools.compress(waiting, stands)], []
        patient = size >= len(clear[-1]) + _PATIENCE
        if patient and fits.residuals(subsets[:1])[0][0] <= 2 * fits.least_residual:
            break
    return clear


def _chosen(fits: SubsetFits, clear: list[Subset], threshold: float) -> Subset:
    """The best of the smallest subsets that no other beats, or else that which fits best."""
    residuals, errors = fits.residuals(clear)
    ranks = np.argsort(residuals, kind="stable")
    closest = [clear[place] for place in ranks]

    def unbeaten(subsets: list[Subset], others: list[Subset]) -> list[Subset]:
        pairs = [(b, a) for a in subsets for b in others if not set(b) <= set(a)]
        won = fits.j_statistics(pairs) > threshold if pairs else np.zeros(0, bool)
        beaten = {subset for _, subset in itertools.compress(pairs, won)}
        return [subset for subset in subsets if subset not in beaten]

    def preferred(first: Subset, second: Subset) -> Subset:
        ahead, behind = fits.j_statistics([(second, first), (first, second)]) ** 2
        return second if ahead - behind > fits.penalty(second) - fits.penalty(first) else first

    # The closest fit beats most subsets, which then need no other test. It does so plainly if it
    # would even with all of its error in the one direction that tells them apart.
    doubt = threshold * max(errors[ranks[0]], residuals[ranks[0]]) + fits.systematic
    near = list(itertools.compress(clear, residuals <= residuals[ranks[0]] + doubt))
    groups = itertools.groupby(unbeaten(near, closest[:1]), len)
    sizes_up = (unbeaten(list(group), closest[1:]) for _, group in groups)
    return functools.reduce(preferred, next(filter(None, sizes_up), closest[:1]))


def substitutes(whole: Reduced, terms: int, kept: Sequence[int]) -> set[int]:
    """The few other terms that together equal a kept one, to within the noise.

    A travelling wave has them: its own equation makes up the one term that is enough to fit it.
    """
    found: set[int] = set()
    close = _CLOSE if len(kept) > 1 else _CLOSE_ALONE
    for term in kept if terms > len(kept) else ():
        others = [other for other in range(terms) if other != term]
        fits = SubsetFits(whole, [*others, term])
        if fits.least_residual > close:
            continue
        sizes_up = itertools.islice(fits.best_subsets(), len(kept) - 1 + _MOST_SUBSTITUTES)
        for subsets in sizes_up:
            residuals, errors = fits.residuals(subsets)
            exact = residuals <= np.minimum(_AS_NOISE * errors, close)
            each = ({others[k] for k in subset} - set(kept) for subset in subsets)
            few = [new for new in itertools.compress(each, exact) if len(new) <= _MOST_SUBSTITUTES]
            if few:
                found |= few[0]
                break
    return found
