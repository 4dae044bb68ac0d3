"""The error of a candidate on samples that it was not fitted to, and the price of its terms."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jid.fitting.discovery.candidate import Candidate, Term
from jid.fitting.discovery.free_run import NEGLIGIBLE, FreeRun

# In the logarithm of an output's squared error. A slow residual adds at most 3 % of the error to a
# term's price. Discrete time must gain 10 % besides.
_HIGHEST_PRICE, _DISCRETE = 0.06, 0.2
_FOLDS, _BLOCKS, _FINALISTS, _OF_A_KIND = 4, 8, 12, 2
# Fits with the same terms disagree less than whole searches would, by about this factor.
_CHOSEN = 4.0
# A true law may run away under other inputs too, as a softening spring does. So those add at most
# this many times its squared error, and never outweigh an error that is four times smaller.
_MOST_DOUBT = 15.0
# Under white noise the fit itself ranks well, so this many finalists are enough.
_FEW = 5
# A residual is noise if it is correlated over fewer samples than this, and has the second many.
_WHITE, _TELLING = 2.0, 50


class Finalist(NamedTuple):
    """A fit to the whole excerpt.

    Attributes:
        variances: The mean square of each output's held-out error.
        doubts: What another record would add: by an unlucky start and, for a nonlinear law, by the
            disagreement of its fits to different parts under inputs that this record lacks. Terms
            that only patch this record show there, though they were chosen on all of it.
    """

    run: FreeRun
    variances: np.ndarray
    doubts: np.ndarray
    diverges: bool

    @property
    def error(self) -> float:
        return np.inf if self.diverges else float(np.sqrt(self.variances).mean())


class Prices(NamedTuple):
    """What a linear term must gain in the loss, and what a nonlinear one must.

    The latter is picked from many, and strays further outside the record, so that a slow residual
    raises its price sooner.
    """

    linear: float = 0.0
    nonlinear: float = 0.0

    @classmethod
    def after(cls, best: FreeRun) -> "Prices":
        """By Schwarz's criterion, for as many samples as its residual has independent ones."""
        samples, memory = _readings(best), _memory(best)
        white = (1 + max(np.log(samples), 5.0)) / samples
        wanted = white * memory, white * memory * max(memory - 1, 1.0)
        return cls(*np.minimum(wanted, white + _HIGHEST_PRICE).tolist())

    def of_term(self, term: Term) -> float:
        return term.complexity * (self.linear if term.complexity == 1 else self.nonlinear)

    def of(self, candidate: Candidate) -> float:
        lags = _DISCRETE * len(candidate.orders) * candidate.discrete
        return sum(map(self.of_term, candidate.terms)) + self.linear * candidate.overhead + lags


def is_noise(run: FreeRun) -> bool:
    """Whether it leaves only white noise, or nothing that matters."""
    return _memory(run) < _WHITE or run.error < 1.5 * NEGLIGIBLE


def judged(ranked: Sequence[FreeRun], prices: Prices) -> list[Finalist]:
    """First is the simplest whose held-out error is nearly the least."""
    # A fitted start can hide a mode that grows, and the best fits may all share it.
    ranked = list(itertools.dropwhile(_diverges, ranked)) or ranked
    white = is_noise(ranked[0]) and _readings(ranked[0]) >= _TELLING
    found = [_held_out(run, white) for run in _finalists(ranked, white)]

    def cost(each: Finalist) -> tuple[bool, float]:
        # A term that the record does not need must not win by steadying a run on other inputs.
        candidate = each.run.candidate
        wider = [x.doubts for x in found if _extends(x.run.candidate, candidate)]
        doubts = each.doubts if candidate.linear else np.min([each.doubts, *wider], axis=0)
        loss = float(np.log(each.variances + doubts).sum())
        return each.diverges, loss + prices.of(candidate)

    return sorted(found, key=cost)


