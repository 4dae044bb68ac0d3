"""`estimate`: a mechanism's unknowns from data, by maximum likelihood and with no guess."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from jid.models.estimate import Estimate
from jid.models.mechanism import Mechanism
from jid.models.summary import Sensor, Summary
from jid.runtime.arrays import ratio
from jid.shooting.combinations import combinations
from jid.shooting.problem import Problem, runs_in
from jid.shooting.solve import Solved, on_host
from jid.shooting.ties import TIED
from jid.shooting.timing import solve_with_timing


def estimate(
    model: Mechanism,
    data: Any,
    *,
    known: Mapping[str, Any] | None = None,
    guess: Mapping[str, Any] | None = None,
    limits: Mapping[str, tuple[float | None, float | None]] | None = None,
    per_run: Sequence[str] = (),
    noise: Any = None,
    time: str | None = None,
    dt: float | None = None,
    key: Array | None = None,
) -> Estimate:
    """Find the parameters and starts that make the data likeliest, and certify them.

    The search runs on the host, from many random starts at once, so it needs no guess.

    Args:
        model: A `Mechanism`.
        data, time, dt: As in `identify`: one run or a list, with each sensor and input by name.
        known: The values that are not to be estimated. A list gives one for each run.
        guess: Values near which to search, in the same form.
        limits: `(low, high)` for any unknown, with None for no limit.
        per_run: The parameters that differ between runs. Starts always do.
        noise: A standard deviation, "constant" or "proportional"; or a dict of those by sensor.
            By default the residuals tell the kind and the size. One number weighs all alike.
        key: A JAX random key for the starts; a fixed one by default.

    Returns:
        An `Estimate`. If no start gives a run that stays finite, it raises a `RuntimeError`.

    Example:
        >>> t = np.linspace(0.0, 4.0, 60)
        >>> x = 3 * t * np.exp(-t) + 0.01 * np.random.default_rng(0).normal(size=60)
        >>> model = jid.Mechanism(["dt(x) = y - k*x", "dt(y) = -k*y"], observe=["x"])
        >>> fit = jid.estimate(model, jid.Samples({"t": t}, {"x": x}), known={"x(0)": 0})
        >>> str(fit.status), round(fit.values["k"], 1), round(fit.values["y(0)"], 1)
        ('certified', 1.0, 3.0)
    """
    if not isinstance(model, Mechanism):
        raise TypeError("estimate needs a jid.Mechanism; for a formula with ~, use jid.identify.")
    with on_host("estimate", key) as random:
        runs = runs_in(model, data, time, dt)
        problem = Problem.of(model, runs, known, guess, limits, per_run, noise)
        if not problem.names:
            raise ValueError("Everything is known, so there is nothing to estimate.")
        problem, solved, notes = solve_with_timing(problem, random)
        return Estimate(model, _summary(problem, solved, [*_late_starts(problem), *notes]), solved)


def _late_starts(problem: Problem) -> list[str]:
    """An assay's first sample often comes after the dose that the user gave as its start."""
    track, given = problem.track, {name.partition("[")[0] for name in problem.known}
    firsts = track.times[np.cumsum(track.lengths) - track.lengths]
    late = firsts[(firsts > 0) & (firsts < np.ptp(track.times))]
    if not len(late) or given.isdisjoint(problem.model.starts):
        return []
    return [
        f"The known starts were taken to hold at the first time, t = {late[0]:g}. If they hold at "
        "t = 0, add a row for that time with the sensors left empty, and fit again."
    ]


def _summary(problem: Problem, solved: Solved, notes: list[str]) -> Summary:
    best, ties, logged = solved.best, solved.sources.tied, solved.best.track.logarithmic
    null = np.linalg.qr(ratio(ties, best.point).T)[0].T
    found = combinations(problem.names, best.point[None], null[None], TIED) if len(ties) else []
    errors = np.sqrt(np.nanmean(best.residuals**2, axis=0))
    sensors = {
        name: Sensor(int(best.counts[k]), float(best.noise[k]), float(errors[k]), k in logged)
        for k, name in enumerate(problem.model.observe)
    }
    return Summary(
        unknowns=problem.names,
        known=problem.known,
        runs=len(problem.track.lengths),
        status=solved.verdict.status,
        rank=solved.verdict.rank,
        point=best.point,
        bounds=solved.verdict.bounds,
        factor=solved.sources.covariance_factor(),
        ties=ties,
        scales=solved.ties.scales,
        low=problem.unknowns.low,
        high=problem.unknowns.high,
        rivals=np.reshape([other.point for other, _ in solved.rivals], (-1, len(best.point))),
        combinations=tuple(found),
        sensors=sensors,
        disturbed=bool(best.stage),
        coarse=solved.coarse,
        timing=problem.timing,
        notes=tuple(notes),
    )
