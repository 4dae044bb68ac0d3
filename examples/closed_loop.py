"""Run, fit and design the next run, until every parameter is known well enough."""

import jax
import numpy as np
from scipy.integrate import solve_ivp

import jid

jax.config.update("jax_enable_x64", True)

PRECISION, NOISE, MOST_RUNS = 1.5e-3, 0.02, 100
model = jid.Mechanism("dt(x, 2) = b*u - k*x - c*dt(x) - a*x^3", inputs=["u"])
rig = jid.Rig(30.0, {"u": (-1, 1)}, start={"x": 0, "dt(x)": 0}, hold=1.0, samples=301, noise=NOISE)


def laboratory(drive, random):
    """The real apparatus, which the design never sees."""

    def field(t, state):
        x, v = state
        return [v, u[min(int(t / 0.1), 299)] - x - 0.2 * v - x**3]

    t = np.linspace(0, 30, 301)
    u = np.asarray(drive(t))
    x, _ = solve_ivp(field, (0, 30), [0, 0], t_eval=t, rtol=1e-8, atol=1e-10).y
    return jid.Samples({"t": t}, {"x": x + NOISE * random.normal(size=301), "u": u})


def at_random(fit, random):
    return jid.HeldLevels(random.choice([-1.0, 1.0], 30), hold=1.0)


def designed(fit, random):
    key = jax.random.key(random.integers(2**31))
    return jid.design_run(fit, rig, pooled=True, key=key).inputs["u"]


def runs_needed(next_input, seed=0):
    random, guess = np.random.default_rng(seed), None
    runs = [laboratory(at_random(None, random), random)]
    while True:
        fit = jid.estimate(model, runs, known={"x(0)": 0, "dt(x)(0)": 0}, guess=guess)
        guess = fit.values
        worst = max(fit.standard_errors[name] / abs(value) for name, value in guess.items())
        print(f"After {len(runs)} run(s), the largest relative error is {worst:.3%}")
        if worst <= PRECISION or len(runs) == MOST_RUNS:
            return len(runs)
        runs.append(laboratory(next_input(fit, random), random))


if __name__ == "__main__":
    needed = runs_needed(designed)
    print(f"{needed} runs give every parameter to {PRECISION:.2%}")
