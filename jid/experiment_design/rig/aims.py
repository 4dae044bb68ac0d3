"""What a design is for: the quantities that matter, against the noise and the data in hand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jid.experiment_design.criteria import require_criterion
from jid.experiment_design.rig.experiment import RigExperiment
from jid.experiment_design.rig.information import Goal, Measure, slopes_of
from jid.experiment_design.rig.plant import Plant
from jid.experiment_design.rig.rig import Rig, spelt
from jid.experiment_design.rig.rounding import switches
from jid.experiment_design.rig.subject import SensorNoise, Subject, places_of
from jid.experiment_design.rig.survey import Survey
from jid.models.derived import expression_of
from jid.runtime.arrays import changed, norm, ratio
from jid.solver.nonlinear import Ties, separated

Aim = str | Callable[[dict[str, Array]], Array]

# The noise if its size is not known, and the share of the spread where a share of the reading ends.
_SMALL = 0.01
# A tie is pinned this many times as firmly as a run determines its parts.
_PINNED = 100.0
# An unknown whose effect is this small against another's has none.
_CANCELLED = 1e-12
# Past this relative change of the sensors for one of the unknowns, a run is taken as chaotic.
_CHAOTIC, _TAMED = 1e5, 10.0


class Aims(NamedTuple):
    """`gradients` are by the unknowns, and `units` as in `Findings`. `prior` is an information."""

    criterion: Measure
    names: tuple[str, ...]
    values: np.ndarray
    gradients: np.ndarray
    units: np.ndarray
    noise: SensorNoise
    prior: np.ndarray


def aims_of(
    subject: Subject, rig: Rig, aim: Aim | Sequence[Aim] | None, criterion: Measure, pooled: bool
) -> Aims:
    require_criterion(criterion)
    names, basis, units = subject.names, np.eye(len(subject.names)), subject.findings.units
    if aim is None:
        # Starts are of no interest after the run, but a classical criterion counts every unknown.
        reported = subject.unknown & subject.findings.estimated
        lasting = reported & (np.arange(len(names)) >= len(subject.field.states))
        chosen = lasting if criterion == "error" and lasting.any() else reported
        aim = [names[place] for place in np.flatnonzero(chosen)]
    found = []
    for each in [aim] if isinstance(aim, str) or callable(aim) else aim:
        if callable(each) or (subject.mechanistic and spelt(each) not in map(spelt, names)):
            value, gradient = _derived(subject, each)
            found.append((each.__name__ if callable(each) else each, value, gradient, abs(value)))
        else:
            places = places_of(each, names, "aim")
            found += [(names[k], subject.values[k], basis[k], units[k]) for k in places]
    if not found:
        raise ValueError("There is nothing to aim at: name a parameter that is not known.")
    labels, values, by_all, sizes = zip(*found, strict=True)
    gradients = np.array(by_all)[:, subject.unknown]
    for label, gradient in zip(labels, gradients, strict=True):
        if not (np.isfinite(gradient).all() and gradient.any()):
            raise ValueError(f"The aim {label} must change smoothly with some unknown.")
    scaled = gradients * np.where(units > 0, units, 1.0)[subject.unknown]
    independent = np.linalg.matrix_rank(scaled / norm(scaled, 1)[:, None]) == len(labels)
    if criterion in ("D", "condition") and not independent:
        raise ValueError(f"For the criterion {criterion}, no aim may follow from the others.")
    prior = subject.precision() if pooled else np.zeros((subject.unknown.sum(),) * 2)
    if np.isnan((noise := subject.noise(rig)).sizes).any() and pooled:
        raise ValueError("To weigh the next run against the data in hand, give the rig's noise.")
    return Aims(criterion, labels, np.array(values), gradients, np.nan_to_num(sizes), noise, prior)


def _derived(subject: Subject, aim: Aim) -> tuple[float, np.ndarray]:
    function = aim if callable(aim) else expression_of(aim, subject.names, subject.field.functions)

    def of(values: Array) -> Array:
        return function(dict(zip(subject.names, values, strict=True)))

    value, gradient = jax.jit(jax.value_and_grad(of))(subject.values)
    return float(value), np.asarray(gradient)


def aimed(survey: Survey, subject: Subject, aims: Aims) -> tuple[RigExperiment, Ties]:
    """The survey's experiment with its real noise and goal, and the ties of every run."""
    experiment, spreads, nodes = survey.experiment, survey.spreads, survey.experiment.grid.nodes
    noise, prior = aims.noise, aims.prior
    guessed = np.where(noise.proportional, _SMALL, _SMALL * spreads)
    sizes = np.where(np.isnan(noise.sizes), guessed, noise.sizes)
    share = np.where(noise.proportional, sizes, 0.0)
    constant = np.where(noise.proportional, _SMALL * sizes * spreads, sizes)
    plant = changed(experiment.plant, noise=np.array([constant, share]))
    weights = np.hypot(constant, share * spreads) / spreads / math.sqrt(len(nodes))

    def dense(plant: Plant) -> np.ndarray:
        """Each run's information from every sensor at every node; NaN if it fails.

        That shows what could be known at all, and the size at which each unknown matters.
        """
        swept = replace(experiment, plant=plant).sweep(survey.vectors, subject.values[None])
        rows = (swept.run.slopes * weights[:, None]).reshape(len(survey.vectors), -1, len(prior))
        totals = rows.mT @ rows
        return np.where(np.isfinite(totals).all(axis=(1, 2), keepdims=True), totals, np.nan)

    for _ in range(2):
        totals = dense(plant)
        effects = np.sqrt(np.nanmedian(np.linalg.diagonal(totals), axis=0))
        relative = effects * subject.findings.units[subject.unknown]
        if plant.fade or not relative.max() > _CHAOTIC:
            break
        plant = changed(plant, fade=np.asarray(2 * np.log(relative.max() / _TAMED) / nodes[-1]))
    # An effect that cancels leaves rounding error, which unit columns would take for information.
    felt = (relative == 0) | (relative > _CANCELLED * relative.max())
    plant = changed(plant, seeds=plant.seeds * felt)
    if switches(experiment.field) and (speeds := plant.stepper.speeds) is not None:
        # Rounding off has a scale of its own, which must not seem to settle a hidden state's.
        sharp = dense(changed(plant, stepper=changed(plant.stepper, speeds=0 * speeds)))
        seen = np.linalg.diagonal(sharp) > 0
        totals = np.where(seen[:, None] & seen[..., None], sharp, totals * np.eye(len(felt)))
    totals = np.nan_to_num(totals) * np.outer(felt, felt) + prior * np.mean(weights**2)
    # The run with the fewest ties, and then the strongest. Near a root's zero, a run may be strong
    # in one direction only.
    runs = [(separated(G)[1], norm(G)) for G in map(slopes_of, totals)]
    ties, strengths = min(runs, key=lambda run: (len(run[0].changes), np.log(run[0].scales).sum()))

    units = np.where(aims.units > 0, aims.units, norm(ratio(aims.gradients, effects), axis=1))
    units = np.where((units > 0) & (aims.criterion in ("error", "D", "condition")), units, 1.0)
    wanted = aims.gradients / units[:, None]
    if aims.criterion == "error":
        wanted /= math.sqrt(len(wanted))
    # Unknowns that no run separates are pinned, so that the search can serve the others.
    firmness = np.where(strengths > 0, strengths / weights.min(), 1e6 * norm(wanted) + 1)
    pins = _PINNED * firmness * ties.changes / ties.scales
    goal = Goal(aims.criterion, wanted, prior + pins.T @ pins)
    return replace(experiment, plant=plant, goal=goal, memory=noise.memory), ties
