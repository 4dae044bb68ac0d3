"""`monte_carlo`: an experiment over random inputs."""

import time
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.base.arrays import is_traced, require_key, require_x64, whole_number
from jid.base.batches import device_name, rows_of
from jid.base.experiment import Experiment, Plannable
from jid.base.measures import Sampler
from jid.solver.recover import Method, check_method
from jid.studies.noise import Noisy
from jid.studies.progress import progress_bar
from jid.studies.study import Study
from jid.studies.trials import PILOT_TRIALS, Trials, draw_inputs
from jid.studies.verdict import judge, judge_noisy

MAX_TRIALS = 100_000_000
MAX_CHUNK = 1 << 20


def monte_carlo(
    experiment: Experiment,
    sampler: Sampler | PyTree[Sampler],
    trials: int = 1_000,
    *,
    key: Array,
    noise: Any = None,
    chunk_size: int | None = None,
    method: Method = "qr",
    progress: bool | None = None,
) -> Study:
    """Run `experiment` on random inputs, and say which alternative of the zero-one law holds.

    Args:
        experiment: Any pure JAX function from an input to a `LinearSystem`.
        sampler: A function from a key to an input, such as `Gaussian`, or a pytree of them.
        key: Trial i draws its input from `jax.random.fold_in(key, i)`.
        noise: The standard deviation of Gaussian measurement noise: one number, or a dict by name.
            It goes on the samples behind the system, or on b if there are none.
        chunk_size: How many trials run at once; by default, what suits the device.
        method: As in `recover`.
        progress: Whether to draw a progress bar; by default, in a terminal only.
    """
    require_x64()
    check_method(method)
    require_key(key)
    if not callable(experiment):
        raise TypeError("An experiment is a function from an input to a jid.LinearSystem.")
    if is_traced((experiment, sampler, key)):
        raise TypeError("monte_carlo drives its own chunks; under jit, use jax.vmap(experiment).")
    trials = whole_number(trials, "trials", 1, MAX_TRIALS)
    lanes = None if chunk_size is None else whole_number(chunk_size, "chunk_size", 1, MAX_CHUNK)
    started = time.perf_counter()
    drawn = draw_inputs(sampler, key, max(trials, PILOT_TRIALS))
    inputs, pilot = (rows_of(drawn, slice(count)) for count in (trials, PILOT_TRIALS))

    exact = Trials(experiment, pilot, lanes, method)
    layout = exact.layout
    with progress_bar("Monte Carlo", trials, progress) as report:
        recovery = exact.run(inputs, report) if noise is None else exact.run(pilot)
        verdict = judge(recovery.certificate, bool(layout.homogeneous))
        if noise is not None:
            sampled = experiment.sampled(pilot) if isinstance(experiment, Plannable) else experiment
            keyed = drawn, draw_inputs(_noise_seed, key, max(trials, PILOT_TRIALS))
            noisy = Trials(Noisy(sampled, noise), rows_of(keyed, slice(1)), lanes, method)
            recovery = noisy.run(rows_of(keyed, slice(trials)), report)
            verdict = judge_noisy(recovery.certificate, verdict)
    return Study(
        inputs=inputs,
        coefficients=np.asarray(recovery.coefficients),
        certificate=recovery.certificate,
        experiment=experiment,
        verdict=verdict[0],
        reason=verdict[1],
        terms=layout.terms,
        targets=layout.targets,
        seconds=time.perf_counter() - started,
        device=device_name(),
    )


def _noise_seed(key: Array) -> Array:
    """Key data that no sampler reaches by splitting the trial's key a few times."""
    return jax.random.key_data(jax.random.fold_in(key, 0x6E6F6973))