def _finalists(ranked: Sequence[FreeRun], white: bool) -> list[FreeRun]:
    """The best of each kind, and the plain laws that may do better on another record."""
    # Of those that differ only in their delays and timing, the best stands for all.
    best = {run.candidate._replace(delays=(), timing=None): run for run in reversed(ranked)}
    ranked = [run for run in ranked if run in best.values()]
    kinds: dict[tuple[bool, int, int], list[FreeRun]] = {}
    for run in ranked:
        kind = run.candidate.discrete, run.candidate.degree, sum(run.candidate.orders)
        kinds.setdefault(kind, []).append(run)
    linear = [run for run in ranked if run.candidate.linear]
    odes = [run for run in linear if not run.candidate.discrete]
    varied = [run for run in ranked if any(run in some[:_OF_A_KIND] for some in kinds.values())]
    firsts = [some[0] for some in kinds.values()]
    leading = dict.fromkeys([*varied[: _FINALISTS // 2], *odes[:2], *firsts[: _FINALISTS // 2]])
    found = list(leading)[: _FEW if white else None]
    if ranked[0].excerpt.inputs:
        # Under other inputs, a linear law may be the only one that holds.
        found += linear[:1]
    if ranked[0].excerpt.inputs and not white:
        # A zero beside a slow pole lets the start follow a drift, which no other record repeats.
        lags = [run for run in odes if run.candidate == run.candidate.dictionary(1)]
        found += lags[:_OF_A_KIND]
    # One more term may have gained by chance, or by making up for the integrator's error.
    simpler = [run for run in ranked if _extends(ranked[0].candidate, run.candidate)]
    return list(dict.fromkeys([*found, *simpler[:1]]))


def _extends(wider: Candidate, other: Candidate) -> bool:
    """Whether it is the `other` with more terms."""
    alike = (wider.discrete, wider.orders) == (other.discrete, other.orders)
    return alike and set(wider.terms) > set(other.terms)


def _held_out(run: FreeRun, white: bool) -> Finalist:
    """Each quarter of the samples is predicted by a fit to the others.

    If the best residual is `white`, neighbours share no error, and a quarter is every fourth
    sample. Otherwise it is two stretches of time, and each start is found as `score` finds it.
    """
    excerpt, numbers = run.excerpt, np.arange(len(run.misses))[:, None]
    folds = (run.used.cumsum(axis=0) if white else numbers * _BLOCKS // len(numbers)) % _FOLDS
    misses, others = np.zeros(run.misses.shape), []
    for fold in range(_FOLDS):
        fit = replace(run, counted=folds != fold).descended(3)
        entered = fit if white else fit.restarted(fit.cuts)
        misses = np.where(folds == fold, entered.finer().misses, misses)
        if excerpt.inputs and not run.candidate.linear:
            # Its own start is arbitrary if the first samples were held out.
            others.append(replace(fit, excerpt=excerpt.reshuffled, starts=run.starts))
    counts = np.maximum(run.used.sum(axis=0), 1)
    settled = white and not (run.candidate.discrete or excerpt.inputs)
    doubts = np.zeros(len(counts)) if settled else run.start_variances()
    variances = np.sum(misses**2, axis=0) / counts + NEGLIGIBLE**2
    if others:
        # The jackknife's variance of the prediction. To diverge is as bad as to predict nothing.
        scatter = np.var([each.misses for each in others], axis=0).sum(axis=0) / counts
        scatter = _CHOSEN * (_FOLDS - 1) * scatter + any(each.diverges for each in others)
        doubts += np.minimum(scatter, _MOST_DOUBT * variances)
    return Finalist(run, variances, doubts, _diverges(run))


def _diverges(run: FreeRun) -> bool:
    return run.restarted(run.cuts).finer().diverges


def _readings(run: FreeRun) -> float:
    """How many an output has. It may have been read less often than the inputs."""
    return max(float(run.used.sum(axis=0).mean()), 1.0)


def _memory(run: FreeRun) -> float:
    """Over how many samples the residual is correlated, up to its first zero correlation."""
    found = []
    for each, used in zip(run.misses.T, run.used.T, strict=True):
        products = np.fft.irfft(abs(np.fft.rfft(each[used], 2 * len(each))) ** 2)[: used.sum()]
        positive = products[: np.argmax(np.r_[products, 0.0] <= 0)]
        found.append(2 * positive.sum() / products[0] - 1 if len(positive) else 1.0)
    return float(np.mean(found))
