"""A rig's limits, read against one model: those of its inputs, its start and its course."""

import math
from typing import NamedTuple, Self

import numpy as np

from jid.experiment_design.limits import Limits
from jid.experiment_design.rig.rig import Rig
from jid.experiment_design.rig.subject import Subject
from jid.experiment_design.rig.waveforms import Allowed
from jid.formula.dynamics import Dynamics
from jid.formula.expression import Derivative, Expression, Name, nodes
from jid.formula.parsing import Vocabulary, names_in, parse_term
from jid.shooting.conditions import Range

_ENDLESS = (-math.inf, math.inf)


class Allowances(NamedTuple):
    """`starts` is `(states, 2)`, and NaN where the model's own start stays."""

    inputs: tuple[Allowed, ...]
    starts: np.ndarray
    course: Limits

    @classmethod
    def of(cls, rig: Rig, subject: Subject) -> Self:
        field = subject.field
        for what, given, names in (
            ("start", rig.start, field.states),
            ("slew", rig.slew, field.inputs),
            ("rms", rig.rms, field.inputs),
        ):
            if stray := [name for name in given if name not in names]:
                listed = ", ".join(names) or "the model's inputs: it has none"
                raise ValueError(f"{what} names {stray[0]!r}, which is not one of {listed}.")
        if rig.hold and (smooth := field.differentiated_inputs & set(field.inputs)):
            raise ValueError(
                f"The model differentiates {min(smooth)}, so it cannot be held levels."
            )
        course = Limits.of({n: ends for n, ends in rig.limits.items() if n not in field.inputs})
        pairs = zip(field.states, subject.values, strict=False)
        starts = np.array([_start(rig, label, value, field) for label, value in pairs])
        return cls(tuple(_allowed(rig, name) for name in field.inputs), starts, course)

    @property
    def driven(self) -> bool:
        """Whether some input may vary."""
        return any(allowed.low < allowed.high for allowed in self.inputs)


def limited_expression(name: str, field: Dynamics) -> Expression:
    orders, sensors = dict(field.orders), dict(field.outputs)
    if name in sensors:
        return sensors[name]
    inputs = [input for input in field.inputs if input in field.forcings]
    variables = (*orders, *inputs, *field.parameters)
    if stray := [word for word in names_in(name) if word not in (*variables, "t", "pi")]:
        known = dict.fromkeys([*field.states, *inputs, *sensors])
        raise ValueError(f"A limit names {stray[0]!r}, which is not one of {', '.join(known)}.")
    expression = parse_term(name, Vocabulary(("t",), variables, tuple(field.functions)))
    for outer in (node for node in nodes(expression) if isinstance(node, Derivative)):
        order = sum(node.order for node in nodes(outer) if isinstance(node, Derivative))
        for inner in (node.name for node in nodes(outer) if isinstance(node, Name)):
            if inner in inputs:
                raise ValueError(f"To limit how fast {inner} changes, give its slew.")
            if field.discrete or order > orders.get(inner, order):
                raise ValueError(f"{name} is a higher derivative than the equations have.")
    return expression


def _allowed(rig: Rig, name: str) -> Allowed:
    slew, rms = rig.slew.get(name, math.inf), rig.rms.get(name, math.inf)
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


def _start(rig: Rig, label: str, fitted: float, field: Dynamics) -> Range:
    """With none `fitted`, a variable starts anywhere in its limits, and a derivative at zero."""
    low, high = rig.limits.get(label, _ENDLESS)
    if label in rig.start:
        first, last = rig.start[label]
    elif not math.isnan(fitted):
        first = last = fitted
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
    if label not in rig.start and not math.isnan(fitted):
        return math.nan, math.nan
    return max(first, low), min(last, high)
