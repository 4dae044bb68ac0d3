"""The solver for a circulant G, whose singular vectors are the Fourier modes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.base.arrays import EPS, norm, ratio
from jid.solver.bounds import STANDARD_ERRORS, budget, feedback
from jid.solver.certificate import Certificate, Status
from jid.solver.rank import CLEAR
from jid.solver.recover import Recovery


@jax.jit
def deconvolve(
    kernels: Float[Array, "shots n"], targets: Float[Array, "shots n"], rounding: float, noise: Any
) -> Recovery:
    """Solve kernel ∗ c = target, circularly and for all shots, as `recover` would.

    The data were computed to a relative `rounding`, and each target holds `noise`.
    """
    valid = jnp.isfinite(kernels).all() & jnp.isfinite(targets).all()
    sizes = [norm(jax.lax.stop_gradient(array), (0, 1)) for array in (kernels, targets)]
    column, target = (jnp.where(size > 0, size, 1.0) for size in sizes)
    gains, wanted = jnp.fft.fft(kernels / column), jnp.fft.fft(targets / target)
    shots, count = kernels.shape
    power = jnp.sum(gains.real**2 + gains.imag**2, axis=0)
    strengths = jnp.sqrt(jax.lax.stop_gradient(power))
    error = rounding + EPS * (8 + np.log2(count))
    clearance = ratio(strengths, error * strengths.max())
    kept = clearance > CLEAR
    inverse = ratio(jnp.ones(count), power * kept)
    spectrum = inverse * jnp.sum(gains.conj() * wanted, axis=0)
    solution = jnp.fft.ifft(spectrum).real

    residual = norm(jnp.abs(wanted - gains * spectrum), (0, 1)) / np.sqrt(count)
    known, level = error * (1 + jnp.abs(solution).sum()), noise / target
    spare = shots * count - kept.sum()
    size, explainable = budget(residual, known, level * np.sqrt(targets.size), spare, jnp.zeros(()))
    # Every row of G⁺ has the same length.
    bound = jnp.sqrt(inverse.mean()) * (size + STANDARD_ERRORS * level) * feedback(clearance.min())
    status = jnp.select(
        [~valid, residual > explainable, ~kept.all()],
        [Status.INVALID, Status.MISFIT, Status.NOT_IDENTIFIABLE],
        Status.CERTIFIED,
    )
    ordered = -jnp.sort(-strengths)
    certificate = Certificate(
        status=status,
        rank=kept.sum(),
        error_bounds=jnp.full(
            count, jnp.where(status == Status.CERTIFIED, bound * target / column, jnp.inf)
        ),
        residual=jnp.where(valid, residual, jnp.nan),
        singular_values=ordered,
        clearance=ratio(ordered, error * ordered[0]),
    )
    coefficients = jnp.where(valid, solution * target / column, jnp.nan)
    return Recovery(coefficients, jax.lax.stop_gradient(certificate))
