"""Run, identify, design from the identified model, and run again; beside random second runs."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import jid

jax.config.update("jax_enable_x64", True)

SPAN, NOISE = (0.0, 10.0), 1e-3
FORMULA = "dt(v) ~ f + poly(u, v, degree=3)"
TRUTH = {"f": 1.0, "u": -1.0, "v": -0.2, "u^3": -1.0}
random = np.random.default_rng(0)
allowed = jid.limit_rms(0.3)


def laboratory(force):
    """The real system, which the design never sees."""
    push = jax.jit(lambda t: force(t))

    def field(t, state):
        u, v = state
        return [v, push(t) - 0.2 * v - u - u**3]

    t = np.linspace(*SPAN, 501)
    states = solve_ivp(field, SPAN, [0, 0], "DOP853", t, rtol=1e-10, atol=1e-12).y
    u, v = states + NOISE * random.normal(size=states.shape)
    return jid.Samples({"t": t}, {"u": u, "v": v, "f": force(t)})


def random_force():
    return allowed(jid.FourierSeries(*random.normal(size=(2, 9)), period=10.0))


def error(runs):
    (equation,) = jid.identify(runs, FORMULA).equations
    truth = [TRUTH.get(term, 0.0) for term in equation.terms]
    return np.sqrt(np.mean((equation.coefficients - truth) ** 2))


force = random_force()
first = laboratory(force)
model = jid.Model(jid.identify(first, ["dt(u) ~ v", FORMULA]))
plausible = model.ensemble(
    SPAN, lambda f: (jnp.zeros(2), {"f": f}), formula=FORMULA, samples=501, key=jax.random.key(0)
)
best = jid.design(
    plausible,
    force,
    project=allowed,
    given=jid.assemble(first, FORMULA, inputs=["f"]),
    noise=NOISE,
    steps=40,
    key=jax.random.key(1),
)
print(best)

by_chance = np.median([error([first, laboratory(random_force())]) for _ in range(9)])
by_design = error([first, laboratory(best.input)])
print(f"RMS coefficient error after one run: {error([first]):.1e}")
print(f"  with a random second run (median of 9): {by_chance:.1e}")
print(f"  with the designed second run: {by_design:.1e}")
