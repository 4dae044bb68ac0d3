"""`MatrixFamily`: the matrices A(c) = Σ cᵢAᵢ, and the system that probes of one give."""

import abc
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jid.matrices.probes import Pair, Probes, product_noise, read_probes
from jid.runtime.arrays import real_array
from jid.solver.noise import Written
from jid.solver.system import Entries, LinearSystem

MAX_COEFFICIENTS = 5_000
MAX_ENTRIES = 50_000_000


class MatrixFamily(eqx.Module):
    """The matrices A(c) = Σ cᵢAᵢ. `jid.families` makes such families, and `+` joins two.

    Attributes:
        shape: That of each matrix.

    Example:
        >>> family = jid.families.diagonal(2) + jid.families.skew_symmetric(2)
        >>> family.size, family.matrix([1, 2, 3]).tolist()
        (3, [[1.0, 3.0], [-3.0, 2.0]])
    """

    shape: tuple[int, int] = eqx.field(static=True)

    __hash__ = object.__hash__

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many coefficients there are."""

    @property
    @abc.abstractmethod
    def terms(self) -> tuple[str, ...]:
        """A name for each coefficient."""

    @property
    def rounding(self) -> float:
        """The relative error in the entries of the basis matrices."""
        return 0.0

    @abc.abstractmethod
    def _matrix(self, coefficients: Float[Array, " size"]) -> Float[Array, "m n"]: ...

    @abc.abstractmethod
    def _columns(self, probe: Float[Array, " length"], left: bool) -> Float[Array, "rows size"]:
        """Aᵢ·probe for every i, or Aᵢᵀ·probe."""

    def matrix(self, coefficients: Entries) -> Float[Array, "m n"]:
        """Returns the member with these `coefficients`, as a dense array."""
        coefficients = real_array(coefficients, "coefficients").astype(jnp.float64)
        if coefficients.shape != (self.size,):
            raise ValueError(
                f"This family has {self.size:,} coefficients, not the shape {coefficients.shape}."
            )
        require_room(*self.shape)
        return self._matrix(coefficients)

    def assemble(
        self, right: Pair | None = None, left: Pair | None = None, *, noise: Written | None = None
    ) -> LinearSystem:
        """The equations that products with an unknown member A give for its coefficients.

        Args:
            right: `(X, A @ X)`, with one probe in each column of X, or `(X, function of x)`.
            left: `(Y, A.T @ Y)`, or `(Y, function of y)`.
            noise: The standard deviation in each entry of the products, or a share such as "2%".

        Returns:
            A `LinearSystem` with a row for each entry of the products, to `recover` or `stack`.
        """
        require_storable(self)
        system = probed_system(self, read_probes(self.shape, right, left))
        if noise is None:
            return system
        return system.with_target_noise(product_noise(noise).deviation(system.b))

    def __add__(self, other: "MatrixFamily") -> "MatrixFamily":
        if not isinstance(other, MatrixFamily):
            return NotImplemented
        if other.shape != self.shape:
            raise ValueError(f"Families of shapes {self.shape} and {other.shape} cannot be added.")
        return _Sum(self.shape, self, other)


class _Sum(MatrixFamily):
    first: MatrixFamily
    second: MatrixFamily

    @property
    def size(self) -> int:
        return self.first.size + self.second.size

    @property
    def terms(self) -> tuple[str, ...]:
        first, second = self.first.terms, self.second.terms
        while set(first) & set(second):
            second = tuple(f"{name}'" for name in second)
        return first + second

    @property
    def rounding(self) -> float:
        return max(self.first.rounding, self.second.rounding)

    def _matrix(self, coefficients: Array) -> Array:
        first, second = jnp.split(coefficients, [self.first.size])
        return self.first._matrix(first) + self.second._matrix(second)

    def _columns(self, probe: Array, left: bool) -> Array:
        return jnp.hstack([part._columns(probe, left) for part in (self.first, self.second)])


def require_storable(family: MatrixFamily) -> None:
    if family.size > MAX_COEFFICIENTS:
        raise ValueError(
            f"This family has {family.size:,} coefficients; the limit is {MAX_COEFFICIENTS:,}. "
            "jid.recover_matrix goes past it for circulant, dense and symmetric matrices, and "
            "for banded ones probed from one side."
        )
    require_room(*family.shape)


def probed_system(family: MatrixFamily, sides: Sequence[Probes]) -> LinearSystem:
    require_room(sum(side.products.size for side in sides), family.size)
    G = jnp.concatenate([_tested(family, side) for side in sides])
    b = jnp.concatenate([side.products.ravel() for side in sides])
    errors = jnp.concatenate([side.errors.ravel() for side in sides])
    rounding = family.rounding + max(side.rounding for side in sides)
    return product_system(G, b, rounding, errors, family.terms)


def product_system(
    G: Array, b: Array, rounding: float, errors: Array, terms: tuple[str, ...] | None = None
) -> LinearSystem:
    # A product is a sum, so its rounding follows the size of the summands, not its own.
    return LinearSystem(
        G, b, terms=terms, targets=["products"], G_error=rounding * jnp.abs(G), b_error=errors
    )


@eqx.filter_jit
def _tested(family: MatrixFamily, side: Probes) -> Float[Array, "rows size"]:
    blocks = jax.vmap(lambda probe: family._columns(probe, side.left))(side.vectors)
    return blocks.reshape(-1, family.size)


def require_room(rows: int, columns: int) -> None:
    if rows * columns > MAX_ENTRIES:
        raise ValueError(
            f"This needs an array of {rows:,} × {columns:,}; the limit is {MAX_ENTRIES:,} entries."
        )
