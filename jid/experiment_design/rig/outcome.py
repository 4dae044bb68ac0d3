"""From the best vector of a search to a `Protocol`, and how it compares with conventional runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jid.experiment_design.result import conclusion_of, history_of
from jid.experiment_design.rig.aims import Aims
from jid.experiment_design.rig.conventional import KINDS, OTHER, SWEPT
from jid.experiment_design.rig.experiment import RigExperiment
from jid.experiment_design.rig.grid import nearest
from jid.experiment_design.rig.information import information_of, standard_errors
from jid.experiment_design.rig.objective import FINER, RigObjective
from jid.experiment_design.rig.protocol import Protocol
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.scales import FLEETING
from jid.experiment_design.search import Judged, Search, kept_within
from jid.solver.nonlinear import Ties

# A run with this many times the design's error has no information but the ridge's.
_HOPELESS = 1e4


def compared(
    objective: RigObjective, best: Judged, rivals: np.ndarray
) -> tuple[Judged, dict[str, float]]:
    """The best of a design and its rivals, and the error of each kind of rival over that."""
    space, kinds, rivals = objective.space, KINDS[KINDS != OTHER], rivals[KINDS != OTHER]
    rough = replace(objective, exact=False)
    values = rough.judge(rivals).values
    if objective.limits.names:
        values[~replace(rough, members=rough.members[:1]).judge(rivals).allowed] = np.inf
    if (better := values < (best.values if best.allowed else np.inf)).any():
        checked = kept_within(objective, rivals[better])
        best, values[better] = best.best(checked), np.where(checked.allowed, checked.values, np.inf)
    ratios = np.exp(values - best.values)
    ratios[ratios > _HOPELESS] = np.inf
    if space.driven:
        # An engineer chooses a band or a kind of step, but takes random phases as they come.
        return best, {
            kind: float(np.median(ratios[kinds == kind].reshape(len(SWEPT), -1), axis=1).min())
            for kind in dict.fromkeys(kinds.tolist())
        }
    chosen = {"a random start": space.units[space.start].any(), "even times": space.readings}
    name = " with ".join(name for name, free in chosen.items() if free)
    return best, {name: float(np.median(ratios))} if name else {}


def protocol_of(
    experiment: RigExperiment,
    members: np.ndarray,
    best: Judged,
    rig: Rig,
    aims: Aims,
    ties: Ties,
    comparison: dict[str, float],
    search: Search,
    notes: Sequence[str],
) -> Protocol:
    space, field, samples = experiment.space, experiment.field, experiment.scales.times
    (vector,), (chosen,) = best.vectors, space.times(best.vectors)[0]
    grid = experiment.finer_grid(FINER, best.vectors)
    swept = experiment.sweep(best.vectors, members[:1], grid)
    # The table must hold each change of an input, or playing it would be another run.
    changes = np.unique(np.concatenate([chosen[:0], *(x.switches for x in space.waveforms)]))
    changes = grid.nodes if field.discrete else changes[changes < samples[-1]]
    between = ~np.isclose(changes, samples[nearest(samples, changes)], 1e-9, 0)
    times = np.unique(np.r_[samples, changes[between], chosen])
    inputs, applied, predicted = {}, {}, {}
    for name, waveform, entries in zip(field.inputs, space.waveforms, space.inputs, strict=True):
        inputs[name] = waveform.signal(vector[entries])
        applied[name] = waveform.at(vector[entries], times)
    courses = np.hstack([swept.run.states[0, 0], swept.run.sensors[0, 0]]).T
    for name, course in zip([*field.states, *field.sensors], courses, strict=True):
        # Where it rests on a limit, the steps' error may have put it just beyond.
        ends = rig.limits.get(name, (-math.inf, math.inf))
        predicted[name] = course[nearest(grid.nodes, times)].clip(*ends)

    moments = np.tensordot(vector[space.sensors], swept.moments[0, 0], 1)
    information = information_of(moments) + aims.prior
    certificate, errors = standard_errors(aims.gradients, information, ties)
    if tied := [name for name, error in zip(aims.names, errors, strict=True) if error == math.inf]:
        notes = [*notes, f"This run cannot determine {', '.join(tied)}. It serves the rest."]
    low, high = (experiment.scales.harmonics[end] / rig.duration for end in (0, -1))
    return Protocol(
        input=inputs,
        certificate=certificate,
        value=float(best.values[0]),
        comparison=comparison,
        history=history_of(search.history),
        predicted_error=None if np.isnan(aims.noise.sizes).any() else errors,
        dropped=int(np.isinf(search.history[0]).sum()),
        chaotic=bool(experiment.plant.fade),
        conclusion=conclusion_of(certificate),
        start=dict(zip(field.states, swept.run.states[0, 0, 0].tolist(), strict=True)),
        sample_times=chosen if chosen.size else samples,
        sensors=tuple(np.array(field.sensors)[vector[space.sensors] > 0].tolist()),
        run={"t": times, **applied, **predicted} | applied,
        band=None if all(waveform.bounded for waveform in space.waveforms) else (low, high),
        aims=aims.names,
        aim_values=aims.values,
        notes=(*notes, *_cautions(experiment, rig, low, high)),
    )


def _cautions(experiment: RigExperiment, rig: Rig, low: float, high: float) -> Iterator[str]:
    modes = experiment.scales.modes
    ringing = modes.oscillation / (2 * math.pi)
    reached = low / 1.1 < ringing < 1.1 * high
    if experiment.space.driven and ringing * rig.duration > 1 and not reached:
        yield (
            f"The model rings near {ringing:.3g} cycles per unit of time, which these inputs do "
            "not reach."
        )
    if modes.stiffest * rig.duration > FLEETING and not rig.sample_times:
        yield (
            "A mode of the model decays too fast for a run of this length to follow. A far "
            "shorter run would show it."
        )
    if experiment.plant.fade:
        yield (
            "The run is chaotic or unstable, so a real one will part from it. The errors are "
            "rough, and the limits are sure for this trajectory only."
        )
