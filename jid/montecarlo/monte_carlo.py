"""`monte_carlo`: an experiment over random inputs."""

import functools
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.montecarlo.checkpoint import Checkpoint
from jid.montecarlo.noise import Noisy, checked_noise
from jid.montecarlo.planning import with_samples
from jid.montecarlo.samplers import Sampler, draw
from jid.montecarlo.study import Study
from jid.montecarlo.summary import Summary, best_first
from jid.montecarlo.trials import PILOT_TRIALS, Inputs, Trials, run_and_solve
from jid.montecarlo.verdict import Verdict, inexact_verdict_of, status_counts, verdict_of
from jid.ode.experiment import ODEExperiment, more_accurate
from jid.runtime.arrays import is_traced, require_key, require_x64, whole_number
from jid.runtime.batches import joined, rows_of
from jid.runtime.devices import Devices, cores, worker_pool
from jid.runtime.progress import progress_bar
from jid.solver.experiment import Experiment
from jid.solver.recover import Method, Recovery, check_method

MAX_TRIALS, MAX_SUMMARISED_TRIALS = 100_000_000, 2**32
MAX_CHUNK = 1 << 20
_COMPARED_TRIALS = 8
_SUMMED_AT_ONCE = 16_384
_solved = eqx.filter_jit(run_and_solve)


class _Progress(NamedTuple):
    """The first `done` trials: their summary, and the numbers and results of those kept."""

    done: np.ndarray
    summary: Summary
    indices: np.ndarray
    trials: Recovery


def monte_carlo(
    experiment: Experiment,
    sampler: Sampler | PyTree[Sampler],
    trials: int = 1_000,
    *,
    key: Array,
    noise: Any = None,
    keep: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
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
        noise: The standard deviation of Gaussian measurement noise: one number, or a dict by name.
            It goes on the samples behind the system, or on b if there are none.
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
    started, chosen = time.perf_counter(), Devices.chosen(devices)
    inputs = drawn = Inputs(sampler, key, chosen, trials)
    pilot = inputs.at(np.arange(PILOT_TRIALS))

    runner = exact = Trials(experiment, pilot, lanes, method, chosen, trials)
    layout = exact.layout
    homogeneous, clean = bool(layout.homogeneous), None
    if noise is not None:
        clean = verdict_of(status_counts(exact.run(pilot).certificate, homogeneous))
        sampled = (
            with_samples(experiment, pilot) if isinstance(experiment, ODEExperiment) else experiment
        )
        drawn = Inputs(_Keyed(sampler), key, chosen, trials)
        runner = Trials(
            Noisy(sampled, noise), drawn.at(np.arange(1)), lanes, method, chosen, trials
        )

    parts: list[_Progress] = []
    store = None
    if checkpoint is not None:
        first = drawn.at(np.arange(_COMPARED_TRIALS))
        found = runner.run(first)
        # The weakest directions are rounding, and differ from one device to the next.
        sample = first, found.certificate.singular_values[:, 0], found.certificate.status
        stated = None if noise is None else jax.tree.map(lambda v: v.tolist(), checked_noise(noise))
        dictionary = layout.terms, layout.targets, *layout.blocks
        settings = _key_data(key), trials, keep, method, stated, *dictionary
        program = (drawn.traced, runner.traced), (runner.experiment, sampler)
        store = Checkpoint(checkpoint, settings, sample, program, chosen)
        saved = store.read(_parts(np.arange(_COMPARED_TRIALS), found, homogeneous, None)[0])
        parts = [] if saved is None else [saved]

    resumed = int(parts[0].done) if parts else 0
    with progress_bar("Monte Carlo", trials, progress) as report:
        report(resumed)
        for start in range(resumed, trials, runner.block_size):
            indices = np.arange(start, min(start + runner.block_size, trials))
            parts += _parts(indices, runner.run(drawn.at(indices), report), homogeneous, keep)
            parts = parts if keep is None else [_merged(parts, keep)]
            if store is not None:
                store.write(lambda own=parts: _merged(own, keep), last=indices[-1] + 1 == trials)
    whole = _merged(parts, keep)
    counts = whole.summary.counts
    verdict = clean or verdict_of(counts)
    # An exact dependency stays when the error shrinks. One that the error only hides does not.
    if verdict[0] == Verdict.NO_INPUT and (finer := more_accurate(experiment)):
        again = _solved((finer, method), rows_of(pilot, slice(_COMPARED_TRIALS)))
        verdict, clean = verdict_of(status_counts(again.certificate, homogeneous)), verdict
    if clean:
        verdict = inexact_verdict_of(counts, verdict)
    return Study(
        indices=whole.indices,
        inputs=inputs.at(whole.indices),
        coefficients=np.asarray(whole.trials.coefficients),
        certificate=whole.trials.certificate,
        summary=whole.summary,
        experiment=experiment,
        conclusion=verdict,
        terms=layout.terms,
        targets=layout.targets,
        blocks=layout.blocks,
        seconds=time.perf_counter() - started,
        resumed=resumed,
        device=runner.devices.name,
    )


def _parts(
    indices: np.ndarray, trials: Recovery, homogeneous: bool, keep: int | None
) -> list[_Progress]:
    """A block, summed up in pieces on all cores, since the device waits for it."""

    def part(start: int) -> _Progress:
        own, found = rows_of((indices, trials), slice(start, start + _SUMMED_AT_ONCE))
        return _Progress(own[-1] + 1, Summary.of(found, homogeneous), *_kept(own, found, keep))

    with worker_pool(cores()) as pool:
        return list(pool.map(part, range(0, len(indices), _SUMMED_AT_ONCE)))


def _merged(parts: Sequence[_Progress], keep: int | None) -> _Progress:
    summary = functools.reduce(Summary.joined, (part.summary for part in parts))
    indices, trials = joined([(part.indices, part.trials) for part in parts])
    return _Progress(parts[-1].done, summary, *_kept(indices, trials, keep))


def _kept(indices: np.ndarray, trials: Recovery, keep: int | None) -> tuple[np.ndarray, Recovery]:
    if keep is None or len(indices) <= 2 * keep:
        return indices, trials
    order = best_first(trials.certificate)
    return rows_of((indices, trials), np.sort(np.r_[order[:keep], order[-keep:]]))


def _key_data(key: Array) -> list[int]:
    return np.ravel(jax.random.key_data(key)).tolist()


class _Keyed(eqx.Module):
    """An input, and key data for its noise that no sampler reaches by splitting the same key."""

    sampler: PyTree

    def __call__(self, key: Array) -> tuple[PyTree, Array]:
        return draw(self.sampler, key), jax.random.key_data(jax.random.fold_in(key, 0x6E6F6973))
