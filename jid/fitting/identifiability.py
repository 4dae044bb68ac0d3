"""`identifiability`: what a mechanism's sensors can determine, before there are any data."""

from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import Array
from scipy.interpolate import CubicSpline

from jid.formula.dynamics import Dynamics
from jid.formula.events import ROW
from jid.formula.expression import may_have_kinks
from jid.integrate.forcing import expanded
from jid.integrate.stepping import FLOOR, LANES, Control, Steps, march
from jid.models.mechanism import Mechanism
from jid.models.text import Json, wrapped
from jid.runtime.arrays import changed, norm, ratio
from jid.shooting.combinations import combinations
from jid.shooting.conditions import Arrangement, Conditions, PerRun, Stated, arranged
from jid.shooting.magnitudes import Magnitudes
from jid.shooting.rivals import on_host
from jid.shooting.schedule import Table, with_stores
from jid.solver.generic import Directions, generic_rank, resolved

_ROUNDS, _LEAST_SAMPLES = 4, 48
# A sensor that looks back is read this many times at most, each with a place for its past.
_KEPT = 48
# The second integration, against which the first shows its error, is this many times as strict.
_RTOL, _STRICTER = 1e-12, 30.0


class Identifiability(eqx.Module):
    """The result of `identifiability`. Print it for a report.

    Attributes:
        model: The mechanism.
        unknowns: Its parameters and starts, less those that are known.
        rank: How many independent functions of them the sensors determine.
        identifiable: Those that almost every experiment determines, locally.
        combinations: Products, ratios and sums of the others that it determines.
        sensors: For each state whose measurement would raise the rank, the rank that it gives.
        to_know: As few unknowns as would settle all the others, if they were known.
        decided: False where float64 cannot tell. The rank and `identifiable` may then be too small.
    """

    model: Mechanism
    unknowns: tuple[str, ...] = eqx.field(static=True)
    rank: int
    identifiable: tuple[str, ...] = eqx.field(static=True)
    combinations: tuple[str, ...] = eqx.field(static=True)
    sensors: dict[str, int]
    to_know: tuple[str, ...] = eqx.field(static=True)
    decided: bool

    def to_dict(self) -> Json:
        """Returns the attributes other than `model`, as plain JSON values."""
        facts = {name: value for name, value in vars(self).items() if name != "model"}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in facts.items()}

    def __str__(self) -> str:
        count, field = len(self.unknowns), self.model.field
        others = [name for name in self.unknowns if name not in self.identifiable]
        lists = {
            "Identifiable": self.identifiable or ["none"],
            "Not identifiable" if self.decided else "Not shown to be identifiable": others,
            "Of those, only these combinations were found to be determined": self.combinations,
        }
        lines = [f"Rank {self.rank} of {count} unknowns."]
        lines += [f"{title}: {', '.join(names)}." for title, names in lists.items() if names]
        if self.to_know:
            lines.append(f"Knowing {' and '.join(self.to_know)} would settle the rest.")
        if self.sensors:
            best = max(self.sensors.values())
            states = " or ".join(name for name, rank in self.sensors.items() if rank == best)
            gain = "settle everything" if best == count else f"raise the rank to {best}"
            lines.append(f"One more sensor, on {states}, would {gain}.")
        if not self.decided:
            lines.append(
                "float64 cannot tell whether the rank is higher: more may be identifiable."
            )
        if any(map(may_have_kinks, field.expressions)):
            lines.append("If a term switches, this holds only for runs that reach its branches.")
        lines.append("The answer is local: it does not rule out a few distant solutions.")
        return "\n".join([str(self.model), "", *(wrapped(line, "") for line in lines)])


class _Draw(NamedTuple):
    """Relative sensitivities at a random point: the sensors', and each state's."""

    point: np.ndarray
    directions: Directions
    states: np.ndarray


