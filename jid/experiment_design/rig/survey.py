"""Trial runs before a search: they show the model's time scales, and how large its signals get."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jid.experiment_design.lanes import Lanes
from jid.experiment_design.limits import Limits, typical
from jid.experiment_design.rig.allowances import Allowances, limited_expression
from jid.experiment_design.rig.conventional import candidates
from jid.experiment_design.rig.experiment import RigExperiment
from jid.experiment_design.rig.grid import nearest
from jid.experiment_design.rig.information import Goal
from jid.experiment_design.rig.objective import RigObjective
from jid.experiment_design.rig.plant import LocalRates, Plant, Trajectory
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.rounding import rounded_off, switches
from jid.experiment_design.rig.scales import ModeRates, Scales
from jid.experiment_design.rig.space import RunSpace
from jid.experiment_design.rig.subject import Subject
from jid.experiment_design.search import kept_within
from jid.integrate.fixed import ModelStepper
from jid.runtime.arrays import changed, golden_fractions
from jid.runtime.devices import Devices

_POINTS_IN_A_RUN, _PASSES, _STEADY_LEVELS = 8, 3, 16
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

# Times, and the states and the inputs at those.
Points = tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]


class Survey(NamedTuple):
    """`vectors` are the candidates, scaled towards the steady `base` to keep the limits.

    `spreads` say how far each sensor typically moves.
    """

    experiment: RigExperiment
    vectors: np.ndarray
    base: np.ndarray
    spreads: np.ndarray


def survey(
    subject: Subject,
    rig: Rig,
    allowances: Allowances,
    devices: Devices,
    random: np.random.Generator,
) -> Survey:
    member, limits, states = subject.values[None], allowances.course, subject.field.states
    field = rounded_off(subject.field).with_values(subject.values[len(states) :])
    watched = tuple(limited_expression(name, subject.field) for name in limits.names)
    local_rates, unknowns = Lanes(LocalRates(field), devices), subject.unknown.sum()

    def experiment_for(modes: ModeRates, speeds: np.ndarray | None) -> RigExperiment:
        """With unit noise and a plain goal, until the runs have shown what they should be."""
        scales = Scales.of(rig, subject.field, modes, allowances.driven)
        stepper = ModelStepper(field, "stiff" if scales.stiff else "classical", {}, speeds, watched)
        seeds, white = np.eye(len(subject.names))[:, subject.unknown], np.zeros(len(field.sensors))
        plant = Plant(stepper, seeds, np.array([white + 1, white]), np.zeros(()))
        goal = Goal("A", np.eye(unknowns), np.zeros((unknowns, unknowns)))
        space = RunSpace(rig, allowances, scales, len(field.sensors))
        return RigExperiment(plant, goal, space, scales, limits, white, devices)

    def paces(points: Points) -> tuple[ModeRates, np.ndarray | None]:
        """No two states get like speeds, which would cancel in a switch on their difference."""
        if field.discrete:
            return ModeRates(0.0, 0.0, 0.0), None
        rates, by_state, by_past = local_rates(points)
        unlike = 1 + golden_fractions(np.arange(len(states))) / 2
        unlike *= 1.0 if switches(subject.field) else _ROUNDED
        modes = ModeRates.of(by_state + 1j * by_past, rig.duration)
        return modes, unlike * np.nan_to_num(abs(rates), posinf=0).max(axis=0)

    experiment = experiment_for(ModeRates(0.0, 0.0, 0.0), None)
    vectors = candidates(experiment.space, experiment.scales, random)
    times = rig.duration * random.random((len(vectors), _POINTS_IN_A_RUN))
    modes, speeds = paces(_points(experiment, vectors, member, times, None))
    for _ in range(_PASSES):
        experiment = experiment_for(modes, speeds)
        if (base := _steadiest(experiment, member)) is None:
            modes = modes._replace(stiffest=max(modes.stiffest, _VERY_STIFF / rig.duration))
            if experiment.scales.stiff or field.discrete:
                break
            continue
        whole = candidates(experiment.space, experiment.scales, random)
        if (limits.ends[0] == 0).any() and not field.discrete:
            points = _points(experiment, whole, member, times, experiment.sweep(whole, member).run)
            experiment = replace(experiment, limits=_lenient(limits, states, local_rates, points))
        objective = RigObjective(experiment, member, base, random)
        vectors = kept_within(objective, whole).vectors
        run = experiment.sweep(vectors, member).run
        found, speeds = paces(_points(experiment, vectors, member, times, run))
        if np.all(found <= _FASTER * np.maximum(modes, 1 / rig.duration)):
            break
        modes = ModeRates(*np.maximum(modes, found))
    if base is None:
        raise RuntimeError(
            "The model cannot be run for this long, even with steady inputs: it blows up, or "
            "leaves the domain of its functions. Check the start and the duration."
        )
    if not limits.names and not np.allclose(vectors, whole):
        # The brink of a blow-up tells most, but no rig or fit could follow a run there.
        gentler = objective.towards_base(vectors, np.full(len(vectors), 0.5))
        reach = _ROOM * typical(abs(experiment.sweep(gentler, member).run.states[:, 0]).max(axis=1))
        moderate = Limits.of({name: (-far, far) for name, far in zip(states, reach, strict=True)})
        return survey(subject, rig, allowances._replace(course=moderate), devices, random)
    plant = changed(experiment.plant, stepper=changed(experiment.plant.stepper, speeds=speeds))
    limits = experiment.limits.sized(np.ptp(run.watched[:, 0, :, 0], axis=1))
    spreads = typical(run.sensors[:, 0].std(axis=1), abs(run.sensors[:, 0]).max(axis=1))
    return Survey(replace(experiment, plant=plant, limits=limits), vectors, base, spreads)


def _steadiest(experiment: RigExperiment, member: np.ndarray) -> np.ndarray | None:
    """The steady inputs and the start nearest to the anchors that keep the limits best."""
    space, inputs = experiment.space, len(experiment.space.waveforms)
    numbers = np.outer(1 + np.arange(inputs + len(space.half)), np.arange(_STEADY_LEVELS))
    shares = np.where(golden_fractions(numbers) < 0.5, -1, 1) * np.linspace(0, 1, _STEADY_LEVELS)
    levels = [
        waveform.steady(waveform.anchor + 2 * waveform.half * share)
        for waveform, share in zip(space.waveforms, shares[:inputs], strict=True)
    ]
    vectors = space.within_limits(space.vectors(levels, shares[inputs:].T))
    judged = experiment.judge(vectors, member, experiment.grid)
    ran = np.isfinite(judged.values)
    return judged._replace(values=np.where(ran, 0, np.inf)).best().vectors[0] if ran.any() else None


def _points(
    experiment: RigExperiment,
    vectors: np.ndarray,
    member: np.ndarray,
    times: np.ndarray,
    run: Trajectory | None,
) -> Points:
    """Those of the vectors at about these `times`. With no `run` yet, the states stay put."""
    grid, rows = experiment.grid, np.arange(len(vectors)).repeat(times.shape[1])
    trial = experiment.trial(vectors, member, grid, experiment.space.tables(vectors))[0]
    at = nearest(grid.nodes, times.ravel())
    states = trial.start[rows] if run is None else run.states[rows, 0, at]
    return grid.nodes[at], states, {name: x[rows, at, 0] for name, x in trial.inputs.items()}


def _lenient(limits: Limits, labels: tuple[str, ...], local_rates: Lanes, points: Points) -> Limits:
    """A state that cannot fall below zero, such as a level, may do so by the steps' error."""
    (times, states, inputs), ends = points, limits.ends.copy()
    floors = [name for name, low in zip(limits.names, ends[0], strict=True) if low == 0]
    states = np.where(np.isin(labels, floors), np.maximum(states, 0.0), states)
    for name in set(floors) & set(labels):
        column = np.array(labels) == name
        rates = local_rates((times, np.where(column, 0.0, states), inputs))[0]
        if not np.any(rates[:, column] < 0):
            ends[0, limits.names.index(name)] = -_EMPTIED * typical(states[:, column])[0]
    return changed(limits, ends=ends)
