"""A loop of unknown length that is as fast as `lax.while_loop`, and has every derivative.

Reverse mode runs it once more, noting where each turn began, and then takes the turns backwards.
The memory for that is set by the limit on the turns, and grows only as its square root.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr
from jaxtyping import PyTree

from jid.runtime.meshes import local_type
from jid.runtime.programs import Places, Program
from jid.runtime.vector.primitive import run

State = TypeVar("State")
Leaves = list[Array]
# By their places among a loop's arrays.
Cotangents = dict[int, Array]

# Up to this many turns are noted at once. A longer loop is reversed in laps of that length.
_LAP = 1_024


class Stages(NamedTuple, Generic[State]):
    """While `going`: `step` while `unfinished`, and then `close`.

    That returns the next state, the number of a row, and arrays to add to that row of the totals.
    Under `vmap` the whole batch takes each turn, so a `step` must leave a finished state as it is,
    and the row must be the same for all.
    """

    going: Callable[[State], Array]
    unfinished: Callable[[State], Array]
    step: Callable[[State], State]
    close: Callable[[State], tuple[State, Array, Leaves]]


def run_stages(stages: Stages[State], start: State, rows: int, most: int) -> tuple[State, Leaves]:
    """The last state and the totals. Past `most` steps and closings, a gradient is NaN."""
    leaves, structure = jax.tree.flatten(start)
    leaves = [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]

    def traced(function: Callable[[State], PyTree]) -> ClosedJaxpr:
        return jax.make_jaxpr(
            lambda *state: jax.tree.leaves(function(jax.tree.unflatten(structure, state)))
        )(*leaves)

    closed = list(map(traced, stages))
    constants = list({id(array): array for part in closed for array in part.consts}.values())
    places = {id(array): place for place, array in enumerate(constants)}
    parts = [(part.jaxpr, [places[id(array)] for array in part.consts]) for part in closed]
    added = closed[-1].out_avals[len(leaves) + 1 :]
    totals = [jax.core.ShapedArray((rows, *aval.shape), aval.dtype) for aval in added]
    loop = _Loop(parts, len(constants), totals, most)
    inputs = list(map(local_type, [*constants, *leaves]))
    program = Program(
        loop.run, loop.smooth, inputs, [*inputs[len(constants) :], *totals], loop.pull
    )
    found = run(program, [*constants, *leaves])
    return jax.tree.unflatten(structure, found[: len(leaves)]), list(found[len(leaves) :])


class _Loop(NamedTuple):
    """The traced `parts` of some `Stages`, each with the places of its own among the constants."""

    parts: Sequence[tuple[Jaxpr, Sequence[int]]]
    constants: int
    totals: Sequence[jax.core.ShapedArray]
    most: int

    def stages(self, arrays: Sequence[Array]) -> Stages[Leaves]:
        going, unfinished, step, close = (
            functools.partial(jax.core.eval_jaxpr, jaxpr, [arrays[place] for place in places])
            for jaxpr, places in self.parts
        )

        def closed(state: Leaves) -> tuple[Leaves, Array, Leaves]:
            found = close(*state)
            return found[: len(state)], eqxi.unvmap_max(found[len(state)]), found[len(state) + 1 :]

        return Stages(
            lambda state: eqxi.unvmap_any(going(*state)[0]),
            lambda state: eqxi.unvmap_any(unfinished(*state)[0]),
            lambda state: step(*state),
            closed,
        )

    def start(self, arrays: Sequence[Array]) -> tuple[Leaves, Leaves]:
        return list(arrays[self.constants :]), [jnp.zeros(x.shape, x.dtype) for x in self.totals]

    def run(self, *arrays: Array) -> Leaves:
        stages = self.stages(arrays)

        def stage(carry: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            return _added(
                stages, lax.while_loop(stages.unfinished, stages.step, carry[0]), carry[1]
            )

        state, totals = lax.while_loop(lambda c: stages.going(c[0]), stage, self.start(arrays))
        return [*state, *totals]

    def smooth(self, *arrays: Array) -> Leaves:
        """As nested scans, which JAX can reverse again and again, though slowly."""
        stages, base = self.stages(arrays), math.ceil(self.most ** (1 / 3))

        def turn(carry: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
            state, totals = carry
            stepped, closed = lambda: (stages.step(state), totals), lambda: _added(stages, *carry)
            return lax.cond(stages.unfinished(state), stepped, closed)

        state, totals = eqxi.while_loop(
            lambda carry: stages.going(carry[0]),
            turn,
            self.start(arrays),
            kind="bounded",
            base=base,
            max_steps=base**3 - 1,
        )
        return [*state, *totals]

    def pull(self, arrays: Sequence[Array], moving: Places, seeds: Cotangents) -> Leaves:
        stages, (start, _) = self.stages(arrays), self.start(arrays)
        lap = min(self.most, max(_LAP, math.isqrt(self.most)))
        laps = -(-self.most // lap)

        def forward(carry: tuple[Array, Leaves, Leaves]) -> tuple[Array, Leaves, Leaves]:
            count, state, tape = carry
            after = lax.cond(
                stages.unfinished(state), stages.step, lambda x: stages.close(x)[0], state
            )
            return count + 1, after, _put(tape, count, state)

        def run_lap(carry: PyTree) -> PyTree:
            """Laps go forward until the loop ends. That one and all before are then reversed."""
            number, reversing, starts, cotangents = carry
            count, end, tape = lax.while_loop(
                lambda c: (c[0] < lap) & stages.going(c[1]),
                forward,
                (jnp.zeros((), int), _row(starts, number), _blank(start, lap)),
            )
            onward = ~reversing & stages.going(end)

            def backward(back: Array, cotangents: Cotangents) -> Cotangents:
                return self._reversed(arrays, seeds, _row(tape, count - 1 - back), cotangents)

            cotangents = lax.fori_loop(0, jnp.where(onward, 0, count), backward, cotangents)
            number += jnp.where(onward, 1, -1)
            return number, ~onward, _put(starts, jnp.where(onward, number, laps), end), cotangents

        floats = [k for k, leaf in enumerate(start) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
        of_state = {self.constants + k: seeds.get(k, jnp.zeros_like(start[k])) for k in floats}
        of_constants = {k: jnp.zeros_like(arrays[k]) for k in moving if k < self.constants}
        carry = 0, False, _put(_blank(start, laps + 1), 0, start), of_state | of_constants
        number, _, _, cotangents = lax.while_loop(
            lambda c: (c[0] >= 0) & (c[0] < laps), run_lap, carry
        )
        return [jnp.where(number < 0, cotangents[place], jnp.nan) for place in moving]

    def _reversed(
        self,
        arrays: Sequence[Array],
        seeds: Cotangents,
        state: Leaves,
        cotangents: Cotangents,
    ) -> Cotangents:
        """The cotangents before the turn from this `state`, by their places among the arrays."""
        point = [*arrays[: self.constants], *state]
        carried = [place for place in cotangents if place >= self.constants]
        seeded = {place - len(state): seed for place, seed in seeds.items() if place >= len(state)}

        def through(closing: bool) -> Cotangents:
            def turn(moved: Cotangents) -> tuple[tuple[Leaves, Leaves], Array | None]:
                given = [moved.get(place, array) for place, array in enumerate(point)]
                stages, before = self.stages(given), given[self.constants :]
                after, row, terms = (
                    stages.close(before) if closing else (stages.step(before), None, [])
                )
                kept = [after[place - self.constants] for place in carried]
                return (kept, [term for k, term in enumerate(terms) if k in seeded]), row

            _, pull, row = jax.vjp(
                turn, {place: point[place] for place in cotangents}, has_aux=True
            )
            of_terms = _row([seeded[k] for k in sorted(seeded)], row) if row is not None else []
            (pulled,) = pull(([cotangents[place] for place in carried], of_terms))
            return {k: x if k in carried else cotangents[k] + x for k, x in pulled.items()}

        stepping = self.stages(arrays).unfinished(state)
        return lax.cond(stepping, lambda: through(False), lambda: through(True))


def _added(stages: Stages[Leaves], state: Leaves, totals: Leaves) -> tuple[Leaves, Leaves]:
    state, row, terms = stages.close(state)
    return state, _put(totals, row, list(map(jnp.add, _row(totals, row), terms)))


def _blank(like: Leaves, rows: int) -> Leaves:
    return [lax.empty((rows, *leaf.shape), leaf.dtype) for leaf in like]


def _row(stacks: Leaves, row: Array | int) -> Leaves:
    return [lax.dynamic_index_in_dim(stack, row, keepdims=False) for stack in stacks]


def _put(stacks: Leaves, row: Array | int, leaves: Leaves) -> Leaves:
    pairs = zip(stacks, leaves, strict=True)
    return [lax.dynamic_update_index_in_dim(stack, leaf, row, 0) for stack, leaf in pairs]
