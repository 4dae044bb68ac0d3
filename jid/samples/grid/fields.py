"""The integrands of a formula on a grid."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from jid.formula.expression import Derivative, Expression, Functions, Name, evaluate
from jid.samples.quadrature import differentiate

DERIVATIVE_WIDTH = 9


class Fields:
    """Evaluates expressions on sampled variables. Inner derivatives are local polynomials'."""

    def __init__(
        self,
        axes: Mapping[str, Array],
        variables: Mapping[str, Array],
        functions: Functions,
        width: int = DERIVATIVE_WIDTH,
    ) -> None:
        self.coordinates: Sequence[Array] = list(axes.values())
        self.shape = tuple(len(axis) for axis in self.coordinates)
        self.functions, self.width = functions, width
        mesh = jnp.meshgrid(*self.coordinates, indexing="ij", sparse=True)
        self.known: dict[Name | Derivative, Array] = {
            Name(name): values
            for name, values in [*zip(axes, mesh, strict=True), *variables.items()]
        }

    def __call__(self, expression: Expression) -> Array:
        return jnp.broadcast_to(evaluate(expression, self._leaf, self.functions), self.shape)

    def _leaf(self, leaf: Name | Derivative) -> Array:
        if isinstance(leaf, Derivative) and leaf not in self.known:
            values = self(leaf.operand)
            for _ in range(leaf.order):
                values = differentiate(values, self.coordinates[leaf.axis], leaf.axis, self.width)
            self.known[leaf] = values
        return self.known[leaf]