def identifiability(
    model: Mechanism,
    *,
    key: Array | None = None,
    known: Mapping[str, Stated] | None = None,
    per_run: PerRun = (),
) -> Identifiability:
    """Say which parameters and starts the sensors determine, from almost every experiment.

    It needs no data: it draws values and inputs at random, and takes the rank of the sensors'
    sensitivities. Draws that blow up or are stiff count as far as they could be followed.

    Args:
        model: A `Mechanism`.
        key: A JAX random key for the draws; a fixed one by default.
        known: As in `estimate`. Lists give several conditions, whose runs count together.
        per_run: As in `estimate`.

    Returns:
        An `Identifiability`.

    Example:
        >>> model = jid.Mechanism(["dt(x) = -a*x + b*y", "dt(y) = -c*y"], observe=["x"])
        >>> report = jid.identifiability(model)
        >>> report.rank, report.identifiable, report.combinations
        (4, ('a', 'c', 'x(0)'), ('b*y(0)',))
    """
    if not isinstance(model, Mechanism):
        raise TypeError("identifiability needs a jid.Mechanism.")
    runs = _conditions(model, known, per_run)
    names = runs.names
    if not names:
        raise ValueError("Everything is known, so there is nothing to determine.")
    draws: list[_Draw] = []
    with on_host("identifiability", key) as random:
        likely = _magnitudes(runs)
        for turn in range(_ROUNDS):
            draws += _draws(model, runs, likely, random, turn)
            rank = generic_rank([draw.directions for draw in draws], len(names))
            if rank.decided:
                break
    if not draws:
        raise RuntimeError("No run of this mechanism was finite: check it, and the known values.")

    best = [draws[place] for place in rank.witnesses]
    nulls = np.array([draw.directions.null(rank.rank) for draw in best])
    points = np.array([draw.point for draw in best])
    gains = {
        label: max(_seen(d.states[:, k], null) for d, null in zip(best, nulls, strict=True))
        for k, label in enumerate(model.states)
    }
    return Identifiability(
        model=model,
        unknowns=names,
        rank=rank.rank,
        identifiable=tuple(n for n, sure in zip(names, rank.determined, strict=True) if sure),
        combinations=tuple(combinations(names, points[:3], nulls[:3], rank.tolerance)),
        sensors={label: rank.rank + gain for label, gain in gains.items() if gain},
        to_know=tuple(names[place] for place in best[0].directions.pivots(rank.rank)),
        decided=rank.decided,
    )


def _seen(rows: np.ndarray, null: np.ndarray) -> int:
    """How many of the undetermined directions change these rows."""
    if not len(null):
        return 0
    return int(np.linalg.matrix_rank(rows @ null.T, tol=1e-6 * norm(rows.ravel())))


def _conditions(
    model: Mechanism, known: Mapping[str, Stated] | None, per_run: PerRun
) -> Arrangement:
    """For as many runs as the options have values, and with a further sensor on each state."""
    options = (x for each in (known, per_run) if isinstance(each, Mapping) for x in each.values())
    count = max(
        (
            len(x)
            for x in options
            if isinstance(x, list | tuple | np.ndarray) and np.ndim(np.asarray(x, object))
        ),
        default=1,
    )
    field = model.field
    # These rows leave room to look back over as many samples as any draw does.
    times = np.arange(_KEPT) * min((recall.lag for recall in field.recalls), default=1.0) / _KEPT
    table = Table(times, dict.fromkeys((*field.inputs, *field.sensors), np.zeros(())))
    table = table._replace(times=times + max((recall.lag for recall in field.recalls), default=0.0))
    found = arranged(field, [table] * count, Conditions(known, per_run, start_time=0.0))
    states = (*found.field.outputs, *zip(field.states, field.entries, strict=True))
    return found._replace(field=changed(found.field, outputs=states))


def _magnitudes(runs: Arrangement) -> Magnitudes:
    """At the rate of change that suits the known values best."""
    field, fixed = runs.field, runs.unknowns.fixed
    measured = dict.fromkeys((*field.forcings, *field.cues), 1.0)
    slots = (*field.states, *field.parameters)
    given = {slots[slot]: fixed[run, slot] for run, slot in np.argwhere(fixed)}
    found = (
        Magnitudes(field, measured | {"t": 1 / rate}, np.zeros(len(field.outputs)), given, rate)
        for rate in np.geomspace(1e-9, 1e9, 13)
    )
    return min(found, key=lambda magnitudes: magnitudes.imbalance)


