"""Operators on evenly spaced samples, made once in NumPy for all the traced records of a plan.

A record's times may be traced too, and need not be even. So a branch picks the table or the general
operator, which is made only if some record of the batch needs it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jid.runtime.arrays import NumArray
from jid.runtime.backend import if_any
from jid.runtime.sparse import Operator, for_traced

Tree = TypeVar("Tree")


@dataclass
class Tabulated:
    """The `table` times a `factor` if the times are `even`, and otherwise the `general` operator.

    If they are known to be even, that is True and not an array.
    """

    even: NumArray | np.bool_
    table: Operator
    factor: NumArray
    general: Callable[[], Operator]

    @classmethod
    def known(cls, table: Operator, factor: NumArray) -> "Tabulated":
        """For times that are surely even."""
        return cls(np.True_, table, factor, lambda: table)

    def __matmul__(self, values: Array) -> Array:
        return if_any(
            ~self.even, lambda: self.general() @ values, lambda: self.factor * (self._fast @ values)
        )

    def transformed(self, linear: Callable[[Operator], Operator]) -> "Tabulated":
        return Tabulated(self.even, linear(self.table), self.factor, lambda: linear(self.general()))

    @functools.cached_property
    def _fast(self) -> Operator:
        return for_traced(self.table)


def unless(even: NumArray | np.bool_, make: Callable[[], Tree]) -> Tree | None:
    """Arrays that are read only if the times are not `even`, and so are otherwise left unset."""
    if not isinstance(even, Array):
        return None
    traced = jax.jit(make)
    shapes = traced.eval_shape()
    return if_any(
        ~even, traced, lambda: jax.tree.map(lambda x: jax.lax.empty(x.shape, x.dtype), shapes)
    )


@jax.custom_jvp
def unmoved(times: Array) -> Array:
    """One, unless there is a derivative by the times, which a table would lose."""
    return jnp.ones(())


@unmoved.defjvp
def _moved(*_: object) -> tuple[Array, Array]:
    return jnp.zeros(()), jnp.zeros(())
