"""`Layout`: where each variable lives, and the integrals of terms over the mesh."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jid.fem.space import Cells, Space
from jid.fem.terms import Part, parts
from jid.formula.expression import Derivative, Expression, Functions, Name, evaluate, leaves
from jid.runtime.arrays import NumArray


class Layout(eqx.Module):
    """`homes` pairs each field with its space. Any other variable is a single number."""

    cells: Cells
    spaces: tuple[Space, ...]
    homes: tuple[tuple[str, int], ...] = eqx.field(static=True)

    @property
    def fields(self) -> dict[str, Space]:
        return {name: self.spaces[home] for name, home in self.homes}

    def parts(self, term: Expression, text: str, test: str) -> tuple[Part, ...]:
        broken = [name for name, space in self.fields.items() if not space.continuous]
        return parts(term, text, len(self.cells.axes), broken, self.fields[test].continuous)

    def local(self, values: Mapping[str, NumArray]) -> dict[str, Array]:
        spaces = self.fields
        return {
            n: spaces[n].local(v) if n in spaces else jnp.asarray(v, float)
            for n, v in values.items()
        }

    def integrand(
        self, expression: Expression, local: Mapping[str, Array], functions: Functions
    ) -> Float[Array, "#points #elements"]:
        spaces, axes = self.fields, self.cells.axes

        def value(name: str, axis: int | None) -> Array:
            if name in spaces:
                return spaces[name].at_points(local[name], axis)
            known = jnp.asarray(
                self.cells.points[axes.index(name)] if name in axes else local[name]
            )
            return known if axis is None else jnp.full_like(known, name == axes[axis])

        def leaf(node: Name | Derivative) -> Array:
            if isinstance(node, Name):
                return value(node.name, None)
            names = [inner.name for inner in leaves(node.operand) if isinstance(inner, Name)]

            def operand(*values: Array) -> Array:
                known: dict[Expression, Array] = dict(zip(map(Name, names), values, strict=True))
                return evaluate(node.operand, known.__getitem__, functions)

            pairs = [jnp.broadcast_arrays(value(n, None), value(n, node.axis)) for n in names]
            if isinstance(node.operand, Name):
                return value(names[0], node.axis)
            return jax.jvp(operand, [pair[0] for pair in pairs], [pair[1] for pair in pairs])[1]

        return jnp.atleast_2d(evaluate(expression, leaf, functions))

    def on_elements(
        self, term: Sequence[Part], local: Mapping[str, Array], functions: Functions, test: str
    ) -> Float[Array, "local elements"]:
        """The term against each local function of the test space, element by element."""
        space = self.fields[test]
        total = jnp.zeros(space.dofs.shape)
        for axis in dict.fromkeys(part.axis for part in term):
            density = self.cells.weights * sum(
                part.factor * self.integrand(part.integrand, local, functions)
                for part in term
                if part.axis == axis
            )
            shape = space.shape(axis)
            if shape.shape[1] == 1:
                total += shape[:, 0] * sum(density)
            else:
                total += sum(shape[:, point] * row for point, row in enumerate(density))
        return total
