"""How a Monte Carlo study of an ODE is stepped: chosen on a pilot, then checked on every trial."""

import functools
import math
from collections.abc import Callable, Iterator

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.integrate.switches import Switches
from jid.montecarlo.attempt import Attempt, Outcome
from jid.montecarlo.inputs import Keyed
from jid.ode.experiment import DEFAULT_SAMPLES, ODEExperiment
from jid.ode.grid import STEPS_PER_NODE, EvenSteps, Grid, Knots, block_steps, grid_of, padded
from jid.ode.sampling import tabulated
from jid.runtime.arrays import NumArray, changed
from jid.runtime.devices import on_cpu
from jid.samples import sines

# The defect allowed in a whole trial, as a multiple of rtol.
_DEFECT = 10.0
# The first attempt is sized to accept this share. The others take these multiples of its steps.
_SHARE = 0.9
_RETRIES = (1.5, 4.0)
# With half the steps, an attempt takes this multiple of the nodes.
_SPARE_NODES = 1.05
_OPENINGS = (1 / 30, 1 / 1_000)
_FIRST_STEPS, _PATIENCE_STEPS = 256, 32_768
# Between two switches of the field there are at least this many steps.
_PIECE_STEPS, _MOST_KNOTS = 4 * STEPS_PER_NODE, 8_192
_SAMPLES_PER_WAVENUMBER, _MOST_NOISY_ROWS = 16, 1_024


def plan(
    plain: Attempt, member: Keyed, on_pilot: Callable[[Callable[[Keyed], PyTree]], PyTree]
) -> list[Attempt]:
    """Shared steps if they suit the problem, then more of them, and last a trial's own.

    `on_pilot` runs a function of one trial, whose input has the shapes of the `member`.
    """
    experiment = plain.experiment
    if not isinstance(experiment, ODEExperiment):
        return [plain]
    samples, rows, order = experiment.samples, experiment.rows, experiment.form.order
    unit, length = samples - 1 if samples else block_steps(), float(np.ptp(experiment.span))
    switches, precision = eqx.filter_eval_shape(_traits, experiment, member)
    tolerance = _DEFECT * max(experiment.scheme.rtol, precision)
    stepped = experiment.scheme.tableau is not None
    knots = _shared(on_pilot(eqx.Partial(_knots, experiment))) if switches and stepped else ()

    def on_own_steps(sweep: float) -> Attempt:
        return changed(plain, sampling=tabulated(samples, rows, order, sweep)) if samples else plain

    def on_shared_steps(blocks: int, sweep: float, long: bool = False) -> Attempt:
        grid: Grid | EvenSteps = EvenSteps(np.asarray(blocks), padded(knots))
        if not samples:
            grid = grid_of(length, rows, order, blocks, unit, sweep, knots, long)
        # A trial far faster than the pilot's needs test functions of its own.
        reach = math.inf if samples else 4 * max(sweep, 5 * rows)
        limits = np.array([tolerance, reach])
        return changed(on_own_steps(sweep), steps=grid, limits=limits)

    probed: list[Outcome] = []

    def probe(blocks: int, sweep: float) -> Outcome:
        probed.append(on_pilot(on_shared_steps(blocks, sweep)))
        return probed[-1]

    least = max(_FIRST_STEPS, 0 if samples else _PIECE_STEPS * (len(knots) + 1))
    fitted = stepped and _fit(probe, experiment, tolerance, unit, least)
    if not fitted:
        free = samples and not experiment.test_functions
        return [on_own_steps(_typical(on_pilot(on_own_steps(0.0)).sweep) if free else 0.0)]
    blocks, sweep = fitted
    counts = (math.ceil(blocks * factor) for factor in (1, *_RETRIES))
    allowed = (count for count in counts if count * unit <= experiment.max_steps)
    attempts = [*(on_shared_steps(count, sweep) for count in allowed), on_own_steps(sweep)]
    if on_cpu() and not samples:
        # Where the integrals need more nodes than the solver needs steps, half the steps will do.
        brisk = on_shared_steps(math.ceil(blocks * _SPARE_NODES), sweep, long=True)
        if _as_good(on_pilot(brisk), probed[-1], tolerance / _DEFECT):
            attempts[0] = brisk
    return attempts


