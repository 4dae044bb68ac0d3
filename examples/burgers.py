"""Monte Carlo and design on a time-dependent PDE, through a differentiable solver of your own."""

import jax
import jax.numpy as jnp
import numpy as np

import jid

jax.config.update("jax_enable_x64", True)

x, t = np.linspace(0, 2 * np.pi, 48, endpoint=False), np.linspace(0, 1, 41)
wavenumbers, step = np.arange(25), t[1]
angles = np.outer([1, 2, 3], x)
modes = np.concatenate([np.sin(angles), np.cos(angles)])
formula = "dt(u) ~ dx(u) + dx(u^2) + dx(u, 2)"


def solve(amplitudes):
    """Burgers' equation on a ring, by Fourier derivatives and the classical Runge–Kutta method."""

    def rate(u):
        flux = 0.1j * wavenumbers * jnp.fft.rfft(u) - jnp.fft.rfft(u**2) / 2
        return jnp.fft.irfft(1j * wavenumbers * flux)

    def advance(u, _):
        k1 = rate(u)
        k2 = rate(u + step / 2 * k1)
        k3 = rate(u + step / 2 * k2)
        k4 = rate(u + step * k3)
        return u + step / 6 * (k1 + 2 * k2 + 2 * k3 + k4), u

    _, u = jax.lax.scan(advance, amplitudes @ modes, length=len(t))
    return jid.Samples({"t": t, "x": x}, {"u": u})


# The test functions are chosen once, on a typical solution, so that every trial shares them.
typical = jnp.array([0.3, 0.15, 0.1, 0.0, 0.1, 0.05])
plan = jid.plan(solve(typical), formula, noise=1e-3)


def experiment(amplitudes):
    return jid.assemble(solve(amplitudes), formula, noise=1e-3, plan=plan)


key = jax.random.key(0)
study = jid.monte_carlo(experiment, jid.Gaussian(np.zeros(6), 0.15), trials=32, key=key)
print(study, end="\n\n")

# The gradient passes through the solver and the weak form.
best = jid.design(experiment, typical, project=jid.limit_rms(0.15), starts=2, steps=30, key=key)
print(best, end="\n\n")

errors = {}
for name, amplitudes in {"typical": typical, "designed": best.input}.items():
    u = solve(amplitudes).variables["u"] + 1e-3 * np.random.default_rng(0).normal(size=(41, 48))
    fit = jid.identify(jid.Samples({"t": t, "x": x}, {"u": u}), formula)
    errors[name] = np.linalg.norm(fit["dt(u)"].standard_errors)
    print(f"From the {name} start, with noise, the standard errors are {errors[name]:.1e} in all")
