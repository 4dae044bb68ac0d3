"""`compress`: many rows as a few, by a rotation that keeps everything the solver measures."""

import dataclasses
import itertools

import numpy as np

from jid.runtime import linalg
from jid.runtime.arrays import (
    EPS,
    NumArray,
    hashed,
    is_traced,
    namespace,
    norm,
    ratio,
    require_x64,
    signs,
)
from jid.runtime.backend import host_or_jit, on_device, stop_gradient
from jid.solver.system import LinearSystem, require_system


def compress(system: LinearSystem) -> LinearSystem:
    """The same system at a size that depends only on its dictionary.

    `recover` gives the same coefficients and certificate for both. So a compressed system can be
    the carry of `jax.lax.scan`, and take in data as they arrive.

    Args:
        system: Any number of rows. Its readings are dropped, so `add_noise` must come first.

    Returns:
        A `LinearSystem` of a few rows for each term and target.

    Example:
        >>> def chunk(start):
        ...     t = start + jnp.linspace(0.0, 1.0, 50)
        ...     return jid.assemble(jid.Samples({"t": t}, {"x": jnp.exp(-t)}), "dt(x) ~ x")
        >>> seen = jid.compress(chunk(0.0))
        >>> more = jid.compress(jid.stack([seen, chunk(1.0)]))
        >>> more.G.shape == seen.G.shape, jid.recover(more).coefficients.round(9).tolist()
        (True, [[-1.0]])
    """
    require_x64()
    require_system(system, "compress")
    return on_device(host_or_jit(rotated)(system.with_readings(())))


def rotated(system: LinearSystem, stretches: int = 1) -> LinearSystem:
    """The weighted [G | b] and its errors, in a basis of the span of [G | b | drift].

    Outside that span only the size of each error counts, so a triangle stands for it there.
    Known rows may be rotated in several `stretches`, so that their order is not wholly lost.
    """
    errors, xp = system.uncertainty, namespace(system.G)
    weights = errors.weights[:, None]
    columns = xp.column_stack(system.weighted())
    fixed, width = stop_gradient(columns), columns.shape[1]
    spanned = fixed if errors.drift is None else xp.column_stack([fixed, weights * errors.drift])
    size = spanned.shape[1]
    cuts = np.linspace(0, len(spanned), stretches + 1).astype(int)
    parts = [slice(*pair) for pair in itertools.pairwise(cuts)]
    padded = (xp.pad(spanned[rows], ((0, max(size - len(spanned), 0)), (0, 0))) for rows in parts)
    bases = [linalg.orthonormal(block)[: len(spanned)] for block in padded]

    def down(array: NumArray) -> NumArray:
        pairs = zip(bases, parts, strict=True)
        return xp.concatenate([basis.T @ array[..., rows, :] for basis, rows in pairs], axis=-2)

    def up(array: NumArray) -> NumArray:
        pairs = zip(bases, xp.split(array, stretches, axis=-2), strict=True)
        return xp.concatenate([basis @ block for basis, block in pairs], axis=-2)

    def inside(array: NumArray) -> NumArray:
        return xp.pad(down(array), ((0, width), (0, 0)))

    def whole(arrays: NumArray) -> NumArray:
        arrays = weights * arrays
        within = down(arrays)
        outside = linalg.triangle((arrays - up(within)).reshape(-1, width))
        shared = xp.broadcast_to(
            outside / np.sqrt(max(len(arrays), 1)), (len(arrays), width, width)
        )
        return xp.concatenate([within, shared], axis=1)

    def together(shapes: NumArray | None) -> NumArray | None:
        """Shapes may cancel, so they share one basis. What that misses only hides them better."""
        if shapes is None:
            return None
        shapes = weights * shapes
        within = down(shapes)
        outside = xp.pad(shapes - up(within), ((0, 0), (0, max(width - len(fixed), 0)), (0, 0)))
        every = ratio(outside, norm(fixed)).swapaxes(0, 1).reshape(outside.shape[1], -1)
        mixes = signs(hashed(np.arange(every.shape[1] * width))).reshape(-1, width)
        strongest = linalg.orthonormal(every @ (every.T @ linalg.orthonormal(every @ mixes)))
        return xp.concatenate([within, strongest.T @ outside], axis=1)

    smaller = inside(columns)
    if is_traced(columns):
        # A change D leaves the span by E, and adds EᵀE to RᵀR. This keeps second derivatives true.
        change, upper = columns - fixed, stop_gradient(smaller)[:width]
        leaving = change - up(down(change))
        flat = xp.abs(xp.diag(upper)) <= EPS**2 * norm(fixed)
        bend = linalg.solve_upper(xp.triu(upper) + xp.diag(1.0 * flat), xp.eye(width)).T
        smaller += xp.pad(bend @ (leaving.T @ leaving) / 2, ((0, size), (0, 0)))
    rows, noise = np.ones((len(smaller), 1)), errors.target_noise
    if noise is not None:
        # Along any one direction the noise is at most the largest row's.
        noise, inner = weights * noise, np.arange(len(rows))[:, None] < size
        rest = xp.maximum(norm(noise) ** 2 - size * noise.max(axis=0) ** 2, 0.0)
        noise = xp.where(inner, noise.max(axis=0), xp.sqrt(rest / width))
    return system.with_columns(
        smaller,
        dataclasses.replace(
            errors,
            weights=xp.ones(len(rows)),
            bound=rows * norm(weights * errors.bound) / np.sqrt(len(rows)),
            draws=whole(errors.draws) if len(errors.draws) else xp.zeros((0, *smaller.shape)),
            jacobian=linalg.triangle(errors.jacobian),
            deviation=None if errors.deviation is None else whole(errors.deviation[None])[0],
            stray=None if errors.stray is None else whole(errors.stray[None])[0],
            drift=None if errors.drift is None else inside(weights * errors.drift),
            accumulated=None if errors.accumulated is None else whole(errors.accumulated),
            biases=together(errors.biases),
            slow=together(errors.slow),
            lags=together(errors.lags),
            alternatives=together(errors.alternatives),
            target_noise=noise,
            equations=errors.counted,
            shots=xp.ones(()) if errors.shots is None else errors.shots,
        ),
    )
