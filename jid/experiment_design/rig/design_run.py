"""`design_run`: design the next run of a rig, for the likelihood fit that will follow it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jid.experiment_design.rig import conventional
from jid.experiment_design.rig.aims import (
    Aim,
    aimed,
    aims_of,
    noise_of,
    precision_of,
)
from jid.experiment_design.rig.choices import ranked_sensors
from jid.experiment_design.rig.limits import Limits
from jid.experiment_design.rig.outcome import compared, protocol_of
from jid.experiment_design.rig.problem import Problem
from jid.experiment_design.rig.protocol import Protocol
from jid.experiment_design.rig.retreat import kept_within
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.stages import STAGES, explore, settle
from jid.experiment_design.rig.subject import Subject, subject_of
from jid.experiment_design.rig.survey import survey
from jid.runtime.arrays import require_key, require_x64, whole_number
from jid.runtime.compiling import is_outermost
from jid.runtime.devices import Devices, one_blas_thread
from jid.runtime.progress import progress_bar

_SENSOR_SETS, _RETREATS = 4, 6


def design_run(
    model: Any,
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
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Protocol:
    """Design the run within a rig's limits after which `refine` or `estimate` will err least.

    The error is averaged over the models that the last fit allows, and the limits hold for each.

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
    require_x64()
    require_key(key)
    if not is_outermost():
        raise TypeError("design_run drives its own loop, so call it outside jit, vmap and grad.")
    if not isinstance(rig, Rig):
        raise TypeError("rig must be a jid.Rig, such as jid.Rig(10.0, {'u': (-1, 1)}).")
    starts = whole_number(starts, "starts", 1, 65_536)
    steps = whole_number(steps, "steps", 0, 1_000_000)
    subject = subject_of(model, rig, values, known, spread, formula)
    limits, noise = Limits.of(rig, subject), noise_of(subject, rig)
    aims = aims_of(subject, aim, criterion)
    prior = precision_of(subject) if pooled else np.zeros((subject.unknown.sum(),) * 2)
    if pooled and noise is None:
        raise ValueError("To weigh the next run against the data in hand, give the rig's noise.")
    _require_choices(subject, rig, limits, pooled)
    random = np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())

    with (
        progress_bar("Design", STAGES + 1, progress) as report,
        np.errstate(all="ignore"),
        one_blas_thread(),
    ):
        surveyed = survey(subject, rig, limits, Devices.chosen(devices), random)
        problem, ties = aimed(surveyed, subject, aims, criterion, noise, prior)
        masks = _sensor_sets(problem, surveyed.vectors, subject, rig)
        rivals, base, members = surveyed.vectors.copy(), surveyed.base, subject.members(random)
        rivals[:, problem.space.sensors] = masks[0]
        vectors = _first(problem, rivals, base, members[:1], starts, random)
        vectors[:, problem.space.sensors] = np.resize(masks, (starts, masks.shape[1]))
        members = _viable(problem, vectors[:1], members)
        report(1)
        vectors = explore(problem, vectors, members[:1], steps, random, lambda: report(1))
        best, notes = settle(problem, vectors, base, members, steps, lambda: report(1)), []
        if surveyed.limits is not limits:
            notes.append(
                "The model blows up under some of the inputs that are allowed, so the design keeps "
                "its states moderate. Give their limits to say how far they may go."
            )
        if not best.allowed and len(members) > 1:
            members = members[:1]
            best = settle(problem, vectors, base, members, steps, lambda: None)
            notes.append(
                "The limits hold for the model as given, but no run was found that keeps them for "
                "all that its uncertainty allows."
            )
        best, comparison = compared(problem, best, rivals, base, members)
        if not best.allowed:
            unmet = (
                surveyed.limits.unmet(best.excess, problem.sizes) if best.value < math.inf else ""
            )
            raise RuntimeError(
                f"No run was found that keeps {unmet or 'the model from blowing up'}. Widen the "
                "limits, or change the start or the duration."
            )
        report(1)
        best, stated = best._replace(information=best.information + prior), noise is not None
        return protocol_of(problem, best, subject, rig, aims, ties, stated, comparison, notes)


def _require_choices(subject: Subject, rig: Rig, limits: Limits, pooled: bool) -> None:
    ranges = [*((own.low, own.high) for own in limits.inputs), *limits.starts]
    if not (any(a < b for a, b in ranges) or rig.sample_times or isinstance(rig.sensors, int)):
        raise ValueError(
            "The start is fixed and the model has no input to vary: nothing is left to design but "
            "sample times or sensors."
        )
    read = rig.sensors or subject.field.sensors
    readings = (rig.sample_times or math.inf) * (read if isinstance(read, int) else len(read))
    if readings < subject.unknown.sum() and not pooled:
        names = ", ".join(np.array(subject.names)[subject.unknown])
        raise ValueError(
            f"{readings} reading(s) cannot determine {names}: allow more sample times."
        )


def _sensor_sets(problem: Problem, vectors: np.ndarray, subject: Subject, rig: Rig) -> np.ndarray:
    if isinstance(rig.sensors, int):
        information = problem.sweep(vectors, subject.values[None]).information[:, 0]
        return ranked_sensors(problem.criterion, information, rig.sensors)[:_SENSOR_SETS]
    return 1.0 * np.isin(subject.field.sensors, rig.sensors or subject.field.sensors)[None]


def _first(
    problem: Problem,
    rivals: np.ndarray,
    base: np.ndarray,
    member: np.ndarray,
    count: int,
    random: Any,
) -> np.ndarray:
    """Half of the starts are the best candidates, and half are any of the others."""
    batches = [rivals]
    while len(rivals) * len(batches) < count:
        batches.append(conventional.candidates(problem.space, problem.scales, random))
    vectors = np.vstack(
        [rivals, kept_within(problem, np.vstack(batches)[len(rivals) :], base, member)]
    )
    values = problem.judge(vectors, member).values
    order, half = np.argsort(values), -(-count // 2)
    random.shuffle(order[half : max(np.isfinite(values).sum(), half)])
    return np.asarray(vectors[order[:count]])


def _viable(problem: Problem, vector: np.ndarray, members: np.ndarray) -> np.ndarray:
    """A member that cannot even make a conventional run retreats towards the first."""
    for retreat in range(_RETREATS * (len(members) > 1)):
        failed = ~np.isfinite(problem.sweep(vector, members).information[0]).all(axis=(1, 2, 3))
        if not failed.any():
            break
        kept = 0.5 * (retreat < _RETREATS - 1)
        members = np.where(failed[:, None], members[0] + kept * (members - members[0]), members)
    return members
