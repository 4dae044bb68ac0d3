"""From the best vector of a search to a `Protocol`, and how it compares with conventional runs."""

import math
from collections.abc import Iterator

import numpy as np

from jid.experiment_design.rig.aims import Aims
from jid.experiment_design.rig.conventional import KINDS, OTHER, SWEPT
from jid.experiment_design.rig.grid import nearest
from jid.experiment_design.rig.problem import Problem
from jid.experiment_design.rig.protocol import Protocol
from jid.experiment_design.rig.retreat import kept_within
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.scales import FLEETING
from jid.experiment_design.rig.stages import FINER, Found, best_of
from jid.experiment_design.rig.subject import Subject
from jid.experiment_design.rig.ties import standard_errors

# A rival that comes this close on the search's steps is judged on the design's finer ones.
_CLOSE = 0.2
# A run with this many times the design's error has no information but the ridge's.
_HOPELESS = 1e4


def compared(
    problem: Problem, best: Found, rivals: np.ndarray, base: np.ndarray, members: np.ndarray
) -> tuple[Found, dict[str, float]]:
    """The best of a design and its rivals, and the error of each kind of rival over that."""
    space, kinds, rivals = problem.space, KINDS[KINDS != OTHER], rivals[KINDS != OTHER]
    values = problem.judge(rivals, members).values
    values[~problem.judge(rivals, members[:1]).allowed] = np.inf
    if (close := values < (best.value + _CLOSE if best.allowed else np.inf)).any():
        checked = kept_within(problem, rivals[close], base, members, FINER)
        judged = problem.judge(vectors := np.vstack([best.vector, checked]), members, FINER)
        best = best_of(vectors, judged)
        values[close] = np.where(judged.allowed, judged.values, np.inf)[1:]
    ratios = np.exp(values - best.value)
    ratios[ratios > _HOPELESS] = np.inf
    if space.driven:
        # An engineer chooses a band or a kind of step, but takes random phases as they come.
        return best, {
            kind: float(np.median(ratios[kinds == kind].reshape(len(SWEPT), -1), axis=1).min())
            for kind in dict.fromkeys(kinds.tolist())
        }
    free = {"a random start": space.start, "even times": space.timing}
    name = " with ".join(name for name, own in free.items() if space.units[own].any())
    return best, {name: float(np.median(ratios))} if name else {}


def protocol_of(
    problem: Problem,
    best: Found,
    subject: Subject,
    rig: Rig,
    aims: Aims,
    ties: np.ndarray,
    noise_known: bool,
    comparison: dict[str, float],
    notes: list[str],
) -> Protocol:
    space, samples, field = problem.space, problem.scales.times, subject.field
    # The table must hold each change of level, or playing it would be another run.
    switches = [own.switches for own in space.waveforms]
    changes = np.unique(np.concatenate([samples[:0], *switches]))
    between = ~np.isclose(changes, samples[nearest(samples, changes)], 1e-9, 0)
    vectors, waveforms = best.vector[None], dict(zip(field.forcings, space.waveforms, strict=True))
    chosen = space.times(vectors)[0][0]
    times = np.unique(np.r_[samples, changes[between & (changes < samples[-1])], chosen])
    swept = problem.sweep(vectors, subject.values[None], FINER)
    # Only a chosen time may fall between two nodes.
    at = np.where(np.isin(times, chosen), times, swept.nodes[nearest(swept.nodes, times)])
    states, sensors = (
        np.array([np.interp(at, swept.nodes, series) for series in own[0, 0].T])
        for own in swept.course[:2]
    )
    tables = zip(waveforms.items(), space.tables(vectors, dense=True), strict=True)
    applied = {name: waveform.at(table[0], times) for (name, waveform), table in tables}
    predicted = dict(zip([*field.states, *field.sensors], [*states, *sensors], strict=True))
    for name in predicted.keys() & rig.limits.keys() - applied.keys():
        # Where it rests on a limit, the steps' error may have put it just beyond.
        predicted[name] = predicted[name].clip(*rig.limits[name])
    certificate, errors = standard_errors(aims.rows, best.information, ties)
    if tied := [name for name, error in zip(aims.names, errors, strict=True) if error == math.inf]:
        notes = [*notes, f"This run cannot determine {', '.join(tied)}. It serves the rest."]
    low, high = (problem.scales.harmonics[end] / float(times[-1]) for end in (0, -1))
    return Protocol(
        inputs={
            name: waveform.signal(best.vector[own])
            for (name, waveform), own in zip(waveforms.items(), space.inputs, strict=True)
        },
        start=dict(zip(field.states, states[:, 0].tolist(), strict=True)),
        sample_times=chosen if chosen.size else samples,
        sensors=tuple(np.array(field.sensors)[best.vector[space.sensors] > 0].tolist()),
        run={"t": times, **applied, **predicted} | applied,
        band=None if all(own.bounded for own in space.waveforms) else (low, high),
        values=dict(zip(aims.names, aims.values.tolist(), strict=True)),
        standard_errors=dict(zip(aims.names, errors.tolist(), strict=True))
        if noise_known
        else None,
        value=best.value,
        comparison=comparison,
        certificate=certificate,
        notes=(*notes, *_cautions(problem, rig, low, high)),
    )


def _cautions(problem: Problem, rig: Rig, low: float, high: float) -> Iterator[str]:
    modes, duration = problem.scales.modes, problem.nodes[-1]
    ringing = modes.oscillation / (2 * math.pi)
    if problem.space.driven and ringing * duration > 1 and not low / 1.1 < ringing < 1.1 * high:
        yield (
            f"The model rings near {ringing:.3g} cycles per unit of time, which these inputs do "
            "not reach."
        )
    if modes.stiffest * duration > FLEETING and not rig.sample_times:
        yield (
            "A mode of the model decays too fast for a run of this length to follow. A far "
            "shorter run would show it."
        )
    if problem.plant.fade:
        yield (
            "The run is chaotic or unstable, so a real one will part from it. The errors are "
            "rough, and the limits are sure for this trajectory only."
        )
