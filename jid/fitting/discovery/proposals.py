"""Candidates that are worth a free run, each with coefficients to start from."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from jid.fitting.discovery.candidate import Candidate, Factor, Term
from jid.fitting.discovery.excerpt import LONGEST_DELAY, Excerpt
from jid.fitting.discovery.free_run import NEGLIGIBLE, FreeRun
from jid.fitting.discovery.judging import Prices
from jid.fitting.discovery.shapes import Shape, shapes_for
from jid.fitting.discovery.simulator import terms_along
from jid.fitting.search import best_subsets
from jid.runtime.arrays import EPS, norm, ratio
from jid.runtime.linalg import least_squares

Proposal = tuple[Candidate, np.ndarray]

# The most terms that a regression proposes for one equation, and their prices in its log residual.
_MOST_KEPT, _PRICES = 8, (0.4, 0.05)
# A new choice of terms has at most this many more than the last.
_GROWTH = 3
# So many further products are offered to it.
_OFFERED = 24
# So many delays are tried.
_DELAYS = 60


def regressed(excerpt: Excerpt, candidate: Candidate) -> Proposal:
    """By least squares on the equations, along the smoothed samples."""
    equations = _equations(excerpt, candidate)
    return candidate, np.concatenate([least_squares(x[:, :-1], x[:, -1]) for x in equations])


def sparsely_regressed(excerpt: Excerpt, dictionary: Candidate) -> Iterator[Proposal]:
    """The same for a few choices of terms."""
    choices: dict[float, list[Term]] = {price: [] for price in _PRICES}
    for output, columns in enumerate(_equations(excerpt, dictionary)):
        terms = [term for term in dictionary.terms if term.output == output]
        complexities = np.array([term.complexity for term in terms])
        found = _subsets(columns, _PRICES[-1] * complexities, _MOST_KEPT)
        for price, chosen in choices.items():
            best = min(found, key=lambda kept: found[kept] + price * complexities[[*kept]].sum())
            chosen += [terms[place] for place in best]
    for candidate in dict.fromkeys(map(dictionary.with_terms, choices.values())):
        yield regressed(excerpt, candidate)


def at_rest(excerpt: Excerpt, linear: Candidate) -> Proposal:
    """A first-order ODE whose outputs return to their means. Its free run cannot diverge."""
    values = np.zeros(len(linear.terms))
    for place, (output, factors) in enumerate(linear.terms):
        if factors == (Factor(0, output),):
            values[place] = -1.0
        elif not factors:
            values[place] = np.nanmean(excerpt.observed[:, output])
    return linear, values / (3 * max(excerpt.pace, excerpt.lengths.max()))


def raised(run: FreeRun, outputs: Sequence[int], lag: float, cancelled: bool = False) -> Proposal:
    """With these `outputs` of an ODE one order higher, by a first-order `lag`.

    A linear ODE may have that lag `cancelled` by the derivatives of its terms, so that it still
    runs as before.
    """
    old, values = run.candidate, defaultdict[Term, float](float)
    for term, value in zip(old.terms, run.values, strict=True):
        values[term] += value / lag if term.output in outputs else value
        for level, variable, _ in term.factors if cancelled else ():
            values[Term(term.output, (Factor(level + 1, variable),))] += value
    for output in outputs:
        values[Term(output, (Factor(old.orders[output], output),))] -= 1 / lag
    orders = tuple(order + (j in outputs) for j, order in enumerate(old.orders))
    candidate = old._replace(orders=orders).with_terms(list(values))
    return candidate, np.array([values[term] for term in candidate.terms])


def lengthened(run: FreeRun, lag: float) -> Proposal:
    """A linear law with one more step of memory, for a `lag` that is cancelled, as in `raised`."""
    old, values = run.candidate, defaultdict[Term, float](float)
    kept = float(np.exp(-run.excerpt.sampling / lag))
    for term, value in zip(old.terms, run.values, strict=True):
        older = tuple(factor._replace(level=factor.level + 1) for factor in term.factors)
        values[term] += value
        values[Term(term.output, older)] -= kept * value
    for output in range(len(old.orders)):
        values[Term(output, (Factor(0, output),))] += kept
    candidate = old._replace(orders=tuple(order + 1 for order in old.orders))
    candidate = candidate.with_terms(list(values))
    return candidate, np.array([values[term] for term in candidate.terms])


def lowered(run: FreeRun, output: int) -> Proposal:
    """With this `output` of an ODE one order lower, and its equation from a regression."""
    old = run.candidate
    bare = old._replace(orders=tuple(order - (j == output) for j, order in enumerate(old.orders)))
    gone = Factor(bare.orders[output], output)[:2]
    terms = [term for term in old.terms if all(factor[:2] != gone for factor in term.factors)]
    candidate = bare.with_terms([*terms, *bare.dictionary(1).terms])
    others = np.array([term.output != output for term in candidate.terms])
    return candidate, np.where(
        others, run.changed_to(candidate).values, regressed(run.excerpt, candidate)[1]
    )


def with_shapes(excerpt: Excerpt, dictionary: Candidate, like: Candidate) -> Candidate:
    """Each equation gains shapes of its output, its speed and the inputs, and quadratic drag."""
    terms, outputs = list(dictionary.terms), len(excerpt.outputs)
    inputs = excerpt.forcings(dictionary._replace(terms=()))[:, 1, :: excerpt.input_levels]
    driving = {Factor(int(dictionary.discrete), outputs + k): u for k, u in enumerate(inputs.T)}
    for output, order in enumerate(dictionary.orders):
        levels = range(1 if dictionary.discrete else min(order, 2))
        own = {Factor(k, output): excerpt.states[:, k * outputs + output] for k in levels}
        for plain, values in (own | driving).items():
            used = [factor.shape for factor in like.factors if factor[:2] == plain[:2]]
            terms += [Term(output, (plain._replace(shape=x),)) for x in shapes_for(values, used)]
        speed = Factor(order - 1, output)
        if Term(output, (speed._replace(shape=Shape("sign")),)) in terms:
            terms.append(Term(output, (speed._replace(shape=Shape("abs")), speed)))
    return dictionary.with_terms(terms)


def likely_delays(excerpt: Excerpt, linear: Candidate) -> tuple[float, ...]:
    """Those under which a regression fits best, found for one input after another."""
    spacing = round(max(excerpt.pace / excerpt.sampling / 4, 1)) * excerpt.sampling
    tried = spacing * np.arange(_DELAYS)
    tried = tried[tried <= longest_delay(excerpt)]

    def loss(candidate: Candidate) -> float:
        equations = _equations(excerpt, candidate)
        left = [norm(x[:, -1] - x[:, :-1] @ least_squares(x[:, :-1], x[:, -1])) for x in equations]
        return float(np.log(np.add(left, np.finfo(float).tiny)).sum())

    for place in range(len(linear.delays)):
        linear = min((delayed(excerpt, linear, place, delay) for delay in tried), key=loss)
    return linear.delays


def longest_delay(excerpt: Excerpt) -> float:
    return LONGEST_DELAY * float(np.bincount(excerpt.piece, excerpt.lengths).max())


def delayed(excerpt: Excerpt, candidate: Candidate, place: int, delay: float) -> Candidate:
    """With this input's delay in as few digits as the sampling allows."""
    rounded = (float(f"{delay:.{digits}g}") for digits in range(1, 18))
    delays = list(candidate.delays)
    delays[place] = next(x for x in rounded if abs(x - delay) <= excerpt.sampling / 100)
    return candidate._replace(delays=tuple(delays))