def _draws(
    model: Mechanism, runs: Arrangement, likely: Magnitudes, random: np.random.Generator, turn: int
) -> list[_Draw]:
    """One batch. Each draw has its own duration and spread of values, since any may suit."""
    field, unknowns, count = runs.field, runs.unknowns, len(model.observe)
    size, slots = len(field.states), unknowns.first_uses[1]
    samples = max(_LEAST_SAMPLES, 3 * len(slots) // count // len(unknowns.places))
    samples = _KEPT if model.field.recalls else samples
    spreads = random.uniform(0.3, 1.0 + turn / 2, (LANES, 1))
    points = np.exp(spreads * random.normal(size=(LANES, len(slots))) - 0.5)
    durations = np.geomspace(1.0, 30.0, LANES)[:, None]
    # Every other draw suits the known values and the constants, which may be far from one.
    points[1::2] *= likely.typical[slots]
    durations[1::2] /= likely.rate
    found = []
    for values, places in zip(
        unknowns.of_runs(points).swapaxes(0, 1), unknowns.places, strict=True
    ):
        starts, values = np.hsplit(values, [size])
        steps = _steps(model.field, field, durations, samples, random)
        select = (places[:, None] == np.arange(len(slots))) * points[:, None, None]
        for rtol, substeps in ((_RTOL, 1), (_RTOL / _STRICTER, 2)):
            control = Control(rtol, np.full(size, FLOOR * rtol), "accurate", 300.0, 8.0, substeps)
            marched = march(field, steps, np.arange(LANES), starts, values, control)
            found.append(_at_readings(marched.sensors[..., 1:] @ select, steps, samples))
    draws = []
    for lane, point in enumerate(points):
        ones, others = [], []
        for rough, fine in zip(found[::2], found[1::2], strict=True):
            reached = np.isfinite(fine[lane] + rough[lane]).all(axis=(1, 2))
            # A sensor's rounding is that of its largest size so far, however it has decayed since.
            sizes = np.maximum.accumulate(norm(fine[lane, reached], axis=2))[..., None]
            ones.append(ratio(fine[lane, reached], sizes))
            others.append(ratio(rough[lane, reached], sizes))
        if min(map(len, ones)) > 1:
            one, other = np.concatenate(ones), np.concatenate(others)
            G, rougher = (slopes[:, :count].reshape(-1, len(slots)) for slopes in (one, other))
            draws.append(_Draw(point, resolved(G, G - rougher), one[:, count:]))
    return draws


def _at_readings(slopes: np.ndarray, steps: Steps, samples: int) -> np.ndarray:
    return slopes[~np.isnan(steps.observed[..., 0])].reshape(LANES, samples, *slopes.shape[2:])


def _steps(
    model: Dynamics,
    field: Dynamics,
    durations: np.ndarray,
    samples: int,
    random: np.random.Generator,
) -> Steps:
    times = durations * np.linspace(0, 1, samples + 1) ** 2
    # An input holds a level for a few samples, and drifts, so that its slope counts too.
    levels = np.exp(random.normal(size=(LANES, samples, len(field.forcings), 2)) - 0.5)
    cubics = np.pad(levels[:, np.arange(samples) // 3], ((0, 0), (0, 0), (0, 0), (0, 2)))
    cubics[..., 1] /= durations[..., None]
    # Jumps would part a signal from its derivative, and so break ties that no real input does.
    for place, (name, lag) in enumerate(field.sources):
        if lag or name in field.differentiated_inputs:
            for lane, clock in enumerate(times[:, :-1]):
                spline = CubicSpline(clock[::4], random.uniform(0.5, 1.5, len(clock[::4])))
                derivatives = np.transpose([spline(clock, k) for k in range(4)])
                cubics[lane, :, place] = derivatives / [1, 1, 2, 6]
    blank = np.zeros((LANES, samples, len(field.outputs)))
    steps = Steps(times[:, :-1], np.diff(times), cubics, blank)
    return _with_cues(model, field, steps) if field.cues else steps


def _with_cues(model: Dynamics, field: Dynamics, steps: Steps) -> Steps:
    """With the rows at which a sensor's past is stored, and then padding."""
    count, lanes = steps.times.shape[1] * (1 + len(model.recalls)), []
    for times, _, cubics, observed in zip(*steps, strict=True):
        table = Table(times, dict(zip(model.sensors, observed.T, strict=False)))
        for recall in model.recalls:
            table = with_stores(table, model, recall, explicit=True)
        rows = np.minimum(np.arange(count), len(table.times) - 1)
        real, clock = np.arange(count) == rows, table.times[rows]
        cues = np.nan_to_num([table.column(name)[rows] for name in field.cues])
        cues[field.cues.index(ROW)] = 1.0 + (rows == 0)
        latest = np.searchsorted(times, clock, "right") - 1
        forcings = expanded(cubics[latest], (clock - times[latest])[:, None])
        forcings = np.hstack([forcings, (cues * real).T[..., None] * [1, 0, 0, 0]])
        read = np.where(real, table.column(model.sensors[0])[rows], np.nan)[:, None] + observed[0]
        lanes.append((clock, np.diff(clock, append=clock[-1]), forcings, read))
    return Steps(*map(np.array, zip(*lanes, strict=True)))
