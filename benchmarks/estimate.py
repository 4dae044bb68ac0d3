"""`estimate` on six simulated mechanisms, with no guess: its accuracy, or its speed.

python benchmarks/estimate.py [--draws 100]
python benchmarks/estimate.py --speed

The reference is least squares on SciPy's linearisation at the truth. For speed, the
rivals are told the noise and the signs, start within a factor of ten of the truth, and stop at
the first start that reaches the reference's optimum. jid is told nothing, and also certifies.
"""

import argparse
import contextlib
import time
import warnings

import jax
import numpy as np
from mechanisms import CASES, Case
from scipy.optimize import least_squares
from tables import show

import jid

# A fit has reached the optimum if its χ² is within this of the reference's.
CLOSE = 2.0
SECONDS_FOR_A_RIVAL = 12.0


def slopes_of(case: Case) -> np.ndarray:
    """The record's derivatives at the truth, in units of its noise, by SciPy."""
    truth, simulated = np.array(list(case.truth.values())), case.simulator()
    changes = [simulated(truth + step) - simulated(truth - step) for step in 1e-7 * np.diag(truth)]
    return np.reshape(changes, (len(truth), -1)).T / (2e-7 * truth)


def accuracy(name: str, case: Case, draws: int) -> dict:
    truth, simulated = np.array(list(case.truth.values())), case.simulator()
    model, exact, slopes = case.model, simulated(truth), slopes_of(case)
    inverse, rows = np.linalg.pinv(slopes * truth) * truth[:, None], []
    least = np.linalg.norm(inverse, axis=1)
    for seed in range(draws):
        record = exact + (errors := np.random.default_rng(seed).normal(size=exact.shape))
        ideal = inverse @ errors.ravel()
        optimum = np.sum((errors.ravel() - slopes @ ideal) ** 2)
        fit = jid.estimate(model, case.samples(record), known=case.known, key=jax.random.key(seed))
        values, errors, bounds = (
            np.array([own[name] for name in case.truth])
            for own in (fit.values, fit.standard_errors, fit.error_bounds)
        )
        # A chaotic run cannot be repeated from its start, so it gives its own residuals.
        sensors = zip(fit.summary.sensors.values(), case.noise, strict=True)
        own = sum(s.samples * (s.residual / noise) ** 2 for s, noise in sensors)
        squares = own if "chaotic" in name else np.sum((simulated(values) - record) ** 2)
        reached = squares < optimum + CLOSE
        rows.append((reached, fit.certified, values - truth, errors, bounds, ideal))
    reached, certified, off, errors, bounds, theirs = map(np.array, zip(*rows, strict=True))
    ratios = [np.sqrt(np.mean(own**2, axis=0)) / least for own in (off, theirs)]
    return {
        "model": name,
        "optimum": f"{reached.sum()} of {draws}",
        "certified": certified.sum(),
        "worst RMS error ÷ Cramér–Rao": f"{ratios[0].max():.2f}",
        "the reference's": f"{ratios[1].max():.2f}",
        "95 % intervals cover": f"{100 * np.mean(abs(off) < 1.96 * errors):.1f} %",
        "broken bounds": np.sum(abs(off) > bounds),
        "median bound ÷ standard error": f"{np.median(bounds / errors):.0f}",
    }


def by_scipy(case: Case) -> tuple:
    simulated = case.simulator(rtol=1e-8)
    return lambda point: simulated(point).ravel(), None


def by_casadi(case: Case) -> tuple:
    """CVODES, with exact derivatives."""
    import casadi

    model, point = case.model, casadi.MX.sym("point", len(case.truth))
    y, p = casadi.SX.sym("y", len(model.states)), casadi.SX.sym("p", len(model.parameters))
    system = {"x": y, "p": p, "ode": casadi.vertcat(*case.rates(y, p))}
    options = {"reltol": 1e-8, "abstol": 1e-11, "max_num_steps": 5_000}
    options |= {"disable_internal_warnings": True, "show_eval_warnings": False}
    flow = casadi.integrator("flow", "cvodes", system, case.times[0], list(case.times), options)
    every = case.known | dict(zip(case.truth, casadi.vertsplit(point), strict=True))
    start, values = (
        casadi.vertcat(*map(every.get, own)) for own in (model.starts, model.parameters)
    )
    seen = flow(x0=start, p=values)["xf"][case.seen, :]
    seen = casadi.vec((casadi.log(seen) if case.proportional else seen) / casadi.DM(case.noise))
    value, slopes = (
        casadi.Function("f", [point], [f]) for f in (seen, casadi.jacobian(seen, point))
    )
    return lambda own: value(own).full().ravel(), lambda own: slopes(own).full()


def from_random_starts(case: Case, rival, record: np.ndarray, least: float) -> str:
    """The time spent for each start that reaches the optimum."""
    truth, (value, slopes) = np.array(list(case.truth.values())), rival(case)
    random, hits, tries, start = np.random.default_rng(0), 0, 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < SECONDS_FOR_A_RIVAL and hits < 30:
        tries += 1
        with contextlib.suppress(ValueError, RuntimeError, np.linalg.LinAlgError):
            found = least_squares(
                lambda z: value(truth * np.exp(z)) - record.ravel(),
                np.log(10) * random.uniform(-1, 1, len(truth)),
                (lambda z: slopes(truth * np.exp(z)) * truth * np.exp(z)) if slopes else "2-point",
                diff_step=1e-5,
                ftol=1e-5,
                max_nfev=60,
            )
            hits += 2 * found.cost < least + CLOSE
    return f"{spent / hits:.3f} ({hits} of {tries})" if hits else f"over {spent:.0f} (0 of {tries})"


def speed(name: str, case: Case) -> dict:
    truth, simulated, times = np.array(list(case.truth.values())), case.simulator(), []
    record = simulated(truth)
    record += np.random.default_rng(0).normal(size=record.shape)
    best = least_squares(
        lambda z: (simulated(z * truth) - record).ravel(), truth**0, diff_step=1e-7, ftol=1e-5
    )
    for seed in range(8):
        start = time.perf_counter()
        jid.estimate(case.model, case.samples(record), known=case.known, key=jax.random.key(seed))
        times.append(time.perf_counter() - start)
    return {
        "model": name,
        "jid, first call, s": f"{times[0]:.2f}",
        "jid, s": f"{np.median(times[1:]):.3f}",
        "SciPy, s": from_random_starts(case, by_scipy, record, 2 * best.cost),
        "CasADi, s": from_random_starts(case, by_casadi, record, 2 * best.cost),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--only", default="", help="Part of a model's name.")
    options = parser.parse_args()
    cases = [pair for pair in CASES.items() if options.only in pair[0]]
    if options.speed:
        show("Time to the optimum", [speed(*pair) for pair in cases])
    else:
        show("Accuracy", [accuracy(*pair, options.draws) for pair in cases])
