"""Does a random forcing identify a Duffing oscillator from rest, whatever its stiffness?"""

import jax
import jax.numpy as jnp
import numpy as np

import jid

jax.config.update("jax_enable_x64", True)


def duffing(t, state, args):
    u, v = state
    return jnp.array([v, args["force"](t) - 0.2 * v - args["stiffness"] * u - u**3])


experiment = jid.ODEExperiment(
    duffing,
    "f ~ dt(v) + poly(u, v, degree=3)",
    states=("u", "v"),
    span=(0.0, 20.0),
    setup=lambda input: (jnp.zeros(2), input),
    signals={"f": lambda t, state, args: args["force"](t)},
)
samplers = {
    "force": jid.gaussian_process((0.0, 20.0), length_scale=1.0),
    "stiffness": jid.Gaussian(1.0, 0.2),
}
study = jid.monte_carlo(experiment, samplers, trials=500, key=jax.random.key(0))
print(study)

found = study.coefficients[:, study.terms.index("u"), 0]
print(f"Largest error in the stiffness: {np.abs(found - study.inputs['stiffness']).max():.0e}")