def reselected(run: FreeRun, dictionary: Candidate, prices: Prices) -> Iterator[FreeRun]:
    """Other choices among its terms and the `dictionary`'s, best first by its linearised free run.

    That finds the terms to add, to drop and to exchange, all at once.
    """
    wide = run.changed_to(dictionary.with_terms([*dictionary.terms, *run.candidate.terms]))
    terms, (columns, _) = wide.candidate.terms, wide.linearised()
    columns[:, -1] += columns[:, :-1] @ wide.values
    # The loss sums over the outputs, where one residual for all of them is their mean.
    penalties = np.array(list(map(prices.of_term, terms))) / len(dictionary.orders)
    floor = NEGLIGIBLE**2 * np.sum(wide.used / wide.variances)
    upper = np.asarray(np.linalg.qr(columns, mode="r"))
    offered = _promising(upper, terms, run.candidate)
    terms = tuple(terms[place] for place in offered)
    penalties, upper = penalties[offered], upper[:, [*offered, -1]]
    found = _subsets(upper, penalties, len(run.values) + _GROWTH, floor)
    for kept in sorted(found, key=lambda kept: found[kept] + penalties[[*kept]].sum()):
        chosen = [terms[place] for place in kept]
        # Several fitted shapes of one variable would patch the record piece by piece.
        bends = list(filter(None, map(_bends, chosen)))
        if len({t.output for t in chosen}) == len(dictionary.orders) and len({*bends}) == len(
            bends
        ):
            values = least_squares(upper[:, kept], upper[:, -1])
            yield replace(run, candidate=dictionary.with_terms(chosen), values=values)


