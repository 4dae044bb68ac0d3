"""A rig's limits, read against one model: those of its inputs, its start and its course."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.subject import Subject
from jid.experiment_design.rig.waveforms import Allowed
from jid.formula.dynamics import Dynamics
from jid.formula.expression import Derivative, Expression, Name, nodes
from jid.formula.parsing import Vocabulary, names_in, parse_term

_ENDLESS = (-math.inf, math.inf)


class Limits(NamedTuple):
    """`starts` is NaN where the model's own start stays. `ends` is `(2, limits)`."""

    inputs: tuple[Allowed, ...]
    starts: np.ndarray
    names: tuple[str, ...]
    expressions: tuple[Expression, ...]
    ends: np.ndarray

    @classmethod
    def of(cls, rig: Rig, subject: Subject) -> Self:
        field = subject.field
        for what, given, names in (
            ("start", rig.start, field.states),
            ("slew", rig.slew, field.forcings),
            ("rms", rig.rms, field.forcings),
        ):
            if stray := [name for name in given if name not in names]:
                raise ValueError(
                    f"{what} names {stray[0]!r}, which is not one of {_listed(names)}."
                )
        if rig.hold and (smooth := field.differentiated_inputs):
            raise ValueError(
                f"The model differentiates {min(smooth)}, so it cannot be held levels."
            )
        course = {n: ends for n, ends in rig.limits.items() if n not in field.forcings}
        if pinned := [name for name, (low, high) in course.items() if low == high]:
            raise ValueError(f"The limits of {pinned[0]} leave it no room. Did you mean its start?")
        pairs = zip(field.states, subject.values, strict=False)
        starts = np.array([_start(rig, label, value, field) for label, value in pairs])
        inputs = tuple(_allowed(rig, name) for name in field.forcings)
        return cls(inputs, starts, (), (), np.zeros((2, 0))).along(course, field)

    def along(self, course: Mapping[str, tuple[float, float]], field: Dynamics) -> Self:
        """With these limits along the whole run."""
        expressions = tuple(_expression(name, field) for name in course)
        ends = np.reshape(list(course.values()), (-1, 2)).T
        return self._replace(names=tuple(course), expressions=expressions, ends=ends)

    def unmet(self, excess: np.ndarray, sizes: np.ndarray) -> str:
        """Names the limits that a run passes by this `excess`, and how far it goes."""
        reached = self.ends + excess * sizes * [[-1], [1]]
        return " and ".join(
            f"{self.names[place]} at {('least', 'most')[side]} {self.ends[side, place]:g} "
            f"(the nearest reaches {reached[side, place]:.4g})"
            for place, side in np.argwhere(excess.T > 0)
        )


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names) or "the model's inputs: it has none"


def _allowed(rig: Rig, name: str) -> Allowed:
    slew, rms = (own.get(name, math.inf) for own in (rig.slew, rig.rms))
    allowed = Allowed(*rig.limits.get(name, _ENDLESS), slew, rms, rig.at_rest)
    if min(allowed.high - allowed.low, rms) == math.inf:
        raise ValueError(
            f"Say what the input {name} may be, with --limit {name}=LOW:HIGH or limits=."
        )
    if abs(allowed.rest) >= rms:
        raise ValueError(
            f"The limits of {name}, {allowed.low:g} to {allowed.high:g}, leave no room for an RMS "
            f"of {rms:g} at most."
        )
    return allowed


def _start(rig: Rig, label: str, own: float, field: Dynamics) -> tuple[float, float]:
    """Without its `own`, a variable starts anywhere in its limits, and a derivative at zero."""
    low, high = rig.limits.get(label, _ENDLESS)
    if label in rig.start:
        first, last = rig.start[label]
    elif not math.isnan(own):
        first = last = own
    elif label not in dict(field.orders):
        first = last = 0.0
    elif high - low < math.inf:
        first, last = low, high
    else:
        raise ValueError(
            f"Say where {label} starts, with --start {label}=VALUE or start=, or what it may be, "
            f"with --limit {label}=LOW:HIGH."
        )
    if last < low or first > high:
        raise ValueError(
            f"{label} starts at {first if first > high else last:g}, outside its limits of "
            f"{low:g} to {high:g}. Set its start, or widen them."
        )
    if label not in rig.start and not math.isnan(own):
        return math.nan, math.nan
    return max(first, low), min(last, high)


def _expression(name: str, field: Dynamics) -> Expression:
    orders, sensors = dict(field.orders), dict(getattr(field, "outputs", ()))
    if name in sensors:
        return sensors[name]
    variables = (*orders, *field.forcings, *getattr(field, "parameters", ()))
    if stray := [own for own in names_in(name) if own not in (*variables, "t", "pi")]:
        known = dict.fromkeys([*field.states, *field.forcings, *sensors])
        raise ValueError(f"A limit names {stray[0]!r}, which is not one of {', '.join(known)}.")
    expression = parse_term(name, Vocabulary(("t",), variables, tuple(field.functions)))
    for outer in (node for node in nodes(expression) if isinstance(node, Derivative)):
        order = sum(node.order for node in nodes(outer) if isinstance(node, Derivative))
        for inner in (node.name for node in nodes(outer) if isinstance(node, Name)):
            if inner in field.forcings:
                raise ValueError(f"To limit how fast {inner} changes, give its slew.")
            if order > orders.get(inner, order):
                raise ValueError(f"{name} is a higher derivative than the equations have.")
    return expression
