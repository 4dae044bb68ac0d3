"""A finished fit as a linear problem: what it makes of any error in the samples or the dynamics.

Samples are in units of each sensor's noise, as arrays `(segments, residuals, cases)`.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import qr

from jid.runtime.arrays import norm, ratio
from jid.runtime.linalg import triangle
from jid.shooting.likelihood import MultipleShooting
from jid.shooting.shifts import shift_traces
from jid.solver.margins import CHANCE, DRIFT, LATE, SAFETY
from jid.solver.nonlinear import separated

# Arrays with more values than this are worked through in parts, to save memory.
MOST_AT_ONCE = 1 << 16
# An unknown is unseen if doubling it does this share of what doubling another does.
_UNSEEN = 1e-10


class Linearisation:
    """At the optimum of a `MultipleShooting`.

    Attributes:
        seen: For each sensor, which residuals are its samples.
        slopes, gaps: How the unknowns move the samples and the gaps, with the nodes fitted anew.
        root, ties: As `separated` gives them.
        shifts: The trace of a step's lateness in each of the `channels` that can be late: in a
            segment's samples, and then in its gap.
        visible: What the unknowns cannot absorb of those.
        lags: The traces of as much lateness as a bound must cover, to first and second order.
    """

    def __init__(self, fit: MultipleShooting) -> None:
        self.chain, self.times = fit.chain, fit.segments.steps.times
        seen = ~np.isnan(fit.segments.steps.observed)
        sensors = np.eye(seen.shape[2], dtype=bool)
        self.seen = [(seen & sensor).reshape(len(seen), -1) for sensor in sensors]
        self.residuals = (fit.solution.residuals / fit.noise).reshape(len(seen), -1, 1)
        self.open_gaps = self.chain.slack * self.chain.multipliers[..., -1]

        moves, multipliers, self.slopes = self.chain.settle(self.chain.slopes, self.chain.ends)
        self.slopes *= -1
        # Only their slack limits what the gaps tell of a chaotic run's start.
        self.gaps = -self.chain.slack[..., None] * multipliers
        if len(further := self.chain.further_rows(moves)):
            # Spreads and priors have errors of unit variance, as the gaps do, so they join those.
            further = triangle_of(further)
            further = np.pad(further, ((0, -len(further) % len(seen)), (0, 0)))
            further = further.reshape(len(seen), -1, further.shape[1])
            self.gaps = np.hstack([self.gaps, -further[..., :-1]])
            self.open_gaps = np.hstack([self.open_gaps, further[..., -1]])
        self._separate(sizes := fit.unknowns.sizes(fit.point)[: fit.unknowns.shared])

        traces = shift_traces(fit)
        self.channels = traces.channels if traces else np.zeros(0, int)
        self.lateness = np.zeros(len(self.channels))
        self.shifts = self.visible = self.lags = np.zeros((len(seen), 0, 0))
        if traces is None:
            return
        self.shifts = self._settled(traces.at_samples, traces.at_gaps)
        slopes = np.hstack([self.slopes, self.gaps])
        moves = self.root @ (self.root.T @ (slopes.mT @ self.shifts).sum(axis=0))
        self.visible = self.shifts - slopes @ moves
        self.lags = self._lags(*map(self._settled, traces.of_lags))
        if fit.track.lateness:
            # A lateness that was fitted is one more unknown, and takes its share of the slopes.
            self.lateness = np.take(fit.track.lateness, self.channels)
            fitted = self.shifts[..., self.lateness != 0]
            slopes -= fitted @ np.linalg.lstsq(np.concatenate(fitted), np.concatenate(slopes))[0]
            self.slopes, self.gaps = np.split(slopes, [self.slopes.shape[1]], axis=1)
            self._separate(sizes)

    def tested(self, tests: np.ndarray, at_gaps: np.ndarray) -> np.ndarray:
        """For each segment, its residuals and its gap summed against each test."""
        return (self.residuals.mT @ tests + self.open_gaps[:, None] @ at_gaps)[:, 0]

    def left(self, errors: np.ndarray, gaps: np.ndarray | float = 0.0) -> np.ndarray:
        """What the fit leaves of some errors in the samples and between the segments."""
        errors = self.chain.settle(errors, gaps)[2]
        moves = self.root @ (self.root.T @ (self.slopes.mT @ errors).sum(axis=0))
        return errors - self.slopes @ moves

    def with_drifts(self, pushes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slopes and then the traces of drifts, as Q R: the two parts of Q, and R.

        Each sensor may drift, and so may each forcing, whose noise has one of these `pushes`.
        Each channel may also be late against the others.
        """
        (segments, rows, count), shapes = self.slopes.shape, 3 * (len(self.seen) + len(pushes))
        # The columns are written once and factorised in place, since a long record has many rows.
        width = count + shapes + self.lags.shape[2]
        columns = np.zeros((width, segments, rows + self.gaps.shape[1]))
        both = np.moveaxis(columns, 0, 2)
        both[:, :rows, :count], both[:, rows:, :count] = self.slopes, self.gaps
        for place, drift in enumerate(self._drifts(pushes)):
            both[:, :rows, count + 3 * place :][..., :3] = drift
        if len(self.channels):
            # The solver covers CHANCE / SAFETY times a shape's DRIFT.
            both[..., count + shapes :] = self.lags * SAFETY / (CHANCE * DRIFT)
        flat = columns.reshape(len(columns), -1).T
        basis, upper = qr(flat, overwrite_a=True, mode="economic", check_finite=False)
        both = np.moveaxis(basis.T.reshape(len(upper), segments, -1), 0, 2)
        return both[:, :rows], both[:, rows:], upper

    def _settled(self, at_samples: np.ndarray, at_gaps: np.ndarray | float = 0.0) -> np.ndarray:
        """What the nodes leave of some errors, in the rows of the `slopes` and of the `gaps`."""
        _, multipliers, left = self.chain.settle(at_samples, at_gaps)
        further = np.zeros((len(left), self.gaps.shape[1] - multipliers.shape[1], left.shape[2]))
        return np.hstack([left, self.chain.slack[..., None] * multipliers, further])

    def _lags(self, onsets: np.ndarray, blurs: np.ndarray, doubts: np.ndarray) -> np.ndarray:
        """Only a lag against the other channels counts, as far as the residual allows one."""
        count = len(self.channels)
        apart = np.linalg.svd(np.ones((1, count)))[2][1:].T
        _, traces, mixtures = np.linalg.svd(triangle_of(self.visible @ apart))
        apart = apart @ mixtures.T
        # A trace that is within its own error rules nothing out.
        unsure = ratio(SAFETY * norm(doubts, (0, 1)).max(), traces).clip(max=1.0)
        shifts = self.shifts @ apart - self.visible @ apart * unsure
        allowed = LATE / np.hypot(1.0, LATE * np.min(traces * (1 - unsure)) / (CHANCE * SAFETY))
        # One channel that is a step late lies this far from a lag that all share.
        alone = np.sqrt(1 - 1 / count)
        return np.dstack([LATE * alone * shifts, allowed * onsets, allowed**2 * blurs])

    def _separate(self, sizes: np.ndarray) -> None:
        upper = triangle_of(self.slopes, self.gaps)
        # Rounding in the chain gives even an unknown that no sensor sees a trace.
        effects = norm(upper) * sizes
        for part in (upper, self.slopes, self.gaps):
            part[..., effects < _UNSEEN * min(effects.max(), 1e4)] = 0.0
        self.root, self.ties = separated(upper)

    def _drifts(self, pushes: np.ndarray) -> Iterator[np.ndarray]:
        """The trace of an offset, a ramp and a parabola of its noise's size, in each variable."""
        progress = ratio(self.times - self.times.min(), np.ptp(self.times)) - 0.5
        shapes = np.dstack([np.full_like(progress, 0.5), progress, 4 * progress**2 - 1 / 3])
        every = shapes.repeat(len(self.seen), axis=1)
        for samples in self.seen:
            yield self.chain.settle(samples[..., None] * every)[2]
        for push in pushes * np.sqrt(shapes.shape[1]):
            gaps = push[..., None] * shapes.mean(axis=1, keepdims=True)
            yield self.chain.settle(0 * every, gaps)[2]


def triangle_of(*parts: np.ndarray) -> np.ndarray:
    """The square R of a QR factorisation of all their rows, a block at a time."""
    width = parts[0].shape[-1]
    upper = np.zeros((width, width))
    if not width:
        return upper
    for part in parts:
        for block in np.array_split(part, part.size // width // MOST_AT_ONCE + 1):
            upper = triangle(np.vstack([upper, block.reshape(-1, width)]))
    return upper
