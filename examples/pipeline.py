"""jid inside your own JAX code: your simulation, your `jit`, your `vmap`."""

import jax
import jax.numpy as jnp

import jid

jax.config.update("jax_enable_x64", True)

t = jnp.linspace(0.0, 5.0, 501)


def simulate(start):
    """Logistic growth, x′ = 2x − x², in closed form."""
    return 2 * start / (start + (2 - start) * jnp.exp(-2 * t))


def identify(start):
    data = jid.Samples({"t": t}, {"x": simulate(start)})
    return jid.recover(jid.assemble(data, "dt(x) ~ x + x^2"))


# The third run rests at an equilibrium, and the last is broken. Neither spoils the batch.
starts = jnp.array([0.1, 0.5, 2.0, jnp.nan])
recoveries = jax.jit(jax.vmap(identify))(starts)

for start, found, status in zip(
    starts, recoveries.coefficients[..., 0], recoveries.certificate.status[:, 0], strict=True
):
    print(f"from {start}: {jid.Status(int(status))} {found.round(9)}")
