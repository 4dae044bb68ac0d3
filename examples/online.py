"""Identification as the data arrive: a compressed system is the carry of `jax.lax.scan`."""

import jax
import jax.numpy as jnp

import jid

jax.config.update("jax_enable_x64", True)

FORMULA = "dt(x, 2) ~ x + dt(x)"

# A noisy record of x″ = −4.01x − 0.2x′, which arrives in 12 chunks of 200 samples.
times = 0.01 * jnp.arange(2_400).reshape(12, 200)
noise = 0.01 * jax.random.normal(jax.random.key(0), times.shape)
readings = jnp.exp(-0.1 * times) * jnp.cos(2 * times) + noise

first = jid.Samples({"t": times[0]}, {"x": readings[0]})
plan = jid.plan(first, FORMULA)


def take_in(seen, chunk):
    t, x = chunk
    new = jid.assemble(jid.Samples({"t": t}, {"x": x}), FORMULA, plan=plan)
    seen = jid.compress(jid.stack([seen, new]))
    return seen, jid.recover(seen)


start = jid.compress(jid.assemble(first, FORMULA, plan=plan))
last, history = jax.lax.scan(take_in, start, (times[1:], readings[1:]))

for end, found in zip(times[1:, -1], history.coefficients[..., 0], strict=True):
    print(f"t = {end:5.2f}: {found.round(3)}")
print(jid.Status(int(history.certificate.status[-1, 0])), history.coefficients[-1, :, 0].round(2))
print(f"The carry keeps its size: {start.G.shape == last.G.shape}")
