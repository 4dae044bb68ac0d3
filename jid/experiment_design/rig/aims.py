"""What a design is for: the sensors' noise, the quantities that matter, and the data in hand."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jid.experiment_design.rig.merit import CRITERIA, Criterion, OwnMeasure
from jid.experiment_design.rig.problem import Problem
from jid.experiment_design.rig.rig import Noise, Rig, spelt
from jid.experiment_design.rig.rounding import switches
from jid.experiment_design.rig.subject import Subject, places_of
from jid.experiment_design.rig.survey import Survey
from jid.experiment_design.rig.ties import determined
from jid.models.derived import expression_of
from jid.runtime.arrays import changed, norm, ratio

Aim = str | Callable[[dict[str, Any]], Any]

# Against a sensor's spread: the noise if none is known, and where a share of the reading ends.
_SMALL = 0.01
# A tie is pinned this many times as firmly as a run determines its parts.
_PINNED = 100.0
# An unknown whose effect is this small against another's has none.
_CANCELLED = 1e-12
# Past this relative change of the sensors for one of the unknowns, a run is taken as chaotic.
_CHAOTIC, _TAMED = 1e5, 10.0


class Aims(NamedTuple):
    """`rows` are derivatives by the unknowns. `units` are as in `Subject`."""

    names: tuple[str, ...]
    values: np.ndarray
    rows: np.ndarray
    units: np.ndarray


def aims_of(subject: Subject, aim: Aim | Sequence[Aim] | None, criterion: Any) -> Aims:
    if not callable(criterion) and criterion not in CRITERIA:
        raise ValueError(f"criterion must be a function, or one of {', '.join(CRITERIA)}.")
    names, basis = subject.names, np.eye(len(subject.names))
    if aim is None:
        # Starts are of no interest after the run, but a classical criterion counts every unknown.
        lasting = subject.reported & (np.arange(len(names)) >= len(subject.field.states))
        chosen = lasting if criterion == "error" and lasting.any() else subject.reported
        aim = [name for name, own in zip(names, chosen, strict=True) if own]
    found = []
    for each in [aim] if isinstance(aim, str) or callable(aim) else aim:
        if callable(each) or (subject.signed and spelt(each) not in map(spelt, names)):
            value, row = _derived(subject, each)
            label = each.__name__ if callable(each) else each
            found.append((label, value, row, abs(value)))
        else:
            places = places_of(each, names, "aim")
            found += [(names[k], subject.values[k], basis[k], subject.units[k]) for k in places]
    if not found:
        raise ValueError("There is nothing to aim at: name a parameter that is not known.")
    labels, values, rows, units = zip(*found, strict=True)
    aims = Aims(labels, np.array(values), np.array(rows)[:, subject.unknown], np.array(units))
    for label, row in zip(labels, aims.rows, strict=True):
        if not (np.isfinite(row).all() and row.any()):
            raise ValueError(f"The aim {label} must change smoothly with some unknown.")
    scaled = aims.rows * np.where(subject.units > 0, subject.units, 1.0)[subject.unknown]
    if criterion in ("D", "condition") and np.linalg.matrix_rank(
        scaled / norm(scaled, 1)[:, None]
    ) < len(labels):
        raise ValueError(f"For the criterion {criterion}, no aim may follow from the others.")
    return aims._replace(units=np.nan_to_num(aims.units))


def _derived(subject: Subject, aim: Aim) -> tuple[float, np.ndarray]:
    function = aim if callable(aim) else expression_of(aim, subject.names, subject.field.functions)

    def of(values: Any) -> Any:
        return function(dict(zip(subject.names, values, strict=True)))

    value, row = jax.jit(jax.value_and_grad(of))(subject.values)
    return float(value), np.asarray(row)


def noise_of(subject: Subject, rig: Rig) -> list[Noise] | None:
    """That of each sensor, unless it is not known. One that is not read gets any."""
    sensors = subject.field.sensors
    given = dict.fromkeys(sensors, rig.noise) if isinstance(rig.noise, Noise) else rig.noise or {}
    read = rig.sensors if isinstance(rig.sensors, tuple) else sensors
    if stray := [name for name in (*given, *read) if name not in sensors]:
        raise ValueError(f"{stray[0]!r} is no sensor; the sensors are {', '.join(sensors)}.")
    if isinstance(rig.sensors, int) and rig.sensors > len(sensors):
        raise ValueError(f"The design cannot choose {rig.sensors} of {', '.join(sensors)}.")
    if not (levels := subject.noise | given):
        return None
    if missing := [name for name in read if name not in levels]:
        raise ValueError(f"The noise of {missing[0]} is needed too, to weigh the sensors.")
    return [levels.get(name, Noise(1.0, 0.0)) for name in sensors]


def precision_of(subject: Subject) -> np.ndarray:
    """The information about the unknowns in the data that the model was fitted to."""
    if subject.covariance is None:
        raise ValueError("pooled needs a fit with a covariance, and the terms that it has.")
    variances, precision = np.diag(subject.covariance), np.zeros_like(subject.covariance)
    told = (variances > 0) & (variances < math.inf)
    units = np.sqrt(np.outer(variances[told], variances[told]))
    inverse = np.linalg.pinv(subject.covariance[np.ix_(told, told)] / units, hermitian=True)
    precision[np.ix_(told, told)] = inverse / units
    return precision[np.ix_(subject.unknown, subject.unknown)]


def aimed(
    survey: Survey,
    subject: Subject,
    aims: Aims,
    criterion: Any,
    noise: list[Noise] | None,
    prior: np.ndarray,
) -> tuple[Problem, np.ndarray]:
    """The survey's problem with its real noise and criterion, and the ties of every run."""
    problem, spreads, member = survey.problem, survey.spreads, subject.values[None]
    constant, share = np.array(noise).T if noise else (_SMALL * spreads, 0 * spreads)
    levels = np.array([np.hypot(constant, _SMALL * share * spreads), share])
    problem = replace(problem, plant=changed(problem.plant, noise=levels))
    # Dense samples show what could be known at all, and the size at which each unknown matters.
    weights = np.hypot(levels[0], share * spreads) / spreads / math.sqrt(len(problem.nodes))
    dense = functools.partial(_dense, survey.vectors, member, weights)
    totals = dense(problem)
    effects = np.sqrt(np.nanmedian(np.linalg.diagonal(totals), axis=0))
    relative = effects * subject.units[subject.unknown]
    if relative.max() > _CHAOTIC and not problem.plant.fade:
        fade = np.asarray(2 * math.log(relative.max() / _TAMED) / problem.nodes[-1])
        faded = replace(problem, plant=changed(problem.plant, fade=fade))
        return aimed(survey._replace(problem=faded), subject, aims, criterion, noise, prior)
    # An effect that cancels leaves rounding error, which unit columns would take for information.
    felt = (relative == 0) | (relative > _CANCELLED * relative.max())
    plant = changed(problem.plant, seeds=problem.plant.seeds * felt)
    problem = replace(problem, plant=plant, tangents=problem.tangents * felt)

    units = np.where(aims.units > 0, aims.units, norm(ratio(aims.rows, effects), axis=1))
    units = np.where((units > 0) & (criterion in ("error", "D", "condition")), units, 1.0)
    wanted = aims.rows / units[:, None]
    if switches(problem.plant.field):
        # Rounding off has a scale of its own, which must not seem to settle a hidden state's.
        sharp = dense(replace(problem, plant=changed(plant, speeds=0 * plant.speeds)))
        seen = np.linalg.diagonal(sharp) > 0
        totals = np.where(seen[:, None] & seen[..., None], sharp, totals * np.eye(len(felt)))
    totals = np.nan_to_num(totals) * np.outer(felt, felt) + prior * np.mean(weights**2)
    fullest = totals[np.argmin(changed(problem.criterion, measure=CRITERIA["D"])(totals))]
    ties, sizes = determined(fullest)[1], np.sqrt(np.diag(fullest))
    # Unknowns that no run separates are pinned, so that the search can serve the others.
    firm = _PINNED * np.where(sizes > 0, sizes / weights.min(), 1e6 * abs(wanted).max(axis=0) + 1)
    measure = OwnMeasure(criterion) if callable(criterion) else CRITERIA[criterion]
    final = Criterion(measure, wanted, prior + (ties * firm).T @ (ties * firm))
    return replace(problem, criterion=final), ties / np.where(sizes > 0, sizes, 1.0)


def _dense(vectors: np.ndarray, member: np.ndarray, weights: np.ndarray, problem: Problem) -> Any:
    """Each run's information from every sensor at every node; NaN if it fails."""
    slopes = problem.sweep(vectors, member, slopes=True).course.slopes[:, 0]
    rows = (slopes * weights[:, None]).reshape(len(slopes), -1, slopes.shape[-1])
    totals = rows.mT @ rows
    return np.where(np.isfinite(totals).all(axis=(1, 2), keepdims=True), totals, np.nan)
