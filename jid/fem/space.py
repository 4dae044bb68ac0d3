"""What JAX needs of scikit-fem's bases, as plain tables with the element as the last axis."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jid.runtime.arrays import NumArray

if TYPE_CHECKING:
    from skfem import Basis, Element

AXES = ("x", "y", "z")


class Cells(eqx.Module):
    """The quadrature that all fields share."""

    points: Float[np.ndarray, "axes points elements"]
    weights: Float[np.ndarray, "points elements"]

    @property
    def axes(self) -> tuple[str, ...]:
        return AXES[: len(self.points)]


class Space(eqx.Module):
    """One scalar basis. An axis along which a table is constant has length one.

    Attributes:
        dofs: The coefficient behind each local function of each element.
        shapes: The local functions at the quadrature points, then their slope along each axis.
        free: The functions that serve as tests: those off the boundary and not held fixed.
        incidence: For each of those, its places in a flattened (local, elements) array.
    """

    dofs: Int[np.ndarray, "local elements"]
    shapes: tuple[Float[np.ndarray, "local #points #elements"], ...]
    free: Int[np.ndarray, " rows"]
    incidence: Int[np.ndarray, "valence rows"]
    size: int = eqx.field(static=True)
    continuous: bool = eqx.field(static=True)

    def __init__(self, basis: "Basis", fixed: np.ndarray) -> None:
        functions = [function for (function,) in basis.basis]
        slopes = np.stack([function.grad for function in functions], axis=1)
        self.shapes = tuple(map(_collapsed, [np.stack(functions), *slopes]))
        self.dofs, self.size = basis.element_dofs.astype(np.int32), int(basis.N)
        self.continuous = bool(basis.elem.nodal_dofs)
        self.free = np.setdiff1d(self.dofs, np.r_[basis.get_dofs().flatten(), fixed])
        order = np.argsort(self.dofs, axis=None, kind="stable")
        counts = np.bincount(self.dofs.ravel(), minlength=self.size)
        first, turn = (np.cumsum(counts) - counts)[self.free], np.arange(counts.max())[:, None]
        places = order[np.minimum(first + turn, order.size - 1)]
        self.incidence = np.where(turn < counts[self.free], places, order.size).astype(np.int32)

    def local(self, values: Float[NumArray, " size"]) -> Float[Array, "local elements"]:
        return jnp.asarray(values, jnp.float64)[self.dofs]

    def at_points(self, local: Array, axis: int | None) -> Float[Array, "#points elements"]:
        """The field with these local coefficients, or its slope along an axis."""
        return jnp.asarray(sum(map(jnp.multiply, self.shape(axis), local)))

    def shape(self, axis: int | None) -> np.ndarray:
        return self.shapes[0 if axis is None else axis + 1]

    def summed(self, local: Float[Array, "local elements"]) -> Float[Array, " rows"]:
        """Add up each test function's elements: a gather, which is faster than a scatter."""
        padded = jax.lax.optimization_barrier(jnp.append(local.ravel(), 0.0))
        return jnp.asarray(sum(padded[places] for places in self.incidence))


def components(basis: "Basis") -> Iterator[tuple["Element", np.ndarray]]:
    """The scalar elements of a basis, each with its places in a vector of coefficients."""
    import skfem

    if not isinstance(basis, skfem.CellBasis):
        raise TypeError(f"A basis must be a skfem.Basis, not {type(basis).__name__}.")
    if basis.nelems != basis.mesh.nelements:
        raise ValueError("A basis must cover its whole mesh: use mesh.restrict for a part of it.")
    element = basis.elem
    if isinstance(element, skfem.ElementVector | skfem.ElementComposite):
        for places, part in zip(basis.split_indices(), basis.split_bases(), strict=True):
            yield from ((inner, places[within]) for inner, within in components(part))
    elif isinstance(getattr(element, "elem", element), skfem.ElementH1):
        yield element, np.arange(basis.N)
    else:
        raise ValueError(
            f"{type(element).__name__} is not supported: use Lagrange elements, such as P1 or P2."
        )


def finest(bases: Sequence["Basis"]) -> "Basis":
    """The basis with the most quadrature points: a mixed solver must have used that rule."""
    for basis in bases[1:]:
        mesh, first = basis.mesh, bases[0].mesh
        if not (np.array_equal(mesh.t, first.t) and np.array_equal(mesh.p, first.p)):
            raise ValueError("All bases must be on the same mesh.")
    return max(bases, key=lambda basis: len(basis.W))


def cells_of(basis: "Basis") -> Cells:
    return Cells(np.ascontiguousarray(np.asarray(basis.global_coordinates()).mT), basis.dx.T.copy())


def _collapsed(table: Float[np.ndarray, "local elements points"]) -> np.ndarray:
    table = np.asarray(table).mT
    for axis in (1, 2):
        first = table.take([0], axis)
        table = first if (table == first).all() else table
    return np.ascontiguousarray(table)
