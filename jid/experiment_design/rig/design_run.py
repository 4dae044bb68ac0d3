"""`design_run`: design the next run of a rig, for the likelihood fit that will follow it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from jid.experiment_design.rig.aims import Aim, aimed, aims_of
from jid.experiment_design.rig.allowances import Allowances
from jid.experiment_design.rig.conventional import candidates
from jid.experiment_design.rig.experiment import RigExperiment
from jid.experiment_design.rig.information import ranked_sensors
from jid.experiment_design.rig.objective import RigObjective
from jid.experiment_design.rig.outcome import compared, protocol_of
from jid.experiment_design.rig.protocol import Protocol
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.scales import on_steps
from jid.experiment_design.rig.subject import Subject, subject_of
from jid.experiment_design.rig.survey import survey
from jid.experiment_design.search import Search, checked_search, kept_within
from jid.models.estimate import Estimate
from jid.models.fit import Fit
from jid.models.mechanism import Mechanism
from jid.models.model import Model
from jid.runtime.devices import Devices, one_blas_thread
from jid.runtime.progress import progress_bar

_SENSOR_SETS = 4


def design_run(
    model: Model | Mechanism | Fit | Estimate,
    rig: Rig,
    *,
    key: Array,
    criterion: str | Callable[[Array], Array] = "error",
    aim: Aim | Sequence[Aim] | None = None,
    pooled: bool = False,
    values: Mapping[str, float] | None = None,
    known: Sequence[str] = (),
    spread: float = 0.0,
    formula: str | Sequence[str] | None = None,
    starts: int = 16,
    steps: int = 50,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> Protocol:
    """Design the run within a rig's limits after which `refine` or `estimate` will err least.

    This is the search of `design`, on the experiment, the inputs and the limits of the rig. The
    error is averaged over the models that the last fit allows, and the limits hold for each.

    Args:
        model: A `Model`, the result of `identify`, `refine` or `estimate`, or a `Mechanism`.
        rig: A `Rig`, which says what the run may do.
        key: A JAX random key.
        criterion: "error" is the RMS of the aims' relative errors. "D", "A" and "E" are the
            determinant, trace and largest eigenvalue of their covariance. A JAX function of that
            covariance should return the logarithm of an error.
        aim: What matters, by default every parameter: names, expressions of a mechanism's
            unknowns, or JAX functions of a dict of the unknowns.
        pooled: Whether the next fit will use the data of the last one too.
        values: For a `Mechanism`: a guess of each parameter, and of any start that is unknown.
        known: The names of unknowns that the next fit will be given.
        spread: A further uncertainty of each unknown, relative to its value.
        formula: For a `Model`: other terms that the next fit will have.
        starts, steps: How many designs are improved side by side, and the steps in each stage.
        devices: Where the starts run; by default on all devices of all hosts.
        progress: Whether to show progress; by default, in a terminal only.

    Returns:
        A `Protocol`, with the `inputs`, the `start` and the `sample_times`. Print it for a report.

    Example:
        >>> decay = jid.Mechanism("dt(x) = -k*x")  # Best read once, after one time constant
        >>> rig = jid.Rig(10.0, start={"x": 1.0}, sample_times=1)
        >>> best = jid.design_run(decay, rig, values={"k": 0.5}, key=jax.random.key(0))
        >>> best.sample_times.round(2).tolist()
        [2.0]
    """
    starts, steps, random = checked_search(starts, steps, key)
    if not isinstance(rig, Rig):
        raise TypeError("rig must be a jid.Rig, such as jid.Rig(10.0, {'u': (-1, 1)}).")
    if not 0 <= spread <= 1:
        raise ValueError(f"spread is a relative uncertainty from 0 to 1, not {spread!r}.")
    subject = subject_of(model, rig, values, known, formula)
    rig = on_steps(rig, subject.field)
    allowances = Allowances.of(rig, subject)
    _require_choices(subject, rig, allowances, pooled)
    aims = aims_of(subject, rig, aim, criterion, pooled)

    stages, notes = len(RigObjective.loose) + 1, list(subject.notes)
    with (
        progress_bar("Design", stages * steps, progress) as advance,
        np.errstate(all="ignore"),
        one_blas_thread(),
    ):
        surveyed = survey(subject, rig, allowances, Devices.chosen(devices), random)
        experiment, ties = aimed(surveyed, subject, aims)
        if experiment.limits.names != allowances.course.names:
            notes.append(
                "The model blows up under some of the inputs that are allowed, so the design keeps "
                "its states moderate. Give their limits to say how far they may go."
            )
        members, rivals = subject.members(spread, random), surveyed.vectors.copy()
        nominal = RigObjective(experiment, members[:1], surveyed.base, random)
        masks = _sensor_sets(nominal, rivals, rig)
        rivals[:, nominal.space.sensors] = masks[0]
        vectors = _first(nominal, rivals, starts)
        vectors[:, nominal.space.sensors] = np.resize(masks, (starts, masks.shape[1]))
        final = replace(nominal, members=_viable(experiment, vectors[:1], members), exact=True)

        search = Search(steps, random, advance)
        explored = search.explore(nominal, vectors)
        best = search.settle(final, explored)
        if not best.allowed and len(members) > 1:
            final = replace(nominal, exact=True)
            best = search.settle(final, explored)
            notes.append(
                "The limits hold for the model as given, but no run was found that keeps them for "
                "all that its uncertainty allows."
            )
        best, comparison = compared(final, best, rivals)
        if not best.allowed:
            unmet = final.limits.unmet(best.excess[0]) if best.values < math.inf else ""
            raise RuntimeError(
                f"No run was found that keeps {unmet or 'the model from blowing up'}. Widen the "
                "limits, or change the start or the duration."
            )
        return protocol_of(experiment, members, best, rig, aims, ties, comparison, search, notes)


def _require_choices(subject: Subject, rig: Rig, allowances: Allowances, pooled: bool) -> None:
    sensors, free_start = subject.field.sensors, np.any(np.diff(allowances.starts) > 0)
    read = rig.sensors or sensors
    if not (allowances.driven or free_start or rig.sample_times or isinstance(read, int)):
        raise ValueError(
            "The start is fixed and the model has no input to vary: nothing is left to design but "
            "sample times or sensors."
        )
    if isinstance(read, int) and read > len(sensors):
        raise ValueError(f"The design cannot choose {read} of {', '.join(sensors)}.")
    if isinstance(read, tuple) and (stray := [name for name in read if name not in sensors]):
        raise ValueError(f"{stray[0]!r} is no sensor; the sensors are {', '.join(sensors)}.")
    readings = (rig.sample_times or math.inf) * (read if isinstance(read, int) else len(read))
    if readings < subject.unknown.sum() and not pooled:
        names = ", ".join(np.array(subject.names)[subject.unknown])
        raise ValueError(
            f"{readings} reading(s) cannot determine {names}: allow more sample times."
        )


def _sensor_sets(nominal: RigObjective, vectors: np.ndarray, rig: Rig) -> np.ndarray:
    experiment, sensors = nominal.experiment, nominal.experiment.field.sensors
    if isinstance(rig.sensors, int):
        moments = experiment.sweep(vectors, nominal.members).moments[:, 0]
        return ranked_sensors(experiment.goal, moments, rig.sensors)[:_SENSOR_SETS]
    return np.isin(sensors, rig.sensors or sensors).astype(float)[None]


def _first(nominal: RigObjective, vectors: np.ndarray, count: int) -> np.ndarray:
    """Half of the starts are the best candidates, and half are any of the others."""
    while len(vectors) < count:
        more = candidates(nominal.space, nominal.experiment.scales, nominal.random)
        vectors = np.vstack([kept_within(nominal, more).vectors, vectors])
    values = nominal.judge(vectors).values
    order, half = np.argsort(values), -(-count // 2)
    nominal.random.shuffle(order[half : max(np.isfinite(values).sum(), half)])
    return np.asarray(vectors[order[:count]])


def _viable(experiment: RigExperiment, vector: np.ndarray, members: np.ndarray) -> np.ndarray:
    """A member that cannot even make a conventional run retreats towards the first."""
    for kept in (0.5, 0.5, 0.5, 0.0):
        states = experiment.sweep(vector, members).run.states[0, :, -1]
        if not (failed := ~np.isfinite(states).all(axis=1, keepdims=True)).any():
            break
        members = np.where(failed, members[0] + kept * (members - members[0]), members)
    return members
