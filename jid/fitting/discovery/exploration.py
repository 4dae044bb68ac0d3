"""Which candidates get a free run, and over what horizon."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from jid.fitting.discovery import proposals
from jid.fitting.discovery.candidate import HIGHEST_DEGREE, Candidate
from jid.fitting.discovery.excerpt import HIGHEST_ORDER, INPUT_DERIVATIVES, Excerpt
from jid.fitting.discovery.free_run import FreeRun
from jid.fitting.discovery.judging import Prices, is_noise
from jid.fitting.discovery.proposals import Proposal
from jid.fitting.discovery.shapes import may_be_angle

STAGES = 5
_MOST_STATES, _LAGS = 8, (1, 2, 3, 4, 6, 8)
# The shortest horizon, in the time that an output takes to move by half its spread.
_SHORT = 6.0
# Whole runs are given up above these errors, if short ones do so many times better.
_LOST_DRIVEN, _LOST_ALONE, _BETTER = 0.5, 0.1, 3.0
# The growth of a change in the start: below the first it is forgotten, above the second chaotic.
_FORGOTTEN, _CHAOTIC = 0.1, 300.0
# A longer horizon serves if its error is within this factor.
_AS_GOOD = 1.2
# A regression can afford this many terms in each equation, and a free run so many in all.
_MOST_REGRESSED, _MOST_RESELECTED = 60, 150
# A motion that spends less than this share of the time in one direction does not reverse.
_SELDOM = 0.02
# Iterations of a fit.
_QUICK, _THOROUGH = 4, 12
# A loss within this of the least, for each output, is an error within a factor of about two.
_CLOSE = 1.5
# So many kinds of candidate are improved, in so many rounds of so many new choices of terms.
_LEADERS, _ROUNDS, _CHOICES = 3, 4, 3


class Exploration:
    """`found` holds the best fit of each candidate so far, over the `horizon`."""

    def __init__(self, continuous: Excerpt, discrete: Excerpt | None) -> None:
        self.continuous, self.discrete = continuous, discrete
        self.horizon = _SHORT * continuous.pace
        self.found: dict[Candidate, FreeRun] = {}
        self.prices = Prices()
        self._visited: set[tuple[Candidate, float]] = set()

    def run(self, advance: Callable[[int], None]) -> None:
        seeds = dict(self._seeds())
        advance(1)
        for candidate, values in seeds.items():
            self._fit(self._started((candidate, values)), _QUICK)
        for run in dict.fromkeys([self.ranked()[0], self._best_of_first_order()]):
            self._reselect(run, HIGHEST_DEGREE)
        advance(1)
        self._lengthen(seeds)
        advance(1)
        self._grow_linear()
        self._grow_lags()
        advance(1)
        for leader in self._leaders():
            self._improve(leader)
        self._vary_orders(self._best_ode())
        for leader in dict.fromkeys([self.ranked()[0], self._best_ode()]):
            self._improve(leader)
        advance(1)

    @classmethod
    def retimed(cls, run: FreeRun) -> FreeRun:
        """With the best delays for its own excerpt."""
        alone = cls(run.excerpt, None)
        return alone._retime(alone._fit(run, _QUICK))

    def ranked(self) -> list[FreeRun]:
        return sorted(self.found.values(), key=self._cost)

    def _best_ode(self) -> FreeRun:
        return next(run for run in self.ranked() if not run.candidate.discrete)

    def _best_of_first_order(self) -> FreeRun:
        return next(run for run in self.ranked() if _kind(run)[::2] == (False, 1))

    def _cost(self, run: FreeRun) -> float:
        return run.loss + self.prices.of(run.candidate)

    def _bare(self, order: int, discrete: bool = False) -> Candidate:
        excerpt = self.continuous
        return Candidate(discrete, (order,) * len(excerpt.outputs), (0.0,) * len(excerpt.inputs))

    def _orders(self) -> range:
        outputs, samples = len(self.continuous.outputs), len(self.continuous.sampled)
        return range(1, max(min(HIGHEST_ORDER, _MOST_STATES // outputs, samples // 12), 1) + 1)

    def _lag_counts(self) -> range:
        most = max(_MOST_STATES // len(self.continuous.outputs), 1)
        return range(1, min(self.discrete.levels, most) + 1 if self.discrete else 0)

    def _seeds(self) -> Iterator[Proposal]:
        excerpt, orders = self.continuous, self._orders()
        late = proposals.likely_delays(excerpt, self._bare(min(2, orders[-1])).dictionary(1))
        for delays in dict.fromkeys([self._bare(1).delays, late]):
            for order in orders:
                bare = self._bare(order)._replace(delays=delays)
                yield proposals.regressed(excerpt, bare.dictionary(1))
                if excerpt.inputs and order <= INPUT_DERIVATIVES:
                    yield proposals.regressed(excerpt, bare.dictionary(1, order))
                yield from self._nonlinear_seeds(excerpt, bare)
            if self.discrete:
                yield from self._discrete_seeds(self.discrete, delays)

    def _discrete_seeds(self, excerpt: Excerpt, delays: tuple[float, ...]) -> Iterator[Proposal]:
        # The lags themselves reach a step further back.
        steps = (max(int(delay / excerpt.sampling) - 1, 0) for delay in delays)
        delays = tuple(count * excerpt.sampling for count in steps)
        for order in _LAGS:
            if order in self._lag_counts():
                bare = self._bare(order, discrete=True)._replace(delays=delays)
                yield proposals.regressed(excerpt, bare.dictionary(1))
                yield from self._nonlinear_seeds(excerpt, bare)

    def _started(self, proposal: Proposal) -> FreeRun:
        excerpt = self.discrete if self.discrete and proposal[0].discrete else self.continuous
        return FreeRun.of(excerpt, *proposal, excerpt.cuts(self.horizon))

    def _fit(self, start: FreeRun, iterations: int = _THOROUGH) -> FreeRun:
        """One that is still far behind after a few steps gets no more."""
        run = start.descended(min(iterations, _QUICK))
        least = min((each.loss for each in self.found.values()), default=np.inf)
        if iterations > _QUICK and run.loss < least + _CLOSE * len(run.variances):
            run = run.descended(iterations - _QUICK)
        if run.loss < least:
            self.prices = Prices.after(run)
        old = self.found.get(run.candidate, run)
        self.found[run.candidate] = min(old, run, key=lambda each: each.loss)
        return self.found[run.candidate]

    def _fit_once(self, start: FreeRun, iterations: int = _THOROUGH) -> FreeRun:
        """For a neighbour of a good fit, which the search may reach many times."""
        if (start.candidate, self.horizon) not in self._visited:
            self._visited.add((start.candidate, self.horizon))
            self._fit(start, iterations)
        return self.found[start.candidate]

    def _dictionary(self, like: Candidate, degree: int, most: int = _MOST_RESELECTED) -> Candidate:
        """With inputs' derivatives if it has some, friction only where the motion reverses, and
        sines only of what may be an angle."""
        outputs, through = len(like.orders), _has_zeros(like)
        states = self.continuous.states.reshape(len(self.continuous.states), -1, outputs)
        forward = np.mean(states > 0, axis=0)
        suits = {"sign": (forward > _SELDOM) & (forward < 1 - _SELDOM), "sin": may_be_angle(states)}
        terms = like.dictionary(degree, INPUT_DERIVATIVES * through, most).terms
        return like.with_terms(
            [t for t in terms if all(suits[f.shape.kind][f[:2]] for f in t.factors if f.shape.kind)]
        )

    def _nonlinear_seeds(self, excerpt: Excerpt, bare: Candidate) -> Iterator[Proposal]:
        degrees = range(2, HIGHEST_DEGREE + 1) if max(bare.orders) <= 2 else ()
        most = _MOST_REGRESSED * len(bare.orders)
        for dictionary in dict.fromkeys(self._dictionary(bare, k, most) for k in degrees):
            yield from proposals.sparsely_regressed(excerpt, dictionary)

    def _lengthen(self, seeds: dict[Candidate, np.ndarray]) -> None:
        """From short runs to whole ones, unless the system does not forget where it started."""
        duration = np.bincount(self.continuous.piece, self.continuous.lengths).max()
        short, driven = self.ranked()[0], bool(self.continuous.inputs)
        growth, bounded = _growth(short)
        chaotic = bounded and growth > _CHAOTIC and not driven
        middle = [float(np.sqrt(self.horizon * duration))] if duration > 10 * self.horizon else []
        longest_good = self.horizon, self.found, self.prices
        for horizon in middle:
            if self._refit(horizon, seeds).error <= _AS_GOOD * short.error:
                longest_good = self.horizon, self.found, self.prices
        if not chaotic:
            self._refit(np.inf, seeds)
            linear = self._bare(1).dictionary(1)
            self._fit(self._started(proposals.at_rest(self.continuous, linear)))
        lost = max(_LOST_DRIVEN if driven else _LOST_ALONE, _BETTER * short.error)
        if is_noise(short) and not driven:
            lost = 2 * short.error
        remembers = growth > _FORGOTTEN or not (bounded or driven)
        if chaotic or (remembers and self.ranked()[0].error > lost):
            self.horizon, self.found, self.prices = longest_good

    def _refit(self, horizon: float, seeds: dict[Candidate, np.ndarray]) -> FreeRun:
        """All candidates over another horizon, from their last fits or from their seeds."""
        earlier, self.found, self.horizon = self.ranked(), {}, horizon
        for run in earlier:
            values = [run.values, *([seeds[run.candidate]] if run.candidate in seeds else [])]
            starts = [self._started((run.candidate, each)) for each in values]
            self._fit(min(starts, key=lambda start: start.loss), _QUICK)
        return self._fit(self.ranked()[0])

    def _grow_linear(self) -> None:
        """Each order of a linear ODE also starts from the best fit of the order below."""
        excerpt = self.continuous
        for order in self._orders():
            same = (run for run in self.ranked() if _kind(run) == (False, True, order))
            if (best := next(same, None)) is None or self._is_needless(best.candidate.orders):
                continue
            best = self._retime(self._fit(best))
            if _has_zeros(best.candidate):
                # Those may stand in for a delay.
                self._retime(self._fit_once(best.changed_to(best.candidate.dictionary(1))))
            if excerpt.inputs and order <= INPUT_DERIVATIVES + 1:
                wider = self._fit(best.changed_to(best.candidate.dictionary(1, INPUT_DERIVATIVES)))
                best = min(best, wider, key=self._cost)
            if order < self._orders()[-1]:
                self._raise(best, range(len(excerpt.outputs)))
            # An input's derivative is a zero, or feedthrough, which a further lag alone would blur.
            if order < min(self._orders()[-1], INPUT_DERIVATIVES) and _has_zeros(best.candidate):
                for lag in (excerpt.pace / 4, 4 * excerpt.pace):
                    self._raise(best, range(len(excerpt.outputs)), lag)

    def _grow_lags(self) -> None:
        """So does a linear law, while that pays. Noise hides slow modes from a regression."""
        lags = self.continuous.pace * np.array([1 / 4, 4])
        for order in self._lag_counts()[:-1] if self.continuous.inputs else ():
            same = (run for run in self.ranked() if _kind(run) == (True, True, order))
            if (best := next(same, None)) is None or self._is_needless(best.candidate.orders):
                return
            best = self._fit(best)
            starts = (self._started(proposals.lengthened(best, lag)) for lag in lags)
            longer = [self._fit(start.restarted(start.cuts)) for start in starts]
            if min(map(self._cost, longer)) > self._cost(best):
                return

    def _raise(self, run: FreeRun, outputs: range, cancelled_lag: float = 0.0) -> FreeRun:
        lag = max(cancelled_lag or self.continuous.pace / 4, self.continuous.lengths.max())
        start = self._started(proposals.raised(run, outputs, lag, bool(cancelled_lag)))
        return self._fit(start.restarted(start.cuts))

    def _vary_orders(self, run: FreeRun) -> None:
        """The equations may differ in their orders."""
        for output, order in enumerate(run.candidate.orders):
            others = []
            if order < max(self._orders()[-1], 2) and not is_noise(run):
                others.append(self._raise(run, range(output, output + 1)))
            if order > 1:
                lower = self._fit(self._started(proposals.lowered(run, output)))
                if self._is_close(lower):
                    # A delay may take the place of the lag that is gone.
                    lower = self._retime(lower)
                if not run.candidate.linear:
                    lower = self._reselect(lower, HIGHEST_DEGREE)
                others.append(self._reselect(lower, 1) if self._is_close(lower) else lower)
            run = min([run, *others], key=self._cost)

    def _is_close(self, run: FreeRun) -> bool:
        """Whether its errors are within about twice the best one's. An ODE's rivals are ODEs."""
        best = self.ranked()[0] if run.candidate.discrete else self._best_ode()
        return run.loss < best.loss + _CLOSE * len(run.variances)

    def _is_needless(self, orders: Sequence[int]) -> bool:
        """Whether a fit with fewer states leaves only noise."""
        best = self.ranked()[0]
        return sum(orders) > sum(best.candidate.orders) and is_noise(best)

    def _leaders(self) -> list[FreeRun]:
        """The best of the best few kinds. So are the best ODEs: any, linear, first order."""
        kinds: dict[tuple[bool, bool, int], FreeRun] = {}
        for run in self.ranked():
            kinds.setdefault(_kind(run), run)
        odes = [self._best_ode(), self._best_of_first_order()]
        odes += [run for kind, run in kinds.items() if kind[:2] == (False, True)][:1]
        leaders = [*list(kinds.values())[:_LEADERS], *odes]
        return list(dict.fromkeys(leaders))

    def _improve(self, run: FreeRun) -> None:
        if self._is_needless(run.candidate.orders):
            return
        run = self._fit(run)
        for degree in range(run.candidate.degree, HIGHEST_DEGREE + 1):
            run = self._reselect(run, degree)
        if self._is_close(run):
            timed = self._retime(run)
            if _has_zeros(run.candidate):
                # The derivative of an input may only stand in for a better timing.
                plain = timed.changed_to(timed.candidate.without_input_derivatives())
                timed = min(timed, self._retime(self._fit_once(plain)), key=self._cost)
            if timed is not run:
                # So may other terms.
                self._reselect(timed, timed.candidate.degree)

    def _reselect(self, run: FreeRun, degree: int) -> FreeRun:
        for _ in range(_ROUNDS):
            dictionary = self._dictionary(run.candidate, degree)
            # An input may later drive the system beyond the range in which a polynomial will do.
            if degree == HIGHEST_DEGREE and (run.excerpt.inputs or not is_noise(self.ranked()[0])):
                dictionary = proposals.with_shapes(self.continuous, dictionary, run.candidate)
            choices = itertools.islice(proposals.reselected(run, dictionary, self.prices), _CHOICES)
            fits = [self._fit_once(each) for each in choices]
            before, run = run, min([run, *fits], key=self._cost)
            if run is before:
                break
        return run

    def _retime(self, run: FreeRun) -> FreeRun:
        """A pattern search for each input's delay, down to half a sample for an ODE."""
        excerpt, longest = run.excerpt, proposals.longest_delay(run.excerpt)
        unit = excerpt.sampling / (1 if excerpt.discrete else 2)
        for place in range(len(excerpt.inputs)):
            stride = 1 if is_noise(run) else 2 ** int(np.log2(max(excerpt.pace / unit / 4, 1)))
            while stride >= 1:
                now, before = round(run.candidate.delays[place] / unit), run
                for delay in (unit * (now + stride), unit * max(now - stride, 0)):
                    other = proposals.delayed(excerpt, run.candidate, place, delay)
                    if delay <= longest and run is before:
                        fit = self._fit_once(replace(run, candidate=other), 2)
                        run = fit if fit.loss < run.loss - self.prices.linear / 10 else run
                stride //= 2 if run is before else 1
            prompt = proposals.delayed(excerpt, run.candidate, place, 0.0)
            fit = self._fit_once(replace(run, candidate=prompt), _QUICK)
            run = min(run, fit, key=self._cost)
        if excerpt.switched and not (excerpt.discrete or any(run.candidate.delays)):
            # An input may also have switched before the sample that first shows it.
            for timing in (None, 0, -1):
                start = replace(run, candidate=run.candidate._replace(timing=timing))
                run = min(run, self._fit_once(start, 2), key=self._cost)
        return run


def _kind(run: FreeRun) -> tuple[bool, bool, int]:
    return run.candidate.discrete, run.candidate.linear, max(run.candidate.orders)


def _has_zeros(candidate: Candidate) -> bool:
    return any(variable >= len(candidate.orders) for variable in candidate.differentiated)


def _growth(run: FreeRun) -> tuple[float, bool]:
    """How a small change of the start has grown late in a whole run, and if that stays bounded."""
    excerpt, nudge = run.excerpt, 1e-6
    whole = FreeRun.of(excerpt, run.candidate, run.values, excerpt.cuts(np.inf))
    starts = whole.starts.copy()
    starts[:, : len(excerpt.spreads)] += nudge * excerpt.spreads
    apart = abs(replace(whole, starts=starts).misses - whole.misses).max(axis=1)
    pieces = np.split(apart, np.searchsorted(excerpt.sampled, whole.cuts[1:]))
    return max(piece[-len(piece) // 4 :].max() for piece in pieces) / nudge, not whole.diverges