def shortened(attempt: Attempt) -> Iterator[Attempt]:
    """The same on ever less of an ODE's span, which compiles nothing."""
    experiment, steps = attempt.experiment, attempt.steps
    if not isinstance(experiment, ODEExperiment):
        return
    for share in _OPENINGS:
        start, end = np.asarray(experiment.span)
        length = share * float(end - start)
        if isinstance(steps, Grid):
            shape = experiment.rows, experiment.form.order, int(steps.blocks), block_steps()
            knots = () if steps.knots is None else tuple(steps.knots[steps.knots < length])
            steps = grid_of(length, *shape, 0.0, knots)
        brief = changed(experiment, span=np.array([start, start + length]))
        yield changed(attempt, experiment=brief, steps=steps)


def _as_good(outcome: Outcome, reference: Outcome, rtol: float) -> bool:
    """Whether most trials are accepted, and their coefficients agree to this tolerance."""
    found, wanted = (
        x.recovery.coefficients.reshape(len(x.accepted), -1) for x in (outcome, reference)
    )
    agree = abs(found - wanted).max(axis=1) <= rtol * abs(wanted).max(axis=1)
    return bool(outcome.accepted.mean() >= _SHARE and agree.mean() > 0.5)


def _traits(experiment: ODEExperiment, keyed: Keyed) -> tuple[bool, float]:
    flow = experiment.flow(keyed[0])
    return Switches(flow).exist(), flow.precision


def _knots(experiment: ODEExperiment, keyed: Keyed) -> Array:
    span = experiment.span
    return Switches(experiment.flow(keyed[0])).within(span, _MOST_KNOTS) - span[0]


def _shared(knots: np.ndarray) -> Knots:
    """Those that all trials have, unless there are too many to step onto."""
    common = functools.reduce(np.intersect1d, knots)
    return tuple(common[np.isfinite(common)].tolist()) if np.isinf(knots[:, -1]).all() else ()


def _typical(sweeps: NumArray) -> float:
    return float(np.quantile(sweeps, 0.75, method="higher"))


def _fit(
    probe: Callable[[int, float], Outcome],
    experiment: ODEExperiment,
    tolerance: float,
    unit: int,
    least: int,
) -> tuple[int, float] | None:
    """The blocks of `unit` steps and the sweep that most of the pilot needs, if any will do."""
    order = experiment.scheme.order
    most, may_sweep = experiment.max_steps // unit, True
    blocks, sweep, before = -(-least // unit), 0.0, (0, math.inf, 0)
    while blocks <= most:
        _, _, defects, sweeps = probe(blocks, sweep)
        finite = np.isfinite(defects)
        defect = np.quantile(defects[finite], _SHARE) if finite.any() else math.inf
        last_blocks, last_defect, last_finite = before
        if may_sweep and defect < 1e-3:
            may_sweep, sweep = False, _typical(sweeps[finite])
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
        if (stalled and settled) or (blocks * unit >= _PATIENCE_STEPS and not finite.any()):
            return None
        before = blocks, defect, finite.sum()
        growth = (defect / tolerance) ** (1 / order) if defect < 1e-2 else 2.0
        blocks = math.ceil(blocks * np.clip(growth, 1.25, 2.0))
    return None


def with_samples(experiment: ODEExperiment, wavenumbers: NumArray) -> ODEExperiment:
    """With enough samples and sines for a typical one of these trajectories."""
    found = np.ravel(wavenumbers)
    wavenumber = np.median(found[np.isfinite(found)]) if np.isfinite(found).any() else 1.0
    needed = max(_SAMPLES_PER_WAVENUMBER * wavenumber, DEFAULT_SAMPLES - 1)
    samples = experiment.samples or 2 ** math.ceil(math.log2(needed)) + 1
    # Noise averages out only over the rows that hold signal, so a fast signal gets them all.
    # One count serves an octave, so that most changes of the span compile nothing.
    octave = math.ceil(math.log2(sines.reach_for(np.array([wavenumber])) - 0.5))
    rows = min(round(2 ** (octave - 0.5)), samples // 2, _MOST_NOISY_ROWS)
    count = experiment.test_functions or (rows if rows > experiment.rows else None)
    return changed(experiment, samples=samples, test_functions=count)
