"""The solver for a circulant G, whose singular vectors are the Fourier modes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jid.runtime.arrays import EPS, norm, ratio
from jid.solver.margins import ROUNDINGS
from jid.solver.rank import CLEAR
from jid.solver.recover import Recovery
from jid.solver.structured.modes import ModalFit, certified, size_of


@jax.jit
def deconvolve(
    kernels: Float[Array, "shots n"],
    targets: Float[Array, "shots n"],
    rounding: float,
    noise: Array,
) -> Recovery:
    """Solve kernel ∗ c = target, circularly and for all shots, as `recover` would.

    The data were computed to a relative `rounding`, and each target holds `noise`.
    """
    valid = jnp.isfinite(kernels).all() & jnp.isfinite(targets).all()
    column, target, count = size_of(kernels), size_of(targets), kernels.shape[1]
    gains, wanted = jnp.fft.fft(kernels / column), jnp.fft.fft(targets / target)
    power = jnp.sum(gains.real**2 + gains.imag**2, axis=0)
    strengths = jnp.sqrt(jax.lax.stop_gradient(power))
    error = rounding + EPS * (ROUNDINGS + np.log2(count))
    clearance = ratio(strengths, error * strengths.max())
    kept = clearance > CLEAR
    inverse = ratio(jnp.ones(count), power * kept)
    spectrum = inverse * jnp.sum(gains.conj() * wanted, axis=0)
    solution = jnp.fft.ifft(spectrum).real
    # Every mode has an equal share in every coefficient.
    fit = ModalFit(
        solution=solution,
        clearance=clearance,
        gains=jnp.sqrt(inverse.mean()),
        leaks=jnp.where(kept.all(), 0.0, jnp.inf),
        residual=norm(jnp.abs(wanted - gains * spectrum), (0, 1)) / np.sqrt(count),
        known=error * (1 + jnp.abs(solution).sum()),
    )
    return certified(fit, targets.size, noise / target, target / column, valid)
