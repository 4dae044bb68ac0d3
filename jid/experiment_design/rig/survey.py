"""Trial runs before a search: they show the model's time scales, and how large its signals get."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jid.experiment_design.lanes import Lanes
from jid.experiment_design.rig.conventional import candidates
from jid.experiment_design.rig.grid import nearest
from jid.experiment_design.rig.limits import Limits
from jid.experiment_design.rig.merit import CRITERIA, Criterion
from jid.experiment_design.rig.plant import Linearised, Plant, Point
from jid.experiment_design.rig.problem import Problem, Swept
from jid.experiment_design.rig.retreat import kept_within, steadiest
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.rounding import rounded_off, switches
from jid.experiment_design.rig.scales import Modes, Scales
from jid.experiment_design.rig.space import Space
from jid.experiment_design.rig.subject import Subject
from jid.experiment_design.rig.waveforms import Levels, Multisine, Waveform
from jid.formula.dynamics import Dynamics
from jid.runtime.arrays import changed, golden_fractions
from jid.runtime.devices import Devices

_POINTS_IN_A_RUN, _PASSES = 8, 3
# The scales are chosen again if the runs show a rate this many times as high.
_FASTER = 1.3
# If even a steady input fails, the model is taken to be this stiff against the duration.
_VERY_STIFF = 1e7
# Where runs blow up and nothing is limited, a state may go this far, against a gentle run's peak.
_ROOM = 8.0
# Steps pass the moment at which a state runs out by less than this share of its size.
_EMPTIED = 0.01
# A root needs this share of the rounding that a switch does.
_ROUNDED = 0.1


class Survey(NamedTuple):
    """`vectors` are the candidates, scaled towards the steady `base` to keep the `limits`.

    `spreads` say how far each sensor typically moves.
    """

    problem: Problem
    limits: Limits
    vectors: np.ndarray
    base: np.ndarray
    spreads: np.ndarray


def survey(
    subject: Subject, rig: Rig, limits: Limits, devices: Devices, random: np.random.Generator
) -> Survey:
    member, count = subject.values[None], len(subject.field.states)
    linearised = Lanes(Linearised(rounded_off(subject.field)), devices)
    problem_for = functools.partial(_problem, subject, rig, limits, devices)

    problem = problem_for(Modes(0.0, 0.0, 0.0), np.zeros(count))
    vectors = candidates(problem.space, problem.scales, random)
    starts = problem.space.starts(vectors)
    starts = np.where(np.isnan(starts), member[:, :count], starts)[:, None]
    times = rig.duration * random.random((len(vectors), _POINTS_IN_A_RUN))
    points = _points(problem, vectors, member, times, starts.repeat(_POINTS_IN_A_RUN, axis=1))
    modes, speeds = _paces(linearised(points), subject.field, rig.duration)
    for _ in range(_PASSES):
        problem = problem_for(modes, speeds)
        if (base := steadiest(problem, member)) is None:
            modes = modes._replace(stiffest=max(modes.stiffest, _VERY_STIFF / rig.duration))
            if problem.scales.stiff:
                break
            continue
        whole = candidates(problem.space, problem.scales, random)
        if (limits.ends == 0).any():
            problem = _lenient(
                problem, limits, linearised, _visited(problem, whole, member, times)[1]
            )
        vectors = kept_within(problem, whole, base, member)
        swept, points = _visited(problem, vectors, member, times)
        found, speeds = _paces(linearised(points), subject.field, rig.duration)
        if np.all(found <= _FASTER * np.maximum(modes, 1 / rig.duration)):
            break
        modes = Modes(*np.maximum(modes, found))
    if base is None:
        raise RuntimeError(
            "The model cannot be run for this long, even with steady inputs: it blows up, or "
            "leaves the domain of its functions. Check the start and the duration."
        )
    if not limits.names and not np.allclose(vectors, whole):
        # The brink of a blow-up tells most, but no rig or fit could follow a run there.
        gentler = problem.space.towards(base, vectors, np.full(len(vectors), 0.5))
        peaks = abs(problem.sweep(gentler, member).course.states[:, 0]).max(axis=1)
        reach = _ROOM * _typical(peaks)
        own = {name: (-far, far) for name, far in zip(subject.field.states, reach, strict=True)}
        return survey(subject, rig, limits.along(own, subject.field), devices, random)
    plant, sensors = changed(problem.plant, speeds=speeds), swept.course.sensors[:, 0]
    problem = replace(problem, plant=plant, sizes=_sizes(swept, limits))
    spreads = _typical(sensors.std(axis=1), abs(sensors).max(axis=1))
    return Survey(problem, limits, vectors, base, spreads)


def _visited(
    problem: Problem, vectors: np.ndarray, member: np.ndarray, times: np.ndarray
) -> tuple[Swept, Point]:
    """The vectors' runs, and their points at about these `times`."""
    swept = problem.sweep(vectors, member)
    at = nearest(swept.nodes, times)
    states = np.take_along_axis(swept.course.states[:, 0], at[..., None], axis=1)
    return swept, _points(problem, vectors, member, swept.nodes[at], states)


