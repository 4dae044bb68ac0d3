"""How much noise can an experiment stand? One study for each level; only the first compiles."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jid

jax.config.update("jax_enable_x64", True)


def predation(t, state, args):
    x, y = state
    return [x - 0.5 * x * y, 0.25 * x * y - 0.8 * y]


formula = "dt(x), dt(y) ~ poly(x, y, degree=2)"
experiment = jid.ODEExperiment(predation, formula, ("x", "y"), (0.0, 20.0), samples=401)
starts, key = jid.Gaussian([6.0, 2.0], 0.5), jax.random.key(0)
# The rows are the terms 1, x, y, x², xy and y².
truth = np.array([[0, 0], [1, 0], [0, -0.8], [0, 0], [-0.5, 0.25], [0, 0]])

levels, errors, bounds, shares = np.geomspace(1e-4, 0.3, 12), [], [], []
for level in levels:
    study = jid.monte_carlo(experiment, starts, 1_000, key=key, noise=level)
    errors.append(np.median(np.abs(study.coefficients - truth).max(axis=(1, 2))))
    bounds.append(np.median(study.certificate.error_bounds.max(axis=(1, 2))))
    shares.append(study.certified_share)
    print(f"noise {level:.1e}: error {errors[-1]:.1e}, {shares[-1]:.0%} certified")

figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
left.loglog(levels, bounds, "s--", label="largest bound")
left.loglog(levels, errors, "o-", label="largest error")
left.set(xlabel="noise", ylabel="median over the trials")
left.legend()
right.semilogx(levels, 100 * np.array(shares), "o-")
right.set(xlabel="noise", ylabel="certified, %")
figure.savefig("noise_sweep.png")
