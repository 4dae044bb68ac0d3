"""A law with no memory, such as y = 2u + 1, of which an ODE could only give the derivative."""

from collections.abc import Sequence

import numpy as np

from jid.fitting.discovery.candidate import HIGHEST_DEGREE, Candidate
from jid.fitting.discovery.free_run import NEGLIGIBLE, FreeRun
from jid.fitting.discovery.judging import Prices
from jid.runtime.linalg import least_squares
from jid.shooting.track import Recording


def static_formula(recordings: Sequence[Recording], rival: FreeRun, prices: Prices) -> str | None:
    """The cheapest polynomial in the inputs, if that costs less than the `rival`."""
    excerpt, outputs = rival.excerpt, len(rival.excerpt.outputs)
    table = np.concatenate([each.columns(excerpt.names) for each in recordings])
    table = table[~np.isnan(table).any(axis=1)]
    best, least = None, rival.loss + prices.of(rival.candidate)
    stateless = Candidate(False, (0,) * outputs, (0.0,) * len(excerpt.inputs))
    for degree in range(1, HIGHEST_DEGREE + 1) if excerpt.inputs else ():
        candidate = stateless.dictionary(degree)
        products = [term.factors for term in candidate.terms if not term.output]
        if len(table) <= len(products):
            break
        G = np.column_stack([table[:, [f.variable for f in x]].prod(axis=1) for x in products])
        squares = [np.sum((y - G @ least_squares(G, y)) ** 2) for y in table.T[:outputs]]
        variances = squares / excerpt.spreads**2 / (len(G) - len(products)) + NEGLIGIBLE**2
        if (cost := np.log(variances).sum() + prices.of(candidate)) < least:
            terms = f"poly({', '.join(excerpt.inputs)}, degree={degree})"
            best, least = f"{', '.join(excerpt.outputs)} ~ {terms}", cost
    return best
