"""Trial runs before a search: they show the model's time scales, and how large its signals get."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.experiment_design.lanes import Lanes
from jid.experiment_design.rig.conventional import candidates
from jid.experiment_design.rig.limits import Limits
from jid.experiment_design.rig.merit import CRITERIA, Criterion
from jid.experiment_design.rig.plant import Linearised, Plant
from jid.experiment_design.rig.problem import Problem, Swept
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.scales import Modes, Scales
from jid.experiment_design.rig.space import Space
from jid.experiment_design.rig.subject import Subject
from jid.experiment_design.rig.waveforms import Levels, Multisine, Waveform
from jid.formula.dynamics import Dynamics
from jid.formula.expression import Call, nodes
from jid.runtime.arrays import changed, golden_fractions
from jid.runtime.devices import Devices

_POINTS, _PASSES, _BISECTIONS, _STEADY_LEVELS = 256, 3, 9, 15
# The scales are chosen again if the runs show a rate this many times as high.
_FASTER = 1.3
# If even a steady input fails, the model is taken to be this stiff against the duration.
_VERY_STIFF = 1e7


class Survey(NamedTuple):
    """`vectors` are the candidates, scaled towards the steady `base` to keep the limits.

    `spreads` say how far each sensor typically moves.
    """

    problem: Problem
    vectors: np.ndarray
    base: np.ndarray
    spreads: np.ndarray


def survey(
    subject: Subject, rig: Rig, limits: Limits, devices: Devices, random: np.random.Generator
) -> Survey:
    field, member = _floored(subject.field), subject.values[None]
    linearised, count = Lanes(Linearised(field), devices), len(field.states)
    switches = any(
        isinstance(node, Call) and node.function == "sign"
        for side in field.terms
        for term in side
        for node in nodes(term)
    )

    def problem_for(modes: Modes, speeds: np.ndarray) -> Problem:
        scales = Scales.of(rig, modes, any(own.low < own.high for own in limits.inputs), switches)
        return _problem(subject._replace(field=field), rig, limits, scales, speeds, devices)

    def observed(
        problem: Problem, vectors: np.ndarray, t: np.ndarray, states: np.ndarray
    ) -> tuple[Modes, np.ndarray]:
        """At some `t` and `states` for each of the `vectors`."""
        inputs = np.zeros((*t.shape, len(limits.inputs)))
        for place, table in enumerate(problem.space.tables(vectors)):
            at = (t / rig.duration * table.shape[1]).astype(int).clip(0, table.shape[1] - 1)
            inputs[..., place] = np.take_along_axis(table, at, axis=1)
        values = np.broadcast_to(member[:, count:], (t.size, member.size - count))
        rates, jacobians = linearised(
            (
                t.ravel(),
                states.reshape(t.size, -1),
                values,
                inputs.reshape(t.size, inputs.shape[-1]),
            )
        )
        # No two states get like speeds, which would cancel in a switch on their difference.
        speeds = np.nan_to_num(abs(rates), posinf=0.0).max(axis=0)
        return Modes.of(jacobians, rig.duration), speeds * (
            1 + golden_fractions(np.arange(count)) / 2
        )

    problem = problem_for(Modes(0.0, 0.0, 0.0), np.zeros(count))
    vectors = candidates(problem.space, problem.scales, random)
    starts = problem.space.starts(vectors)
    starts = np.where(np.isnan(starts), member[:, :count], starts)
    shape = len(vectors), _POINTS // len(vectors)
    # A root has no finite rate near zero, so a start counts only until runs have been seen.
    modes, speeds = observed(
        problem, vectors, rig.duration * random.random(shape), starts.repeat(shape[1], 0)
    )
    for _ in range(_PASSES):
        problem = problem_for(modes, speeds)
        if (base := _steadiest(problem, member)) is None:
            modes = modes._replace(stiffest=max(modes.stiffest, _VERY_STIFF / rig.duration))
            if problem.scales.stiff:
                break
            continue
        vectors = kept_within(
            problem, candidates(problem.space, problem.scales, random), base, member
        )
        swept = problem.sweep(vectors, member)
        at = np.searchsorted(swept.nodes, rig.duration * random.random(shape))
        states = np.take_along_axis(swept.course.states[:, 0], at[..., None], axis=1)
        found, speeds = observed(problem, vectors, swept.nodes[at], states)
        if np.all(found <= _FASTER * np.maximum(modes, 1 / rig.duration)):
            break
        modes = Modes(*np.maximum(modes, found))
    if base is None:
        raise RuntimeError(
            "The model cannot be run for this long, even with steady inputs: it blows up, or "
            "leaves the domain of its functions. Check the start and the duration."
        )
    problem = replace(
        problem, plant=changed(problem.plant, speeds=speeds), sizes=_sizes(swept, limits)
    )
    sensors = swept.course.sensors[:, 0]
    return Survey(problem, vectors, base, _typical(sensors.std(axis=1), abs(sensors).max(axis=1)))


def kept_within(
    problem: Problem, vectors: np.ndarray, base: np.ndarray, members: np.ndarray, finer: int = 1
) -> np.ndarray:
    """Each vector, scaled towards the `base` until its run keeps the limits, if any does."""
    space, shares = problem.space, np.ones(len(vectors))
    good, bad = 0 * shares, shares.copy()
    for _ in range(_BISECTIONS):
        if not (active := good < 0.98 * bad).any():
            break
        tried = space.towards(base, vectors[active], shares[active])
        allowed = problem.judge(tried, members, finer).allowed
        good[active] = np.where(allowed, shares[active], good[active])
        bad[active] = np.where(allowed, bad[active], shares[active])
        shares = np.where(good > 0, np.sqrt(good * bad), bad / 4)
    return space.towards(base, vectors, np.where(good > 0, good, bad))


def _steadiest(problem: Problem, member: np.ndarray) -> np.ndarray | None:
    """The steady inputs and the start nearest to the anchors that keep the limits best."""
    space, reach = problem.space, np.linspace(0, 1, _STEADY_LEVELS + 1)[:, None]
    count = len(space.waveforms) + len(space.half)
    signs = np.where(
        golden_fractions(np.outer(np.arange(len(reach)), 1 + np.arange(count))) < 0.5, -1, 1
    )
    shares = (reach * signs).T
    inputs = [
        own.steady(own.anchor + 2 * own.half * share)
        for own, share in zip(space.waveforms, shares, strict=False)
    ]
    vectors = space.within_limits(space.vectors(inputs, shares[len(inputs) :].T))
    judged = problem.judge(vectors, member)
    if not (ran := np.isfinite(judged.values)).any():
        return None
    passed = np.where(judged.allowed, 0.0, judged.excess.max(axis=(1, 2), initial=0.0))
    return np.asarray(vectors[np.lexsort([passed, ~ran])[0]])


def _problem(
    subject: Subject, rig: Rig, limits: Limits, scales: Scales, speeds: np.ndarray, devices: Devices
) -> Problem:
    """With unit noise and a plain criterion, until the runs have shown what they should be."""
    field, count = subject.field, subject.unknown.sum()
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
        Plant(field, seeds, noise, speeds, np.zeros(()), limits.expressions, scales.stiff),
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


def _floored(field: Dynamics) -> Dynamics:
    return changed(field, functions={"sqrt": _root, **field.functions})


def _root(x: Array) -> Array:
    """A fixed step may pass the moment at which a tank runs empty."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1.0)), 0.0)
