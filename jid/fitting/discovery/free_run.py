"""`FreeRun`: a candidate's coefficients and starts, fitted to the error of its free run."""

import functools
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from jid.fitting.descent import DIVERGED, PROBE, SHARES, descended, misses_of, trial_steps
from jid.fitting.discovery.candidate import Candidate
from jid.fitting.discovery.excerpt import Excerpt
from jid.fitting.discovery.simulator import simulated, terms_along
from jid.models.replay import LONG_RUN, start_window
from jid.shooting.descent import without_starts

# As a share of an output's spread: an error that no one would miss.
NEGLIGIBLE = 3e-4
_SETTLED, _START_DRAWS = 1e-3, 25


@dataclass(frozen=True, eq=False)
class FreeRun:
    """It begins anew at each of the `cuts`, from one of the `starts`.

    The starts are unknowns, but for short runs in discrete time, which begin at the samples.
    Only the `counted` readings are fitted, by default all.
    """

    excerpt: Excerpt
    candidate: Candidate
    values: np.ndarray
    cuts: np.ndarray
    starts: np.ndarray
    counted: np.ndarray | bool = True
    substeps: int = 1

    @classmethod
    def of(
        cls, excerpt: Excerpt, candidate: Candidate, values: np.ndarray, cuts: np.ndarray
    ) -> "FreeRun":
        """From the smoothed samples."""
        return cls(excerpt, candidate, values, cuts, excerpt.states[cuts])

    @functools.cached_property
    def misses(self) -> np.ndarray:
        """`(samples, outputs)`, as shares of the spreads; zero where there is no reading."""
        return np.asarray(self._misses(self.values[None], self.starts[None])[0])

    @functools.cached_property
    def used(self) -> np.ndarray:
        return np.asarray(self.excerpt.known(self.candidate) & self.counted)

    @property
    def diverges(self) -> bool:
        return bool((abs(self.misses) >= DIVERGED).any())

    @functools.cached_property
    def variances(self) -> np.ndarray:
        return self._variances(self.misses)

    @property
    def loss(self) -> float:
        """The deviance for each sample, if each output has a noise of its own."""
        return float(np.log(self.variances).sum())

    @property
    def error(self) -> float:
        return float(np.sqrt(self.variances).mean())

    def finer(self, substeps: int = 2) -> "FreeRun":
        """A fit may lean on the integrator's error, which damps a fast oscillation; this cannot."""
        return replace(self, substeps=substeps)

    def changed_to(self, candidate: Candidate) -> "FreeRun":
        """Terms that are new start at zero."""
        old = dict(zip(self.candidate.terms, self.values, strict=True))
        values = np.array([old.get(term, 0.0) for term in candidate.terms])
        return replace(self, candidate=candidate, values=values)

    def restarted(self, cuts: np.ndarray) -> "FreeRun":
        """With other cuts, and starts from the first samples after each, as `score` finds them."""
        fresh = replace(self, cuts=cuts, starts=self.excerpt.states[cuts])
        firsts, windows = fresh._windows
        counts = np.diff(firsts, append=len(self.excerpt.sampled))
        early = np.arange(counts.sum()) < np.repeat(firsts + windows, counts)
        return replace(
            replace(fresh, counted=early[:, None]).descended(6, starts_only=True), counted=True
        )

    def start_variances(self) -> np.ndarray:
        """The mean square that a start from the first samples usually adds to each output's error.

        Those samples are given the errors that the run has at other places of the record.
        """
        firsts, windows = self._windows
        longest = (counts := np.diff(firsts, append=len(self.misses))).argmax()
        levels, outputs = np.nonzero(
            np.arange(self.excerpt.levels)[:, None] < self.candidate.orders
        )
        lanes, spreads = np.arange(len(levels)), self.excerpt.spreads
        starts = np.tile(self.starts, (len(lanes), 1, 1))
        units = self._units(levels * len(spreads) + outputs)
        starts[lanes, longest, levels * len(spreads) + outputs] += PROBE * units
        moved = self._misses(np.tile(self.values, (len(lanes), 1)), starts)
        slopes = (self.misses - moved)[:, firsts[longest] :][:, : counts[longest]] / PROBE
        places = np.linspace(0, len(self.misses), _START_DRAWS, endpoint=False).astype(int)[:, None]
        if not len(self._free_states):
            errors = self.misses[places - levels, outputs]
        else:
            known = np.flatnonzero(slopes.any(axis=(0, 2)))[: windows[longest]]
            draws = self.misses[(places + known) % len(self.misses)].reshape(len(places), -1)
            errors = draws @ np.linalg.pinv(slopes[:, known].reshape(len(lanes), -1))
        # A median passes over the few places at which no record would start, such as a jump.
        squares = np.mean(np.tensordot(errors, slopes, 1) ** 2, axis=1)
        return np.asarray(np.median(squares, axis=0) / ndtri(0.75) ** 2)

    def descended(self, iterations: int, starts_only: bool = False) -> "FreeRun":
        if starts_only and not len(self._free_states):
            return self
        return descended(self, lambda run: run._stepped(starts_only), iterations, _SETTLED)

    def linearised(self, starts_only: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Weighted rows [J | r] for the coefficients, without what the starts can make up.

        Second come the moves of the starts that do so: `(cuts, states, columns)`.
        """
        states, units = self._free_states, self._units(self._free_states)
        count = 0 if starts_only else len(self.values)
        lanes = np.arange(count + len(states))
        values = np.tile(self.values, (len(lanes) + 1, 1))
        starts = np.tile(self.starts, (len(lanes) + 1, 1, 1))
        probes = PROBE * self._value_units[:count] if count else np.zeros(0)
        values[lanes[:count], lanes[:count]] += probes
        starts[lanes[count:], :, states] += PROBE * units[:, None]
        misses = self._misses(values, starts)
        misses[:-1] = (misses[-1] - misses[:-1]) / np.r_[probes, [PROBE] * len(states)][
            :, None, None
        ]
        self.__dict__["misses"] = misses[-1].copy()
        misses *= self.used * (abs(self.misses) < DIVERGED) / np.sqrt(self.variances)
        firsts = np.searchsorted(self.excerpt.sampled, self.cuts)
        columns, moves = without_starts(misses, count, firsts)
        return columns, moves * units[:, None]

    def _stepped(self, starts_only: bool) -> tuple["FreeRun", float]:
        columns, moves = self.linearised(starts_only)
        steps = np.zeros((len(SHARES), 0)) if starts_only else trial_steps(columns)
        remainder = columns[:, -1] - columns[:, :-1] @ steps[0]
        values = np.tile(self.values, (len(SHARES), 1))
        values[:, : steps.shape[1]] += SHARES[:, None] * steps
        starts = np.tile(self.starts, (len(SHARES), 1, 1))
        moved = moves[..., -1] - np.einsum("csv,lv->lcs", moves[..., :-1], steps)
        starts[..., self._free_states] += SHARES[:, None, None] * moved
        misses = self._misses(values, starts)
        lane = np.log(self._variances(misses)).sum(axis=1).argmin()
        other = replace(self, values=values[lane], starts=starts[lane])
        other.__dict__["misses"] = misses[lane].copy()
        promised = self._variances(remainder.reshape(self.used.shape) * np.sqrt(self.variances))
        return other, float(np.log(promised).sum())

    def _misses(self, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
        excerpt = self.excerpt
        outputs = simulated(excerpt, self.candidate, self.cuts, values, starts, self.substeps)
        misses = misses_of(excerpt.observed, outputs, excerpt.spreads)
        return np.asarray(misses * excerpt.known(self.candidate))

    def _variances(self, misses: np.ndarray) -> np.ndarray:
        spent = len(self.cuts) * (np.array(self.candidate.orders) if len(self._free_states) else 1)
        spent = spent + np.bincount([term.output for term in self.candidate.terms])
        freedom = np.maximum(self.used.sum(axis=0) - spent, 0.1)
        squares = np.einsum("...sj,...sj->...j", misses, misses * self.used)
        return np.asarray(squares / freedom + NEGLIGIBLE**2)

    @property
    def _windows(self) -> tuple[np.ndarray, np.ndarray]:
        """The first sample of each run, and how many give its start."""
        excerpt, firsts = self.excerpt, np.searchsorted(self.excerpt.sampled, self.cuts)
        counts, order = np.diff(firsts, append=len(excerpt.sampled)), max(self.candidate.orders)
        pace, driven = excerpt.pace_in_samples, bool(excerpt.inputs)
        return firsts, start_window(excerpt.stride, pace, order, counts, driven)

    @functools.cached_property
    def _free_states(self) -> np.ndarray:
        levels = np.arange(self.excerpt.levels)[:, None]
        long = len(self.excerpt.sampled) >= LONG_RUN * len(self.cuts) * max(self.candidate.orders)
        free = long or not self.candidate.discrete
        return np.flatnonzero((levels < self.candidate.orders) & free)

    def _units(self, states: np.ndarray) -> np.ndarray:
        """The usual size of each."""
        level, output = np.divmod(states, len(self.excerpt.outputs))
        lapse = 1.0 if self.candidate.discrete else self.excerpt.pace
        return np.asarray(self.excerpt.spreads[output] / lapse**level)

    @property
    def _value_units(self) -> np.ndarray:
        """The coefficient at which each term would move its output by much."""
        excerpt, candidate = self.excerpt, self.candidate
        outputs = [term.output for term in candidate.terms]
        orders = np.array(candidate.orders)[outputs]
        if candidate.discrete:
            lapses = max(excerpt.pace / excerpt.sampling, 1.0) ** np.minimum(orders, 2)
        else:
            lapses = excerpt.pace**orders
        sizes = term_sizes(excerpt, candidate)
        return np.asarray(excerpt.spreads[outputs] / lapses / np.where(sizes > 0, sizes, 1.0))


@functools.lru_cache(maxsize=1)
def term_sizes(excerpt: Excerpt, candidate: Candidate) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(terms_along(excerpt, candidate, absolute=True) ** 2, axis=0)))
