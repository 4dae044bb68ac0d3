"""`Program`: a traced function of flat arrays, whose derivatives are programs too.

A derivative takes the function's own arguments and works out the rest again, so nothing large is
handed from one program to the next.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from jid.runtime.meshes import without_mesh

Flat = Callable[..., Sequence[Array]]
Places = tuple[int, ...]
# From the arguments, the places of those that move, and the cotangents of some results by place.
Pull = Callable[[Sequence[Array], Places, dict[int, Array]], Sequence[Array]]


@dataclass(eq=False, repr=False)
class Program:
    """`run` is what is compiled, and must have a forward derivative.

    Attributes:
        smooth: The same function, in a form that JAX can also reverse, any number of times.
        pull: A faster way to reverse it once.
        base: If it is the tangent of a program, the arguments of that `tangent`.
    """

    run: Flat
    smooth: Flat
    inputs: Sequence[ShapedArray]
    outputs: Sequence[ShapedArray]
    pull: Pull | None = None
    base: tuple["Program", Places, Places] | None = None
    _derived: dict[Hashable, "Program"] = field(default_factory=dict)

    @classmethod
    def of(cls, closed: core.ClosedJaxpr) -> "Program":
        run = core.jaxpr_as_fun(closed)
        program = cls(run, run, closed.in_avals, closed.out_avals)
        vars(program)["jaxpr"] = closed
        return program

    def __repr__(self) -> str:
        return str(self.jaxpr)

    @functools.cached_property
    def jaxpr(self) -> core.ClosedJaxpr:
        """Traced only when needed, since reverse mode never runs the tangent that it transposes."""
        with without_mesh(), jax.enable_x64(True):
            return jax.make_jaxpr(self.run)(*self.inputs)

    def tangent(self, moving: Places, kept: Places) -> "Program":
        """From the arguments and the `moving` ones' tangents, to those of the `kept` results."""

        def of(function: Flat) -> Flat:
            def tangent(*arrays: Array) -> Sequence[Array]:
                primals, tangents = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
                partial, point = _restricted(function, primals, moving, kept)
                return jax.jvp(partial, point, tangents)[1]

            return tangent

        inputs = [*self.inputs, *(self.inputs[place] for place in moving)]
        outputs = [self.outputs[place] for place in kept]
        found = Program(of(self.run), of(self.smooth), inputs, outputs, base=(self, moving, kept))
        return self._derived.setdefault(("tangent", moving, kept), found)

    def pullback(self, moving: Places, seeded: Places) -> "Program":
        """From the arguments and the `seeded` results' cotangents, to the `moving` ones'."""

        def smooth(*arrays: Array) -> Sequence[Array]:
            primals, seeds = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
            partial, point = _restricted(self.smooth, primals, moving, seeded)
            return jax.vjp(partial, *point)[1](list(seeds))

        def run(*arrays: Array) -> Sequence[Array]:
            if self.pull is None:
                return smooth(*arrays)
            primals, seeds = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
            return self.pull(primals, moving, dict(zip(seeded, seeds, strict=True)))

        inputs = [*self.inputs, *(self.outputs[place] for place in seeded)]
        found = Program(run, smooth, inputs, [self.inputs[place] for place in moving])
        return self._derived.setdefault(("pullback", moving, seeded), found)


def _restricted(
    function: Flat, arguments: Sequence[Array], moving: Places, kept: Places
) -> tuple[Callable[..., list[Array]], tuple[Array, ...]]:
    """The `kept` results as a function of the `moving` arguments, and the values of those."""

    def partial(*moved: Array) -> list[Array]:
        given = dict(zip(moving, moved, strict=True))
        results = function(*(given.get(place, x) for place, x in enumerate(arguments)))
        return [results[place] for place in kept]

    return partial, tuple(arguments[place] for place in moving)
