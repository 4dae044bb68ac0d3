"""Doses and other events, which change a state at an instant, with its sensitivities.

A change of the unknowns that delays an event by δτ lets the state move on for that long before it,
and takes as long off the motion after it. So the sensitivity gains (ȧ − f⁺) δτ, where a is the
state that the event assigns and f⁺ the field there.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jid.formula.dynamics import Dynamics, Forcings
from jid.formula.events import ROW
from jid.integrate.crossing import Extended, change_along


def acted(field: Dynamics, t: Array, state: Sequence[Array], forcings: Forcings) -> list[Array]:
    """The state after the actions of a row."""
    for action in field.actions:
        (trigger,) = field.evaluate([action.trigger], t, state, forcings)
        state = field.after(action, trigger * forcings[ROW](t) > 0, t, state, forcings)
    return list(state)


def turned(field: Dynamics, t: Array, state: Sequence[Array], forcings: Forcings) -> list[Array]:
    """For each event, 1 if its trigger has become true, −1 if it has become false, and else 0."""
    triggers = field.evaluate([event.trigger for event in field.events], t, state, forcings)
    pairs = zip(triggers, state[-len(triggers) :], strict=True)
    return [1.0 * (now > 0.5) - 1.0 * (before > 0.5) for now, before in pairs]


def fired(field: Dynamics, t: Array, state: Sequence[Array], forcings: Forcings) -> list[Array]:
    """The state after the first event that is due."""
    found, waiting, turns = list(state), jnp.array(True), turned(field, t, state, forcings)
    for latch, (event, turn) in enumerate(zip(field.events, turns, strict=True), -len(turns)):
        due = waiting & (turn > 0)
        found = field.after(event, due, t, found, forcings)
        found[latch] = jnp.where(due, 1.0, jnp.where(turn < 0, 0.0, found[latch]))
        waiting &= ~due
    return found


def after_events(
    extended: Callable[[Callable[..., list[Array]]], Extended],
    delay: Callable[[Array], Array],
    most: int,
    heeded: Array,
    t: Array,
    y: Array,
) -> Array:
    """`delay(y)` is δτ for each column. One event may set off another, up to the `most` in all."""
    turns, fire, velocity = map(extended, (turned, fired, Dynamics.rates))

    def pending(y: Array) -> Array:
        return (turns(t, y[:, :1]) != 0).any()

    def all_fired(y: Array) -> Array:
        lapse = delay(y)

        def once(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            count, y = carry
            carried = change_along(fire, t, y[:, 0], 1.0, velocity(t, y[:, :1])[:, 0])
            after = fire(t, y)
            gain = (carried[:, None] - velocity(t, after[:, :1])) * lapse
            return count + 1, after + jnp.where(lapse != 0, gain, 0.0)

        start = jnp.zeros((), int), y
        return jax.lax.while_loop(lambda x: (x[0] < most) & pending(x[1]), once, start)[1]

    return jax.lax.cond(heeded & pending(y), all_fired, lambda y: y, y)
