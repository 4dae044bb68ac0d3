"""Gaussian measures on inputs. A sampler is any pure function from a key to an input."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from jid.runtime.arrays import interval, is_vector, nonnegative, real_array, require_finite

Sampler = Callable[[Array], PyTree]

MAX_HARMONICS = 10_000
MAX_FIELD_ENTRIES = 200_000_000
# exp(−x²/2) is below rounding past this many length scales.
_KERNEL_REACH = 8.5


class Gaussian(eqx.Module):
    """A sampler of independent normal entries over any pytree of arrays. Call it with a key.

    Args:
        mean: A pytree shaped like the input. A list of numbers is one array.
        std: One number, or a pytree shaped like `mean` or like a prefix of it. Zero holds an entry
            fixed, and a verdict then speaks only of the inputs that can be drawn.
    """

    mean: PyTree[Array]
    std: PyTree[Array]

    # `jax.jit(sampler)` needs a hash, which a module that holds arrays does not have.
    __hash__ = object.__hash__

    def __init__(self, mean: PyTree, std: PyTree = 1.0) -> None:
        self.mean = jax.tree.map(lambda leaf: real_array(leaf, "mean"), mean, is_leaf=is_vector)
        std = jax.tree.map(lambda leaf: nonnegative(leaf, "std"), std, is_leaf=is_vector)
        try:
            self.std = jax.tree.broadcast(std, self.mean)
            jax.tree.map(lambda m, s: np.broadcast_shapes(m.shape, s.shape), self.mean, self.std)
        except ValueError:
            shapes = [jax.tree.map(jnp.shape, tree) for tree in (std, self.mean)]
            raise ValueError(f"std of shape {shapes[0]} does not fit mean {shapes[1]}.") from None
        for leaf in jax.tree.leaves(self.mean):
            require_finite(leaf, "mean")

    def __call__(self, key: Array) -> PyTree[Array]:
        def draw(mean: Array, std: Array, key: Array) -> Array:
            return mean + std * jax.random.normal(key, np.broadcast_shapes(mean.shape, std.shape))

        return jax.tree.map(draw, self.mean, self.std, _keys_like(self.mean, key))


def draw(samplers: Sampler | PyTree[Sampler], key: Array) -> PyTree:
    """One input from a sampler, or from a dict or tuple of independent samplers."""
    if callable(samplers):
        return samplers(key)
    if not all(map(callable, jax.tree.leaves(samplers, is_leaf=callable))):
        raise TypeError("A sampler is a function of a key, such as jid.Gaussian(mean, std).")
    keys = _keys_like(samplers, key, is_leaf=callable)
    return jax.tree.map(lambda sampler, key: sampler(key), samplers, keys, is_leaf=callable)


def _keys_like(tree: PyTree, key: Array, is_leaf: Callable[[object], bool] | None = None) -> PyTree:
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_leaf)
    return jax.tree.unflatten(structure, list(jax.random.split(key, len(leaves))))


class FourierSeries(eqx.Module):
    """The forcing f(t) = Σₖ cosines[k]·cos(2πkt/period) + sines[k]·sin(2πkt/period).

    Call it with a time, or an array of times. Samplers and `design` vary its amplitudes.

    Attributes:
        cosines, sines: Arrays of one length, with the amplitude of each harmonic from k = 0.
        period: A number, which stays fixed.
    """

    cosines: Float[Array, " harmonics"]
    sines: Float[Array, " harmonics"]
    period: float = eqx.field(static=True)

    def __call__(self, t: Float[Array, "*times"] | float) -> Float[Array, "*times"]:
        harmonics = np.arange(self.cosines.shape[-1])
        angles = jnp.asarray(t)[..., None] * (2 * np.pi / self.period * harmonics)
        return jnp.cos(angles) @ self.cosines + jnp.sin(angles) @ self.sines


def gaussian_process(
    span: tuple[float, float], length_scale: float, std: float = 1.0, mean: float = 0.0
) -> Gaussian:
    """Make a sampler of forcings with the covariance std²·exp(−(s − t)²/2ℓ²), exact to rounding.

    Args:
        span: The start and end of the times over which the covariance holds.
        length_scale: ℓ, the time over which a forcing changes.
        std, mean: Those of its value at any time.

    Returns:
        A `Gaussian` whose draws are `FourierSeries`, so they are analytic functions of time.
    """
    start, end = interval(span)
    if not 0 < length_scale < math.inf:
        raise ValueError(f"length_scale must be positive and finite, not {length_scale!r}.")
    # The margin keeps the two ends of the span from seeing each other through the period.
    period = end - start + _KERNEL_REACH * length_scale
    harmonics = math.ceil(_KERNEL_REACH * period / (2 * math.pi * length_scale)) + 1
    if harmonics > MAX_HARMONICS:
        raise ValueError(
            f"This length_scale needs {harmonics:,} harmonics; the limit is {MAX_HARMONICS:,}."
        )
    frequencies = 2 * np.pi / period * np.arange(harmonics)
    constant = frequencies == 0
    density = np.sqrt(2 * np.pi) * length_scale * np.exp(-((frequencies * length_scale) ** 2) / 2)
    spread = nonnegative(std, "std") * np.sqrt(np.where(constant, 1, 2) * density / period)
    return Gaussian(
        FourierSeries(mean * jnp.asarray(constant, float), jnp.zeros(harmonics), period),
        FourierSeries(spread, spread * ~constant, period),
    )


class GaussianField(eqx.Module):
    """A sampler of values at points in space, with the covariance std²·exp(−‖x − y‖²/2ℓ²).

    The kernel is a product over the axes, so no matrix over all pairs of points is ever formed.

    Args:
        points: A row for each of one to three axes, as in scikit-fem's `basis.doflocs`.
        length_scale: ℓ, the distance over which a field changes.
        std: The standard deviation at each point. The mean is zero.
    """

    factors: tuple[Float[Array, "distinct modes"], ...]
    places: tuple[Array, ...]
    std: Float[Array, ""]

    __hash__ = object.__hash__

    def __init__(self, points: ArrayLike, length_scale: float, std: float = 1.0) -> None:
        points = np.atleast_2d(real_array(points, "points")).astype(float)
        require_finite(points, "points")
        if points.ndim != 2 or len(points) > 3 or points.size == 0:
            raise ValueError(f"points must have the shape (axes, points), not {points.shape}.")
        distinct = [np.unique(axis, return_inverse=True) for axis in points]
        self.factors = tuple(jnp.asarray(_modes(values, length_scale)) for values, _ in distinct)
        self.places = tuple(jnp.asarray(places) for _, places in distinct)
        self.std = nonnegative(std, "std")
        if points.shape[1] * math.prod(self.shape[1:]) > MAX_FIELD_ENTRIES:
            raise ValueError(
                f"This length_scale needs too many modes, {self.shape}, for the points."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights that `colour` takes."""
        return tuple(factor.shape[1] for factor in self.factors)

    def __call__(self, key: Array) -> Float[Array, " points"]:
        return self.colour(jax.random.normal(key, self.shape))

    def colour(self, white: Float[Array, "*modes"]) -> Float[Array, " points"]:
        """Returns the field that the standard normal weights `white`, of `shape`, stand for."""
        values = jnp.tensordot(self.factors[0], white, 1)[self.places[0]]
        for factor, places in zip(self.factors[1:], self.places[1:], strict=True):
            values = jnp.einsum("pm...,pm->p...", values, factor[places])
        return self.std * values


def _modes(values: np.ndarray, length_scale: float) -> np.ndarray:
    """B with B Bᵀ equal to the kernel on these increasing values, and as few columns as will do."""
    spread = gaussian_process((0.0, values[-1] - values[0] + length_scale), length_scale).std
    angles = np.outer(values - values[0], np.arange(len(spread.sines))) * 2 * np.pi / spread.period
    waves = np.hstack([np.cos(angles) * spread.cosines, np.sin(angles) * spread.sines])
    vectors, sizes, _ = np.linalg.svd(waves, full_matrices=False)
    # Signs are fixed so that a key gives the same field whichever LAPACK found the vectors.
    return (vectors * np.where(vectors[0] < 0, -sizes, sizes))[:, sizes > 1e-8 * sizes[0]]
