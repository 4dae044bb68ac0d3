"""Probe vectors and their products, read from what the user passed."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import is_traced, jax_function, real_array, require_finite
from jid.solver.noise import Noise, Written
from jid.solver.system import Entries

# Probes, and their products or a function that gives those.
Pair = tuple[Entries, Entries | Callable[..., Entries]]


class Probes(eqx.Module):
    """Rows x and A x, or from the `left` y and Aᵀ y, computed to a relative `rounding`."""

    vectors: Float[Array, "probes length"]
    products: Float[Array, "probes other"]
    left: bool = eqx.field(static=True)
    rounding: float = eqx.field(static=True)

    @property
    def errors(self) -> Float[Array, "probes other"]:
        """A fast product, as by FFT, spreads the rounding of its largest entry over all of them."""
        largest = jnp.abs(self.products).max(axis=1, keepdims=True)
        return jnp.broadcast_to(self.rounding * largest, self.products.shape)

    def levelled(self) -> "Probes":
        """Each probe scaled to about one, exactly: without noise, its size says nothing."""
        peaks = jnp.abs(jax.lax.stop_gradient(self.vectors)).max(axis=1, keepdims=True)
        scales = jnp.ldexp(1.0, -jnp.frexp(peaks)[1])
        return Probes(scales * self.vectors, scales * self.products, self.left, self.rounding)


def read_probes(shape: tuple[int, int], right: Pair | None, left: Pair | None) -> list[Probes]:
    if right is None and left is None:
        raise ValueError("Give right=(X, A @ X), left=(Y, A.T @ Y), or both.")
    sides = [("right", right, shape), ("left", left, shape[::-1])]
    return [_side(*side) for side in sides if side[1] is not None]


def product_noise(noise: Written) -> Noise:
    stated = Noise.of(noise)
    if stated.size is None or stated.size.ndim or stated.family:
        raise ValueError(
            "noise must be one number, the standard deviation in each product, or a share such "
            "as '2%'."
        )
    return stated


def _side(name: str, pair: object, shape: tuple[int, int]) -> Probes:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair: the probes, and their products or a function.")
    probes, products = _rows(pair[0], shape[1], f"The {name} probes"), pair[1]
    if callable(products):
        products = _applied(products, probes)
    products = _rows(products, shape[0], f"The {name} products")
    if len(products) != len(probes):
        raise ValueError(f"There are {len(probes)} {name} probes, but {len(products)} products.")
    rounding = 2 * max(float(jnp.finfo(array.dtype).eps) for array in (probes, products))
    return Probes(probes.astype(float), products.astype(float), name == "left", rounding)


def _applied(function: Callable[..., object], probes: Array) -> object:
    """Known probes go in one at a time and as NumPy arrays, so that any black box serves."""
    if is_traced(probes):
        with jax_function("Under jit, or in a study, the function that gives the products"):
            return jax.vmap(function, out_axes=-1)(probes)
    products = [real_array(function(probe.copy()), "A product") for probe in jax.device_get(probes)]
    return jnp.stack(products, axis=-1)


def _rows(value: object, length: int, what: str) -> Float[Array, "probes length"]:
    array = real_array(value, what)
    if array.ndim not in (1, 2) or len(array) != length or array.size == 0:
        raise ValueError(
            f"{what} must have the shape ({length},), or ({length}, k) for k of them, "
            f"not {array.shape}."
        )
    require_finite(array, what)
    return array.reshape(length, -1).T
