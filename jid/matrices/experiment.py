"""`MatrixExperiment`: probes in, the system for a family's coefficients out."""

from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jid.matrices.family import MatrixFamily
from jid.runtime.arrays import real_array, require_finite
from jid.solver.system import Entries, LinearSystem

Product = Callable[[Array], Array]


class MatrixExperiment(eqx.Module):
    """An experiment that probes a matrix, for `monte_carlo`, `fewest_shots` and `design`.

    Call it with one right probe, several as columns, or `{"right": X, "left": Y}`. It returns the
    `LinearSystem` for the family's coefficients.

    Args:
        family: From `jid.families`.
        operator: The matrix A, or a JAX function from x to A x.
        transpose: A function from y to Aᵀy, for left probes. By default JAX derives it.

    Example:
        >>> experiment = jid.MatrixExperiment(jid.families.diagonal(3), lambda x: 2 * x)
        >>> int(jid.recover(experiment(np.array([1.0, 0.0, 1.0]))).certificate.rank)
        2
    """

    family: MatrixFamily
    operator: Array | Product
    transpose: Product | None

    __hash__ = object.__hash__

    def __init__(
        self, family: MatrixFamily, operator: Entries | Product, transpose: Product | None = None
    ):
        if not isinstance(family, MatrixFamily):
            raise TypeError("family must come from jid.families, such as jid.families.hankel(n).")
        if not callable(operator):
            operator = real_array(operator, "operator")
            require_finite(operator, "operator")
            if operator.shape != family.shape:
                raise ValueError(f"operator has the shape {operator.shape}, not {family.shape}.")
        self.family, self.operator, self.transpose = family, operator, transpose

    def __call__(self, input: PyTree) -> LinearSystem:
        probes = input if isinstance(input, Mapping) else {"right": input}
        products = {"right": self._right, "left": self.transpose or self._left}
        if not set(probes) <= set(products):
            raise ValueError('The input is an array of right probes, or {"right": X, "left": Y}.')
        pairs = {side: (probes[side], products[side]) for side in probes}
        return self.family.assemble(pairs.get("right"), pairs.get("left"))

    def _right(self, probe: Array) -> Array:
        if callable(self.operator):
            return self.operator(probe)
        # A narrow matrix is in its family only to its own rounding.
        return (self.operator @ probe).astype(self.operator.dtype)

    def _left(self, probe: Array) -> Array:
        product, pull_back = jax.vjp(self._right, jnp.zeros(self.family.shape[1]))
        return pull_back(jnp.asarray(probe, product.dtype))[0].astype(product.dtype)
