"""From what `noise=` says of each sensor to the laws of a fit, and their deviations."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jid.formula.dynamics import Dynamics
from jid.formula.expression import Expression, Name, Number
from jid.formula.extension import expression_in
from jid.formula.statements import plain_names
from jid.formula.substitution import names_of
from jid.shooting.laws import Laws
from jid.shooting.schedule import Table
from jid.shooting.track import Track
from jid.shooting.unknowns import Unknowns
from jid.solver.noise import COUNTS, LAPLACE, NORMAL, READING, Noise


def with_expressions(
    stated: Mapping[str, Noise], field: Dynamics, names: Collection[str]
) -> dict[str, Noise]:
    """A bare name is an expression if it is one of these `names`, or if another uses it."""
    used = {*names, *plain_names(each.expression for each in stated.values())}
    used |= {*field.parameters, *field.inputs, *dict(field.definitions)}
    found = dict(stated)
    for name in stated.keys() & set(field.sensors):
        noise = stated[name]
        if noise.shared in used:
            found[name] = Noise(None, family=NORMAL, expression=noise.shared)
        elif noise.family == LAPLACE and not noise.expression:
            found[name] = Noise(None, noise.proportional, "", LAPLACE, f"scale_{name}")
    return found


def families_of(stated: Mapping[str, Noise], field: Dynamics) -> tuple[str, ...]:
    """A log-normal noise of no stated size needs none: it is constant in the logarithms."""
    noises = (stated.get(name, Noise(None)) for name in field.sensors)
    return tuple(x.family if x.expression or x.family == COUNTS else "" for x in noises)


def deviations_of(stated: Mapping[str, Noise], field: Dynamics) -> list[Expression]:
    """One for each sensor, or none if no sensor has a law."""
    if not any(families_of(stated, field)):
        return []
    return [
        expression_in(field, stated[name].expression, {READING: output})
        if name in stated and stated[name].expression
        else Number(1.0)
        for name, output in field.outputs
    ]


def require_deviations(deviations: Sequence[Expression], field: Dynamics, table: Table) -> None:
    for sensor, deviation in zip(field.sensors, deviations, strict=False):
        read, own = ~np.isnan(table.column(sensor)), (*field.states, *field.unknowns, *field.inputs)
        for name in (n for n in names_of([deviation]) if n in table.columns and n not in own):
            values = table.column(name)[read]
            if np.isnan(values).any() or (deviation == Name(name) and np.any(values <= 0)):
                raise ValueError(f"The column {name} needs a positive value beside each {sensor}.")


def laws_of(families: tuple[str, ...], field: Dynamics, unknowns: Unknowns) -> Laws | None:
    if not any(families):
        return None
    free = np.array(field.parameters)[(unknowns.places[:, len(field.states) :] >= 0).any(axis=0)]
    scales = set(free.tolist()) & set(noise_names(field))
    return Laws(families, tuple(scales.isdisjoint(names_of([x])) for x in field.deviations))


def noise_names(field: Dynamics) -> list[str]:
    """The parameters that appear in deviations alone."""
    others = set(names_of([*field.motion, *(part for _, part in field.outputs)]))
    others |= {str(lag) for _, lag in field.sources}
    return [n for n in names_of(field.deviations) if n in field.parameters and n not in others]


def require_possible(stated: Mapping[str, Noise], field: Dynamics, track: Track) -> None:
    for name, readings in zip(field.sensors, track.observed.T, strict=True):
        noise, values = stated.get(name, Noise(None)), readings[~np.isnan(readings)]
        if noise.family and noise.proportional and np.any(values <= 0):
            raise ValueError(
                f"Noise in logarithms needs positive readings, but {name} has {values.min():g}. "
                "Mark those as missing, or state a deviation such as 'sqrt(a^2 + (b*y)^2)'."
            )
        if noise.family == COUNTS and (
            np.any(values < 0) or np.any(abs(values.round() - values) > 1e-6)
        ):
            raise ValueError(f"Counts are whole numbers from zero up, and those of {name} are not.")
