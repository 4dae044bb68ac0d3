"""`monte_carlo`: an experiment over random inputs."""

import functools
import os
import time
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.montecarlo.attempt import Attempt
from jid.montecarlo.checkpoint import Checkpoint
from jid.montecarlo.failure import cause_of_failure
from jid.montecarlo.inputs import Inputs
from jid.montecarlo.noise import checked_noise
from jid.montecarlo.planning import shortened
from jid.montecarlo.results import merged
from jid.montecarlo.samplers import Sampler
from jid.montecarlo.study import Study
from jid.montecarlo.trials import PILOT_TRIALS, Trials
from jid.montecarlo.verdict import (
    ALL_FAILED,
    SETTLES,
    Conclusion,
    Verdict,
    inexact_verdict_of,
    status_counts,
    verdict_of,
)
from jid.ode.experiment import more_accurate
from jid.runtime.arrays import NumArray, changed, is_traced, require_key, require_x64, whole_number
from jid.runtime.batches import rows_of
from jid.runtime.devices import Devices
from jid.runtime.progress import progress_bar
from jid.solver.experiment import Experiment
from jid.solver.noise import NoiseOption
from jid.solver.recover import Method, check_method

MAX_TRIALS, MAX_SUMMARISED_TRIALS = 100_000_000, 2**32
MAX_CHUNK = 1 << 20
_RERUN_TRIALS = 8


def monte_carlo(
    experiment: Experiment,
    sampler: Sampler | PyTree[Sampler],
    trials: int = 1_000,
    *,
    key: Array,
    noise: NoiseOption = None,
    keep: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    chunk_size: int | None = None,
    method: Method = "qr",
    progress: bool | None = None,
) -> Study:
    """Run `experiment` on random inputs, and say which alternative of the zero-one law holds.

    Args:
        experiment: Any pure JAX function from an input to a `LinearSystem`.
        sampler: A function from a key to an input, such as `Gaussian`, or a pytree of them.
        trials: How many inputs to draw.
        key: Trial i draws its input from `jax.random.fold_in(key, i)`.
        noise: Gaussian measurement noise: a standard deviation, a share such as "2%", or a dict of
            those by name. It goes on the samples behind the system, or on b if there are none.
        keep: Keep the summaries and only this many best and worst trials, so memory stays flat.
        checkpoint: A file for the study's progress. If it exists, the study goes on from there.
        devices: Where to run; by default on all devices of all hosts.
        chunk_size: How many trials run at once on each device; by default, what suits it.
        method: As in `recover`.
        progress: Whether to draw a progress bar; by default, in a terminal only.

    Returns:
        A `Study`, with each trial's coefficients and certificate. Print it for a report.

    Example:
        >>> def experiment(points):
        ...     return jid.LinearSystem(jnp.vander(points, 2), 3 * points + 1)
        >>> sampler = jid.Gaussian(np.zeros(4))
        >>> study = jid.monte_carlo(experiment, sampler, 50, key=jax.random.key(0))
        >>> str(study.verdict), study.mean.round(6).ravel().tolist()
        ('almost_every_input', [3.0, 1.0])
    """
    require_x64()
    check_method(method)
    require_key(key)
    if not callable(experiment):
        raise TypeError("An experiment is a function from an input to a jid.LinearSystem.")
    if is_traced((experiment, sampler, key)):
        raise TypeError("monte_carlo drives its own chunks; under jit, use jax.vmap(experiment).")
    trials = whole_number(
        trials, "trials", 1, MAX_TRIALS if keep is None else MAX_SUMMARISED_TRIALS
    )
    keep = None if keep is None else whole_number(keep, "keep", 1, MAX_CHUNK)
    lanes = None if chunk_size is None else whole_number(chunk_size, "chunk_size", 1, MAX_CHUNK)
    noise = checked_noise(noise)
    started, inputs = time.perf_counter(), Inputs(sampler, key)
    with progress_bar("Monte Carlo", trials, progress) as report:
        plain = Attempt(experiment, noise, method)
        runner = Trials(plain, inputs, Devices.chosen(devices), lanes, trials)
        store = None if checkpoint is None else Checkpoint(checkpoint, runner, trials, keep)
        parts = [saved] if store and (saved := store.read()) else []
        resumed = int(parts[0].done) if parts else 0
        if resumed:
            report(resumed)
        for start in range(resumed, trials, runner.block_size):
            stop = min(start + runner.block_size, trials)
            parts.append(runner.run(np.arange(start, stop), keep, report))
            if keep is not None:
                parts = [merged(parts, keep)]
            if store is not None:
                store.write(functools.partial(merged, parts, keep), last=stop == trials)
        whole = merged(parts, keep)
        conclusion = _conclusion(runner, whole.summary.counts)
    return Study(
        indices=whole.indices,
        inputs=runner.drawn(whole.indices)[0],
        coefficients=np.asarray(whole.trials.coefficients),
        certificate=whole.trials.certificate,
        summary=whole.summary,
        experiment=experiment,
        conclusion=conclusion,
        terms=runner.layout.terms,
        targets=runner.layout.targets,
        blocks=runner.layout.blocks,
        seconds=time.perf_counter() - started,
        resumed=resumed,
        device=runner.devices.name,
        fallback=runner.fallback,
    )


def _conclusion(runner: Trials, counts: NumArray) -> Conclusion:
    """The law speaks of exact data, so trials with noise or other error run again without it."""
    verdict, first = verdict_of(counts), runner.attempts[0]
    if verdict[0] == Verdict.ALMOST_EVERY_INPUT:
        return verdict
    if verdict == ALL_FAILED and first.noise is None:
        return _all_failed(runner)

    def again(attempt: Attempt, count: int) -> Conclusion:
        found = runner.outcomes(attempt, rows_of(runner.pilot, slice(count)))
        homogeneous = bool(runner.layout.homogeneous)
        return verdict_of(status_counts(found.recovery.certificate, homogeneous, found.accepted))

    finer, noisy = more_accurate(first.experiment), first.noise is not None
    if noisy:
        first = changed(first, noise=jax.tree.map(lambda size: 0 * size, first.noise))
        verdict = again(first, PILOT_TRIALS)
        if verdict == ALL_FAILED:
            return _all_failed(runner)
    # An exact dependency stays when the error shrinks. One that the error only hides does not.
    doubtful = verdict[0] != Verdict.ALMOST_EVERY_INPUT if noisy else verdict[0] == Verdict.NO_INPUT
    if doubtful and finer:
        verdict = again(
            Attempt(finer, None, first.method), PILOT_TRIALS if noisy else _RERUN_TRIALS
        )
    # It also holds on any part of a run. One that is only the rest after a transient does not.
    if verdict[0] == Verdict.NO_INPUT:
        openings = (again(brief, _RERUN_TRIALS)[0] for brief in shortened(first))
        if Verdict.ALMOST_EVERY_INPUT in openings:
            return SETTLES
    return inexact_verdict_of(counts, verdict)


def _all_failed(runner: Trials) -> Conclusion:
    cause = cause_of_failure(runner.attempts[0].experiment, rows_of(runner.pilot[0], 0))
    return ALL_FAILED[0], f"{ALL_FAILED[1]} In the first, {cause}"
