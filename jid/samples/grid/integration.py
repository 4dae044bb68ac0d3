"""Integrals of gridded fields against products of test functions."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.samples.quadrature import interval_rule, nodal_weights
from jid.samples.sines import Sines


class Rule(NamedTuple):
    """A quadrature, by the number of samples in each local polynomial."""

    width: int
    paired: bool = False


RULES = {"high-order": Rule(8), "simpson": Rule(3, paired=True)}
REFERENCE = Rule(10)

_DENSE_ENTRIES = 1 << 22
_CHUNK_ENTRIES = 1 << 17
# Below this many samples per wavenumber, the test functions themselves would limit accuracy.
_COARSE = 40
_GAUSS_POINTS = 6


class AxisIntegral:
    """∫ field · (−∂)ᵒʳᵈᵉʳ φₖ along one axis, for every k and each order up to `tests.order`."""

    def __init__(self, coordinates: Float[Array, " samples"], tests: Sines, rule: Rule) -> None:
        self.position, self.tests = coordinates - coordinates[0], tests
        self.weights = nodal_weights(self.position, *rule)
        samples = len(coordinates)
        self.matrices: list[Array] | None = None
        if samples < _COARSE * tests.count and samples <= 4096 and not rule.paired:
            self.matrices = self._product_matrices(rule)
        elif samples * tests.count <= _DENSE_ENTRIES:
            self.matrices = [tested * self.weights for tested in tests.tested(self.position)]

    def __call__(self, fields: Float[Array, "*other samples"], order: int) -> Array:
        if self.matrices is not None:
            return fields @ self.matrices[order].T
        size = max(_CHUNK_ENTRIES // self.tests.count, 64)

        def chunks(array: Array) -> Array:
            padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % size)])
            return jnp.moveaxis(padded.reshape(*array.shape[:-1], -1, size), -2, 0)

        @jax.checkpoint
        def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
            return total + chunk[0] @ self.tests.tested(chunk[1], order)[-1].T, None

        start = jnp.zeros((*fields.shape[:-1], self.tests.count))
        return jax.lax.scan(add, start, (chunks(fields * self.weights), chunks(self.position)))[0]

    def _product_matrices(self, rule: Rule) -> list[Float[Array, "count samples"]]:
        """Integrate the exact test function against the field's interpolant, as Filon did."""
        points, weights, stencils = interval_rule(self.position, rule.width, _GAUSS_POINTS)
        tested = jnp.concatenate(self.tests.tested(points.ravel())).reshape(-1, *points.shape)
        shares = jnp.einsum("kig,igs->isk", tested, weights)
        matrices = jnp.zeros((len(self.position), len(tested))).at[stencils].add(shares).T
        return jnp.split(matrices, self.tests.order + 1)


def integrate(
    fields: Sequence[Array], orders: Sequence[tuple[int, ...]], axes: Sequence[AxisIntegral]
) -> Float[Array, "rows fields"]:
    """Each field against every product of one test function per axis."""
    blocks, members = [], []
    for order in dict.fromkeys(orders):
        group = [index for index, own in enumerate(orders) if own == order]
        block = jnp.stack([fields[index] for index in group])
        for integral, derivative in zip(axes[::-1], order[::-1], strict=True):
            block = jnp.moveaxis(integral(block, derivative), -1, 1)
        blocks.append(block.reshape(len(group), -1))
        members += group
    return jnp.concatenate(blocks)[np.argsort(members)].T
