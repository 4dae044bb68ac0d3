"""`identifiability`: what a mechanism's sensors can determine, before there are any data."""

from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import Array
from scipy.interpolate import CubicSpline

from jid.formula.dynamics import Dynamics
from jid.formula.expression import may_have_kinks
from jid.integrate.stepping import FLOOR, LANES, Control, Steps, march
from jid.models.mechanism import Mechanism
from jid.models.text import Json, wrapped
from jid.runtime.arrays import changed, norm, ratio
from jid.shooting.combinations import combinations
from jid.shooting.magnitudes import Magnitudes
from jid.shooting.conditions import number
from jid.shooting.rivals import on_host
from jid.solver.generic import Directions, generic_rank, resolved

_ROUNDS, _LEAST_SAMPLES = 4, 48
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
    model: Mechanism, *, key: Array | None = None, known: Mapping[str, float] | None = None
) -> Identifiability:
    """Say which parameters and starts the sensors determine, from almost every experiment.

    It needs no data: it draws values and inputs at random, and takes the rank of the sensors'
    sensitivities. Draws that blow up or are stiff count as far as they could be followed.

    Args:
        model: A `Mechanism`.
        key: A JAX random key for the draws; a fixed one by default.
        known: The values of any parameters and starts that are known.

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
    fixed = {name: number(v, name) for name, v in model.field.by_name(known, "known").items()}
    names = tuple(name for name in model.unknowns if name not in fixed)
    if not names:
        raise ValueError("Everything is known, so there is nothing to determine.")
    draws: list[_Draw] = []
    with on_host("identifiability", key) as random:
        likely = _magnitudes(model, fixed)
        for turn in range(_ROUNDS):
            draws += _draws(model, fixed, likely, random, turn)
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


def _magnitudes(model: Mechanism, fixed: Mapping[str, float]) -> Magnitudes:
    """At the rate of change that suits the known values best."""
    measured, unseen = dict.fromkeys(model.field.forcings, 1.0), np.zeros(len(model.observe))
    given = {name.removesuffix("(0)"): value for name, value in fixed.items()}
    found = (
        Magnitudes(model.field, measured | {"t": 1 / rate}, unseen, given, rate)
        for rate in np.geomspace(1e-9, 1e9, 13)
    )
    return min(found, key=lambda magnitudes: magnitudes.imbalance)


def _draws(
    model: Mechanism,
    fixed: Mapping[str, float],
    likely: Magnitudes,
    random: np.random.Generator,
    turn: int,
) -> list[_Draw]:
    """One batch. Each draw has its own duration and spread of values, since any may suit."""
    names, size = (*model.starts, *model.parameters), len(model.states)
    free = [names.index(name) for name in model.unknowns if name not in fixed]
    samples = max(_LEAST_SAMPLES, 3 * len(free) // len(model.observe))
    spreads = random.uniform(0.3, 1.0 + turn / 2, (LANES, 1))
    points = np.exp(spreads * random.normal(size=(LANES, len(names))) - 0.5)
    durations = np.geomspace(1.0, 30.0, LANES)[:, None]
    # Every other draw suits the known values and the constants, which may be far from one.
    points[1::2] *= likely.typical
    durations[1::2] /= likely.rate
    for name, value in fixed.items():
        points[:, names.index(name)] = value
    times = durations * np.linspace(0, 1, samples + 1) ** 2
    # An input holds a level for a few samples, and drifts, so that its slope counts too.
    levels = np.exp(random.normal(size=(LANES, samples, len(model.field.forcings), 2)) - 0.5)
    cubics = np.pad(levels[:, np.arange(samples) // 3], ((0, 0), (0, 0), (0, 0), (0, 2)))
    cubics[..., 1] /= durations[..., None]
    # Jumps would part a signal from its derivative, and so break ties that no real input does.
    for place, (name, lag) in enumerate(model.field.sources):
        if lag or name in model.field.differentiated_inputs:
            for lane, clock in enumerate(times[:, :-1]):
                spline = CubicSpline(clock[::4], random.uniform(0.5, 1.5, len(clock[::4])))
                cubics[lane, :, place] = np.transpose([spline(clock, k) for k in range(4)]) / [
                    1,
                    1,
                    2,
                    6,
                ]
    every = _with_states(model)
    blank = np.full((LANES, samples, len(every.outputs)), np.nan)
    steps = Steps(times[:, :-1], np.diff(times), cubics, blank)
    with np.errstate(all="ignore"):
        rough, fine = (
            march(
                every,
                steps,
                np.arange(LANES),
                points[:, :size],
                points[:, size:],
                Control(rtol, np.full(size, FLOOR * rtol), "accurate", 300.0, 8.0, substeps),
            ).sensors[..., 1:][..., free]
            * points[:, None, None, free]
            for rtol, substeps in ((_RTOL, 1), (_RTOL / _STRICTER, 2))
        )
    count, draws = len(model.observe), []
    for point, one, other in zip(points[:, free], fine, rough, strict=True):
        reached = np.isfinite(one + other).all(axis=(1, 2))
        if reached.sum() > 1:
            one, other = one[reached], other[reached]
            # A sensor's rounding is that of its largest size so far, however it has decayed since.
            sizes = np.maximum.accumulate(norm(one, axis=2))[..., None]
            one, other = ratio(one, sizes), ratio(other, sizes)
            G, rougher = (slopes[:, :count].reshape(-1, len(free)) for slopes in (one, other))
            draws.append(_Draw(point, resolved(G, G - rougher), one[:, count:]))
    return draws


def _with_states(model: Mechanism) -> Dynamics:
    """The dynamics with a further sensor on each state."""
    field = model.field
    return changed(field, outputs=(*field.outputs, *zip(field.states, field.entries, strict=True)))