def _promising(columns: np.ndarray, terms: Sequence[Term], now: Candidate) -> list[int]:
    """The terms in use, the linear ones, and those that would each gain most beside them.

    Of a variable's fitted shapes, one is the best beside its other nonlinear terms, and one is the
    best in their place.
    """

    def best(offered: set[int], beside: set[int]) -> list[int]:
        basis, places = np.linalg.qr(columns[:, sorted(beside)])[0], sorted(offered)
        rest = columns[:, [*places, -1]] - basis @ (basis.T @ columns[:, [*places, -1]])
        gains = abs(rest[:, -1] @ ratio(rest[:, :-1], norm(rest[:, :-1])))
        return [places[k] for k in np.argsort(-gains)]

    used = {k for k, term in enumerate(terms) if term in now.terms}
    linear = {k for k, term in enumerate(terms) if term.complexity == 1}
    shapes = {k for k, term in enumerate(terms) if _bends(term)}
    kept = used | linear | {*best({*range(len(terms))} - used - linear - shapes, used)[:_OFFERED]}
    for output, plain in filter(None, {_bends(terms[k]) for k in shapes}):
        own = {
            k
            for k, term in enumerate(terms)
            if term.output == output and plain in (factor[:2] for factor in term.factors)
        }
        for replaced in (own & shapes, own):
            kept.add(best(own & shapes, used - replaced | linear)[0])
    return sorted(kept)


def _bends(term: Term) -> tuple[int, tuple[int, int]] | None:
    """Its output, and its factor's level and variable, if it is a fitted shape."""
    return next(((term.output, f[:2]) for f in term.factors if f.shape.fitted), None)


def _equations(excerpt: Excerpt, candidate: Candidate) -> list[np.ndarray]:
    """[G | b] for each output, filtered so that the noise in b's derivative counts for little."""
    outputs, states = len(excerpt.outputs), excerpt.states
    if candidate.discrete:
        targets = np.roll(states[:, :outputs], -1, axis=0)
    else:
        # The mean rate over each step, as the forcings have their means.
        tops = states[:, (np.array(candidate.orders) - 1) * outputs + np.arange(outputs)]
        targets = ratio(np.roll(tops, -1, axis=0) - tops, excerpt.lengths[:, None])
    terms, inside = terms_along(excerpt, candidate), excerpt.lengths > 0
    if not candidate.discrete:
        of_states = [all(f.variable < outputs for f in term.factors) for term in candidate.terms]
        terms = np.where(of_states, (terms + np.roll(terms, -1, axis=0)) / 2, terms)
    width = min(excerpt.pace / np.median(excerpt.lengths[inside]) / 2, len(states) / 100)
    rows = gaussian_filter1d(np.hstack([terms, targets])[inside], width, axis=0, mode="constant")
    rows, owners = rows[:: max(int(width), 1)], [term.output for term in candidate.terms]
    return [rows[:, np.r_[owners, range(outputs)] == output] for output in range(outputs)]


def _subsets(
    columns: np.ndarray, penalties: np.ndarray, most: int, floor: float = 0.0
) -> dict[tuple[int, ...], float]:
    """The best few of each size, each with the logarithm of its squared residual and `floor`."""
    sizes = norm(columns)
    upper = np.asarray(np.linalg.qr(ratio(columns, sizes), mode="r"))
    floor = float(ratio(floor, sizes[-1] ** 2)) + EPS**2

    def left(kept: Sequence[int]) -> float:
        some = np.linalg.qr(upper[:, [*kept, -1]], mode="r")
        return float(np.sum(np.asarray(some)[len(kept) :, -1] ** 2)) + floor

    sizes_up = itertools.islice(best_subsets(upper, left(range(len(penalties))), penalties), most)
    return {kept: float(np.log(left(kept))) for subsets in sizes_up for kept in subsets[:3]}
