"""A law with no memory, such as y = 2u + 1, of which an ODE could only give the derivative."""

from collections.abc import Sequence

import numpy as np

from jid.fitting.discovery.candidate import HIGHEST_DEGREE, Candidate
from jid.fitting.discovery.excerpt import Excerpt
from jid.fitting.discovery.free_run import NEGLIGIBLE, FreeRun
from jid.fitting.discovery.judging import Prices
from jid.fitting.discovery.proposals import delayed
from jid.runtime.linalg import least_squares
from jid.shooting.track import Recording


def static_formulas(recordings: Sequence[Recording], rival: FreeRun, prices: Prices) -> list[str]:
    """The cheapest polynomials in the inputs, if those cost less than the `rival`.

    Each input may be late by whole steps, about as many as in the rival.
    """
    excerpt, step = rival.excerpt, rival.excerpt.sampling

    def cost(candidate: Candidate) -> float:
        return _loss(recordings, excerpt, candidate) + prices.of(candidate)

    if not excerpt.inputs:
        return []
    best = Candidate(False, (0,) * len(excerpt.outputs), rival.candidate.delays).dictionary(1)
    for place, delay in enumerate(best.delays):
        steps = np.unique(np.r_[0, round(delay / step) + np.arange(-1, 3)].clip(min=0))
        best = min((delayed(excerpt, best, place, step * count) for count in steps), key=cost)
    best = min(map(best.dictionary, range(1, HIGHEST_DEGREE + 1)), key=cost)
    cheaper = cost(best) < rival.loss + prices.of(rival.candidate)
    return best.formulas(excerpt.names, step) if cheaper else []


def _loss(recordings: Sequence[Recording], excerpt: Excerpt, candidate: Candidate) -> float:
    """As that of a `FreeRun`."""
    outputs, parts = len(excerpt.outputs), []
    for run in recordings:
        late = zip(run.columns(excerpt.inputs).T, candidate.delays, strict=True)
        inputs = [np.interp(run.times - by, run.times, u, left=np.nan) for u, by in late]
        parts.append(np.column_stack([run.columns(excerpt.outputs), *inputs]))
    table = np.concatenate(parts)
    table = table[~np.isnan(table).any(axis=1)]
    products = [term.factors for term in candidate.terms if not term.output]
    if len(table) <= len(products):
        return np.inf
    G = np.column_stack([table[:, [f.variable for f in x]].prod(axis=1) for x in products])
    squares = [np.sum((y - G @ least_squares(G, y)) ** 2) for y in table.T[:outputs]]
    variances = squares / excerpt.spreads**2 / (len(G) - len(products)) + NEGLIGIBLE**2
    return float(np.log(variances).sum())
