"""`FiniteElementExperiment`: solve the user's steady equation, and assemble a formula on it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jaxtyping import Bool, Float, PyTree

from jid.fem.blocks import BlockLU
from jid.fem.newton import root
from jid.fem.nodal import NodalFields
from jid.fem.terms import Part
from jid.formula.expression import Functions, UserFunctions
from jid.formula.formula import parse, parse_equation
from jid.formula.parsing import Vocabulary
from jid.runtime.arrays import is_traced, real_array, require_x64
from jid.runtime.caching import jit
from jid.runtime.compiling import fast_compile_jit
from jid.runtime.vector.primitive import on_each_device
from jid.solver.system import Entries, LinearSystem

if TYPE_CHECKING:
    from skfem import Basis


class _Problem(eqx.Module):
    """`typical` holds the start of the unknown, and a value of each input."""

    typical: NodalFields
    functions: UserFunctions
    equation: tuple[Part, ...] = eqx.field(static=True)
    unknown: str = eqx.field(static=True)

    def on_elements(self, local: Mapping[str, Array]) -> Float[Array, "local elements"]:
        layout = self.typical.layout
        return layout.on_elements(self.equation, local, self.functions.by_name, self.unknown)


class FiniteElementExperiment(eqx.Module):
    """A pure function from inputs to the weak form of `formula` on the solution of `equation`.

    Args:
        basis: A scalar, continuous `skfem.Basis`, for the unknown and every input field.
        equation: The true equation in the formula language, such as "dx(u, 2) - u^3 = f".
        formula: The dictionary to fit.
        inputs: A typical value of each input by name: nodal values, or a number. The experiment
            takes a dict of some of them, or with one input its value alone.
        unknown: The name of the field to solve for.
        start: Its nodal values, or one number: the boundary condition, and the first guess.
        functions: The caller's own elementwise functions, by name.

    Example:
        >>> import skfem
        >>> basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 17)), skfem.ElementLineP1())
        >>> experiment = jid.FiniteElementExperiment(
        ...     basis, "dx(u, 2) - 2*u^3 = f", "f ~ dx(u, 2) + u^3", inputs={"f": basis.zeros()}
        ... )
        >>> system = experiment(20 * basis.doflocs[0])
        >>> np.round(jid.recover(system).coefficients[:, 0], 6).tolist()
        [1.0, -2.0]
    """

    problem: _Problem
    preconditioner: BlockLU
    formula: str = eqx.field(static=True)

    __hash__ = object.__hash__

    def __init__(
        self,
        basis: "Basis",
        equation: str,
        formula: str,
        inputs: Mapping[str, Entries],
        *,
        unknown: str = "u",
        start: Entries = 0.0,
        functions: Functions | None = None,
    ) -> None:
        require_x64()
        if not isinstance(inputs, Mapping) or not inputs or unknown in inputs:
            raise ValueError(
                'inputs must be a dict such as {"f": basis.zeros()}, less the unknown.'
            )
        start = real_array(start, "start")
        start = start if start.ndim else np.full(getattr(basis, "N", 1), start)
        typical = NodalFields(basis, {unknown: start, **inputs})
        layout = typical.layout
        if not layout.fields[unknown].continuous or not len(layout.fields[unknown].free):
            raise ValueError("The basis must be continuous, with some nodes off the boundary.")
        words = Vocabulary(layout.cells.axes, list(typical.variables), functions or ())
        parts = layout.parts(parse_equation(equation, words), equation, unknown)
        parse(formula, words)
        self.problem = _Problem(typical, UserFunctions(functions), parts, unknown)
        self.formula, self.preconditioner = formula, _factorised(self.problem)

    def __call__(self, input: PyTree) -> LinearSystem:
        data, converged = _solved(self, self._values(input))
        unknown, functions = self.problem.unknown, self.problem.functions.by_name
        others = [name for name in data.variables if name != unknown]
        system = data.assemble(self.formula, test=unknown, functions=functions, inputs=others)
        return eqx.tree_at(lambda system: system.valid, system, converged)

    def simulate(self, input: PyTree) -> NodalFields:
        """Solve the equation, without assembling the formula.

        Args:
            input: A dict of some of the `inputs`, or with one input its value alone.

        Returns:
            The solution and the inputs. A failure raises an error, or under `jit` gives NaN.
        """
        data, converged = _solved(self, self._values(input))
        if not is_traced(converged) and not converged:
            raise RuntimeError("Newton's method failed: weaken the input, or give a closer start.")
        name = self.problem.unknown
        return data.with_values({name: jnp.where(converged, data.variables[name], jnp.nan)})

    def _values(self, input: PyTree) -> dict[str, Array]:
        typical = dict(self.problem.typical.variables)
        del typical[self.problem.unknown]
        if not isinstance(input, Mapping) and len(typical) == 1:
            input = dict.fromkeys(typical, input)
        if not isinstance(input, Mapping) or not set(input) <= set(typical):
            raise ValueError(f"The input must be a dict with some of {', '.join(typical)}.")
        values = {name: real_array(value, f"Input {name!r}") for name, value in input.items()}
        for name, value in values.items():
            if value.shape != typical[name].shape:
                raise ValueError(
                    f"Input {name!r} has the shape {value.shape}, not {typical[name].shape}."
                )
        return values


@jit
@on_each_device
def _solved(
    experiment: FiniteElementExperiment, values: Mapping[str, Array]
) -> tuple[NodalFields, Bool[Array, ""]]:
    problem = experiment.problem
    data, unknown = problem.typical.with_values(values), problem.unknown
    space, local = data.layout.fields[unknown], data.layout.local(data.variables)
    start = data.variables[unknown].astype(jnp.float64)
    # Free values come first, so that one gather reads them and the boundary's.
    places = (
        (jnp.arange(space.size) + len(space.free)).at[space.free].set(np.arange(len(space.free)))
    )

    def whole(free: Array) -> Array:
        return jnp.concatenate([free, start])[places]

    def residual(free: Array) -> Array:
        elements = problem.on_elements({**local, unknown: space.local(whole(free))})
        return experiment.preconditioner.solve(space.summed(elements))

    solution, converged = root(residual, start[space.free])
    return data.with_values({unknown: whole(solution)}), converged


def _factorised(problem: _Problem) -> BlockLU:
    """The Jacobian at the typical inputs and the start, which preconditions every solve."""
    space = problem.typical.layout.fields[problem.unknown]
    entries = np.asarray(_element_jacobians(problem))
    columns, rows = np.broadcast_arrays(space.dofs[:, None], space.dofs[None])
    matrix = scipy.sparse.csr_array((entries.ravel(), (rows.ravel(), columns.ravel())))
    try:
        factors = BlockLU(matrix[space.free][:, space.free])
    except np.linalg.LinAlgError:
        factors = None
    if factors is None or not np.isfinite(factors.inverses).all():
        raise ValueError(
            "The equation's Jacobian is singular at the start: give typical inputs, and a start "
            "at which its highest derivatives do not vanish."
        )
    return factors


@fast_compile_jit
def _element_jacobians(problem: _Problem) -> Float[Array, "trial test elements"]:
    local, name = problem.typical.layout.local(problem.typical.variables), problem.unknown

    def moved(step: Array) -> Array:
        return problem.on_elements({**local, name: local[name] + step[:, None]})

    return jnp.moveaxis(jax.jacfwd(moved)(jnp.zeros(len(local[name]))), -1, 0)