def _points(
    problem: Problem, vectors: np.ndarray, member: np.ndarray, times: np.ndarray, states: np.ndarray
) -> Point:
    count, size = times.size, states.shape[-1]
    inputs = np.zeros((count, len(problem.space.waveforms)))
    for place, table in enumerate(problem.space.tables(vectors)):
        at = np.rint(times / problem.nodes[-1] * (table.shape[1] - 1)).astype(int)
        own = np.take_along_axis(table, at, axis=1).ravel()
        inputs[:, place] = problem.space.waveforms[place].clipped(own)
    values = member[:, size:].repeat(count, axis=0)
    return Point(times.ravel(), states.reshape(count, size), values, inputs)


def _paces(linear: tuple[Any, Any], field: Dynamics, duration: float) -> tuple[Modes, np.ndarray]:
    """No two states get like speeds, which would cancel in a switch on their difference."""
    rates, jacobians = linear
    unlike = 1 + golden_fractions(np.arange(rates.shape[1])) / 2
    unlike *= 1.0 if switches(field) else _ROUNDED
    return Modes.of(jacobians, duration), unlike * np.nan_to_num(abs(rates), posinf=0).max(axis=0)


def _lenient(problem: Problem, limits: Limits, linearised: Lanes, points: Point) -> Problem:
    """A state that cannot fall below zero, such as a level, may do so by the steps' error."""
    ends, labels = problem.ends.copy(), problem.plant.field.states
    floors = [name for name, low in zip(limits.names, ends[0], strict=True) if low == 0]
    states = np.where(np.isin(labels, floors), np.maximum(points.state, 0.0), points.state)
    for name in set(floors) & set(labels):
        own = np.array(labels) == name
        rates = linearised(points._replace(state=np.where(own, 0.0, states)))[0][:, own]
        if not np.any(rates < 0):
            ends[0, limits.names.index(name)] = -_EMPTIED * _typical(abs(states[:, own]))[0]
    return replace(problem, ends=ends)


def _problem(
    subject: Subject, rig: Rig, limits: Limits, devices: Devices, modes: Modes, speeds: np.ndarray
) -> Problem:
    """With unit noise and a plain criterion, until the runs have shown what they should be."""
    field, count = subject.field, subject.unknown.sum()
    driven = any(own.low < own.high for own in limits.inputs)
    scales = Scales.of(rig, modes, driven, switches(field))
    tangents, seeds = np.split(np.eye(len(subject.names))[:, subject.unknown], [len(field.states)])
    waveforms: list[Waveform] = [
        Levels(own, rig.duration, rig.hold or rig.duration)
        if rig.hold or own.low == own.high
        else Multisine(own, rig.duration, scales.harmonics, not (rig.band and rig.band[0]))
        for own in limits.inputs
    ]
    sensors = len(field.sensors)
    noise = np.outer([1.0, 0.0], np.ones(sensors))
    return Problem(
        Plant(
            rounded_off(field), seeds, noise, speeds, np.zeros(()), limits.expressions, scales.stiff
        ),
        Criterion(CRITERIA["A"], np.eye(count), np.zeros((count, count))),
        Space(waveforms, limits.starts, scales.nodes([]), rig.sample_times or 0, sensors),
        scales,
        tangents,
        limits.ends,
        _typical(np.diff(limits.ends, axis=0), abs(limits.ends)),
        devices,
    )


def _sizes(swept: Swept, limits: Limits) -> np.ndarray:
    """A limit's unit is its range, unless that is far more than any run uses."""
    watched = swept.course.watched[:, 0, :, 0]
    used = np.fmax.reduce(np.ptp(watched, axis=1), keepdims=True)
    return _typical(np.minimum(np.diff(limits.ends, axis=0), 4 * used), abs(limits.ends))


def _typical(*choices: np.ndarray) -> np.ndarray:
    """For each column, the median of the first choice that has positive numbers, or else one."""
    found = np.ones(choices[0].shape[1])
    for choice in reversed(choices):
        for place, column in enumerate(choice.T):
            if (usable := column[(column > 0) & (column < math.inf)]).size:
                found[place] = np.median(usable)
    return found
