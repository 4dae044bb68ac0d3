"""Time and memory of `identify` on long series and a large field, each in a fresh process."""

import tempfile
import time
from pathlib import Path

import numpy as np
from processes import in_fresh_processes, peak_gigabytes
from scipy.integrate import odeint
from tables import show

import jid

LORENZ = "dt(x), dt(y), dt(z) ~ poly(x, y, z, degree=2)"
LORENZ_TRUTH = [{"x": -10, "y": 10}, {"x": 28, "y": -1, "x*z": -1}, {"z": -8 / 3, "x*y": 1}]
POWERS = ("u", "u^2", "u^3")
SLOPES = [
    f"d{axis}({power}, {order})" for axis in "xy" for order in range(1, 5) for power in POWERS
]
FIELD = "dt(u) ~ " + " + ".join(["1", *POWERS, *SLOPES, "dx(dy(u))", "x^2*u"])
FIELD_TRUTH = [{"dx(u, 1)": -0.5, "dx(u, 2)": 0.02, "dy(u, 2)": 0.01}]


def write_records(folder: Path) -> list[tuple]:
    def lorenz(s, _):
        return 10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]

    random, t = np.random.default_rng(0), 0.01 * np.arange(1_000_000)
    clean = odeint(lorenz, [1, 1, 1], t, rtol=1e-10, atol=1e-10).T
    rough = np.where(
        random.random(clean.shape) < 0.02, np.nan, clean + 0.1 * random.normal(size=clean.shape)
    )
    series = {
        "Lorenz, 10⁵": clean[:, :100_000],
        "Lorenz, 10⁶": clean,
        "Lorenz, 10⁶, noise 0.1, 2 % NaN": rough,
    }
    cases = []
    for name, states in series.items():
        np.savez(
            folder / f"{len(cases)}.npz",
            t=t[: states.shape[1]],
            **dict(zip("xyz", states, strict=True)),
        )
        cases.append((name, folder / f"{len(cases)}.npz", LORENZ, LORENZ_TRUTH))

    x, t = np.linspace(0, 2 * np.pi, 256, endpoint=False), np.linspace(0, 2, 200)
    kx, ky = np.fft.fftfreq(256, 1 / 256)[:, None], np.arange(129)
    start = 20 * np.fft.rfft2(random.normal(size=(256, 256))) * np.exp(-(kx**2 + ky**2) / 60)
    rates = -0.5j * kx - 0.02 * kx**2 - 0.01 * ky**2
    u = np.stack([np.fft.irfft2(start * np.exp(rates * each)) for each in t], axis=-1)
    np.savez(folder / "field.npz", x=x, y=x, t=t, u=u + 0.02 * random.normal(size=u.shape))
    return [*cases, ("256 × 256 × 200, noise 0.02", folder / "field.npz", FIELD, FIELD_TRUTH)]


def measure(name, path, formula, truth):
    data = jid.read(path, axes=["x", "y", "t"] if "field" in path.name else None)
    started = time.perf_counter()
    fit = jid.identify(data, formula)
    seconds = time.perf_counter() - started
    errors = [
        value - side.get(term, 0)
        for equation, side in zip(fit.equations, truth, strict=True)
        for term, value in zip(equation.terms, equation.coefficients, strict=True)
    ]
    return {
        "record": name,
        "terms": len(fit.equations[0].terms),
        "certified": fit.certified,
        "largest error": f"{np.abs(errors).max():.1e}",
        "seconds": f"{seconds:.1f}",
        "peak GB": peak_gigabytes(),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # A child inherits its parent's peak memory, so the parent makes no data.
        (cases,) = in_fresh_processes(write_records, [(Path(folder),)])
        show("identify, with compilation", in_fresh_processes(measure, cases))
