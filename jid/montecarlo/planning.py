"""How a Monte Carlo study of an ODE is stepped: chosen on a pilot, then checked on every trial."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.ode import lockstep
from jid.ode.experiment import DEFAULT_SAMPLES, ODEExperiment, integrated
from jid.ode.flow import Flow
from jid.ode.weak_form import Integrals
from jid.runtime.arrays import changed
from jid.runtime.batches import batch_size, rows_of
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.devices import Devices
from jid.samples import sines
from jid.solver.system import LinearSystem

# On a CPU: the most trials in a chunk, and the bytes that they may take.
_CPU_LANES, _CPU_BYTES = 256, 96 << 20
# Retries are few, so on an accelerator they and the pilot take chunks this much narrower.
_NARROWING, _NARROWEST = 16, 1_024
# The defect allowed in a whole trial, as a multiple of rtol.
_DEFECT = 10.0
# The first attempt is sized to accept this share. The others take these multiples of its steps.
_SHARE = 0.9
_RETRIES = (1.5, 4.0)
_FIRST_BLOCKS = 2
_PATIENCE_BLOCKS = 256
_SAMPLES_PER_WAVENUMBER, _MOST_NOISY_ROWS = 16, 1_024


class Attempt(NamedTuple):
    """A way to run `lanes` trials on each device at once. Those it refuses go to the next."""

    run: Callable[[PyTree], tuple[LinearSystem, np.ndarray]]
    lanes: int


class Outcome(NamedTuple):
    systems: LinearSystem
    defects: Array
    sweeps: Array


def plan(
    experiment: ODEExperiment, pilot: PyTree, lanes: int | None, devices: Devices, trials: int
) -> list[Attempt]:
    """Shared steps if they suit the problem, then more of them for the trials that need more."""
    suited = experiment.scheme.tableau and len(experiment.form.states) <= lockstep.MAX_STATES
    if experiment.samples is not None or not suited:
        return []
    # The sums and a block's integrands, and the solver's copies of a system.
    bytes_each = 8 * 8 * len(experiment.form.pieces) * (experiment.rows + lockstep.NODES)
    wide = lanes or devices.lanes(_CPU_LANES, _CPU_BYTES, bytes_each, trials)
    narrow = wide if devices.cpu else min(wide, max(wide // _NARROWING, _NARROWEST))
    count, tolerance = batch_size(pilot), _DEFECT * experiment.scheme.rtol

    def run(inputs: PyTree, blocks: int, sweep: float) -> tuple[LinearSystem, Any, Any]:
        shared = experiment, np.asarray(blocks), np.asarray(sweep)
        options = lockstep.CPU_OPTIONS if devices.cpu else None
        systems, *checks = devices.run(in_lockstep, shared, inputs, options)
        return systems, *devices.gather(checks)

    def probe(blocks: int, sweep: float) -> tuple[np.ndarray, np.ndarray]:
        width = narrow * devices.size
        chunks = (rows_of(pilot, np.arange(i, i + width) % count) for i in range(0, count, width))
        defects, sweeps = np.concatenate(
            [run(chunk, blocks, sweep)[1:] for chunk in chunks], axis=1
        )
        return defects[:count], sweeps[:count]

    most = experiment.max_steps // lockstep.STEPS
    fitted = _fit(probe, tolerance, experiment.scheme.order, most, not experiment.test_functions)
    if fitted is None:
        return []
    blocks, sweep = fitted
    reach = math.inf if experiment.test_functions else 4 * max(sweep, 5 * experiment.rows)

    def attempt(count: int) -> Attempt:
        def accept(inputs: PyTree) -> tuple[LinearSystem, np.ndarray]:
            systems, defects, sweeps = run(inputs, count, sweep)
            # A trial far faster than the pilot's needs test functions of its own.
            return systems, (defects <= tolerance) & (sweeps <= reach)

        return Attempt(accept, wide if count == blocks else narrow)

    counts = [blocks, *(math.ceil(blocks * factor) for factor in _RETRIES)]
    return [attempt(count) for count in counts if count <= most]


def _fit(
    probe: Callable[[int, float], tuple[np.ndarray, np.ndarray]],
    tolerance: float,
    order: int,
    most: int,
    may_sweep: bool,
) -> tuple[int, float] | None:
    """The blocks and the sweep that most of the pilot needs, or None if no count will do."""
    blocks, sweep, before = _FIRST_BLOCKS, 0.0, (0, math.inf, 0)
    while blocks <= most:
        defects, sweeps = probe(blocks, sweep)
        finite = np.isfinite(defects)
        defect = np.quantile(defects[finite], _SHARE) if finite.any() else math.inf
        last_blocks, last_defect, last_finite = before
        if may_sweep and defect < 1e-3:
            may_sweep, sweep = False, float(np.quantile(sweeps[finite], 0.75, method="higher"))
            if sweep > 0:
                continue
        # Trials that were infinite with fewer steps were unstable, and others may be.
        settled = finite.all() or finite.sum() <= last_finite
        if defect <= tolerance and settled:
            if not tolerance < last_defect < math.inf:
                return blocks, sweep
            # The defect falls exponentially, then as a power, then meets rounding: a straight line
            # through its logarithms errs on the safe side.
            fall = math.log(last_defect / max(defect, tolerance / 100))
            share = math.log(last_defect / tolerance) / fall
            return math.ceil(last_blocks + share * (blocks - last_blocks)), sweep
        # A kink in the field caps the order; only steps that adapt get past it.
        stalled = (
            last_defect < 1e-2 and defect * (blocks / last_blocks) ** (order / 3) > last_defect
        )
        if (stalled and settled) or (blocks >= _PATIENCE_BLOCKS and not finite.any()):
            return None
        before = blocks, defect, finite.sum()
        growth = (defect / tolerance) ** (1 / order) if defect < 1e-2 else 2.0
        blocks = math.ceil(blocks * np.clip(growth, 1.25, 2.0))
    return None


def in_lockstep(shared: tuple[ODEExperiment, Array, Array], inputs: PyTree) -> Outcome:
    """A chunk of trials, given the experiment, the number of blocks and the sweep."""
    experiment, blocks, sweep = shared
    form, span = experiment.form, experiment.span
    flows = eqx.filter_vmap(experiment.flow)(inputs)
    tests = form.tests(span, experiment.rows, sweep)
    tableau = cast(diffrax.ButcherTableau, experiment.scheme.tableau)
    batch = lockstep.integrate(flows, tableau, form, span, tests, blocks)

    def finish(integrals: Integrals, flow: Flow) -> Outcome:
        system = form.system(integrals, flow, span, tests, jnp.asarray(True))
        defect = jnp.where(system.valid, form.defect(integrals, tests), jnp.nan)
        return Outcome(system, defect, form.sweep(integrals, tests))

    return eqx.filter_vmap(finish)(batch, flows)


def with_samples(experiment: ODEExperiment, pilot: PyTree) -> ODEExperiment:
    """With enough samples and sines for the typical trajectory of the `pilot` inputs."""
    if experiment.samples and experiment.test_functions:
        return experiment
    found = np.asarray(_wavenumbers(experiment, rows_of(pilot, slice(8))))
    wavenumber = np.median(found[np.isfinite(found)]) if np.isfinite(found).any() else 1.0
    needed = max(_SAMPLES_PER_WAVENUMBER * wavenumber, DEFAULT_SAMPLES - 1)
    samples = experiment.samples or 2 ** math.ceil(math.log2(needed)) + 1
    # Noise averages out only over the rows that hold signal, so a fast signal gets them all.
    rows = min(int(sines.reach_for(jnp.array([wavenumber]))), samples // 2, _MOST_NOISY_ROWS)
    count = experiment.test_functions or (rows if rows > experiment.rows else None)
    return changed(experiment, samples=samples, test_functions=count)


@fast_compile_jit
def _wavenumbers(experiment: ODEExperiment, inputs: PyTree) -> Array:
    return jax.vmap(lambda input: integrated(experiment, experiment.flow(input))[1])(inputs)
