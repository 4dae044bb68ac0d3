"""Term selection: the smallest set in which each term stands clear, and which no other beats."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from jid.fitting.search import best_subsets
from jid.formula.expression import Call, Derivative, Expression, Name, Number
from jid.solver.margins import (
    CLOSE_ALONE,
    FALSE_ALARM,
    MOST_SUBSTITUTES,
    NOISE_ERROR,
    PENALTY,
    SAFETY,
    VISIBLE,
)
from jid.solver.subsets import Reduced, Subset, SubsetFits

# The search ends this many sizes past the last set whose terms all stood clear.
_PATIENCE = 5


class Selection(NamedTuple):
    """The terms to keep. A rival (kept, other) is a costlier term that would fit about as well."""

    terms: list[int]
    rivals: list[tuple[int, int]]


def select_terms(whole: Reduced, dictionary: Sequence[Expression], target: int) -> Selection:
    """Where the data cannot choose between two terms at all, both are kept."""
    terms, penalties = len(dictionary), _penalties(dictionary)
    fits = SubsetFits(whole, [*range(terms), terms + target])
    threshold = stdtrit(fits.draws or np.inf, 1 - FALSE_ALARM / (2 * terms))
    chosen = _chosen(fits, penalties, _clear(fits, penalties, threshold), threshold)
    kept, others = set(chosen), [term for term in range(terms) if term not in chosen]
    sizes = fits.estimates([chosen]).sizes[0]
    if not others:
        return Selection(sorted(kept), [])
    beside = fits.estimates([(*chosen, other) for other in others])
    doubted = np.argwhere(beside.scores[:, :-1] < threshold).tolist()
    swapped = [(*chosen[:place], *chosen[place + 1 :], others[k]) for k, place in doubted]
    scores, rivals = fits.estimates(swapped).scores[:, -1] if swapped else np.zeros(0), []
    for (k, place), score in zip(doubted, scores, strict=True):
        if score <= threshold:
            continue
        # Data that would separate two terms by less than a standard error cannot choose.
        if sizes[place] - beside.biases[k, place] < beside.errors[k, place]:
            kept.add(others[k])
        else:
            rivals.append((chosen[place], others[k]))
    return Selection(sorted(kept), [pair for pair in rivals if pair[1] not in kept])


def _clear(fits: SubsetFits, penalties: np.ndarray, threshold: float) -> list[Subset]:
    """The good subsets in which every term stands clear, smallest first."""
    clear: list[Subset] = []
    waiting: list[Subset] = []
    for subsets in best_subsets(fits.columns, fits.variance, penalties):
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
        if patient and fits.residuals(subsets[:1])[0][0] <= SAFETY * fits.least_residual:
            break
    return clear


def _chosen(
    fits: SubsetFits, penalties: np.ndarray, clear: list[Subset], threshold: float
) -> Subset:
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
        dearer = penalties[list(second)].sum() - penalties[list(first)].sum()
        return second if ahead - behind > dearer else first

    # The closest fit beats most subsets, which then need no other test. It does so plainly if it
    # would even with all of its error in the one direction that tells them apart.
    doubt = threshold * max(errors[ranks[0]], residuals[ranks[0]]) + fits.systematic
    near = list(itertools.compress(clear, residuals <= residuals[ranks[0]] + doubt))
    groups = itertools.groupby(unbeaten(near, closest[:1]), len)
    sizes_up = (unbeaten(list(group), closest[1:]) for _, group in groups)
    return functools.reduce(preferred, next(filter(None, sizes_up), closest[:1]))


def substitutes(whole: Reduced, dictionary: Sequence[Expression], kept: Sequence[int]) -> set[int]:
    """The few other terms that together equal a kept one, to within the noise.

    A travelling wave has them: its own equation makes up the one term that is enough to fit it.
    """
    found: set[int] = set()
    terms, penalties = len(dictionary), _penalties(dictionary)
    close = VISIBLE if len(kept) > 1 else CLOSE_ALONE
    for term in kept if terms > len(kept) else ():
        others = [other for other in range(terms) if other != term]
        fits = SubsetFits(whole, [*others, term])
        if fits.least_residual > close:
            continue
        sizes_up = best_subsets(fits.columns, fits.variance, penalties[others])
        for subsets in itertools.islice(sizes_up, len(kept) - 1 + MOST_SUBSTITUTES):
            residuals, errors = fits.residuals(subsets)
            exact = residuals <= np.minimum((1 + NOISE_ERROR) * errors, close)
            each = ({others[k] for k in subset} - set(kept) for subset in subsets)
            few = [new for new in itertools.compress(each, exact) if len(new) <= MOST_SUBSTITUTES]
            if few:
                found |= few[0]
                break
    return found


def _penalties(dictionary: Sequence[Expression]) -> np.ndarray:
    return PENALTY * np.array(list(map(_complexity, dictionary)))


def _complexity(expression: Expression) -> float:
    """The factors of a term, with half for each derivative and each function."""
    match expression:
        case Name():
            return 1.0
        case Derivative(_, order, operand):
            return order / 2 + _complexity(operand)
        case Call("^", (base, Number(power))):
            return max(abs(power), 1.5) * _complexity(base)
        case Call(name, arguments):
            return (0.5 if name.isidentifier() else 0.0) + sum(map(_complexity, arguments))
    return 0.0
