"""Noisy ODEs: `refine` against the Cramér–Rao bound, and term selection, beside the peers.

python benchmarks/noise.py [--draws 100]
"""

import argparse
import contextlib
import io
import itertools
import warnings

import jax
import numpy as np
import pysindy
import wias
from noisy_systems import SYSTEMS, System
from tables import show

import jid

LEVELS = (0.01, 0.1, 0.2)
TUNING_DRAWS = 10


def samples(system: System, states: np.ndarray) -> jid.Samples:
    return jid.Samples({"t": system.times}, dict(zip(system.names, states, strict=True)))


def joined(fit: jid.Fit, name: str = "coefficients") -> np.ndarray:
    return np.concatenate([getattr(equation, name) for equation in fit.equations])


def with_wias(system: System, states: np.ndarray, count: int) -> np.ndarray:
    basis, found = wias.make_test_basis(system.times, count), []
    for index, side in enumerate(system.sides):

        def library(rows, side=side):
            return system.terms(side, rows.T).T, list(side)

        with contextlib.redirect_stdout(io.StringIO()):
            G, b = wias.build_weak_system([states.T], system.times, basis, library, index)[:2]
            found.append(wias.CPQR_solver(G, b))
    return np.concatenate(found)


def weak_library(system: System, degree: int, share: float) -> pysindy.WeakPDELibrary:
    """200 test functions, each reaching this share of the span to either side."""
    np.random.seed(0)
    polynomials = pysindy.PolynomialLibrary(degree=degree)
    return pysindy.WeakPDELibrary(
        polynomials, spatiotemporal_grid=system.times, K=200, H_xt=share * system.end
    )


def monomials(system: System, degree: int) -> list[str]:
    each = (itertools.combinations_with_replacement(system.names, k) for k in range(degree + 1))
    return ["".join(factors) for factors in itertools.chain(*each)]


def with_pysindy(system: System, states: np.ndarray, library: pysindy.WeakPDELibrary) -> np.ndarray:
    """Least squares on the true terms among its weak columns."""
    G, b = np.asarray(library.fit_transform(states.T)), library.convert_u_dot_integral(states.T)
    places = ([monomials(system, 3).index(term) for term in side] for side in system.sides)
    return np.concatenate([np.linalg.lstsq(G[:, own], b[:, k])[0] for k, own in enumerate(places)])


def accuracy(name: str, system: System, draws: int):
    clean, slopes, truth = system.solve(), system.sensitivities(), system.truth
    unit_bound = np.sqrt(np.trace(np.linalg.inv(slopes.T @ slopes)[: len(truth), : len(truth)]))
    libraries = [weak_library(system, 3, share) for share in (0.01, 0.025, 0.06, 0.15, 0.3)]
    peers = {"wias": (with_wias, (10, 20, 40, 80)), "PySINDy": (with_pysindy, libraries)}

    def size(found) -> float:
        return np.sqrt(np.mean(np.sum((np.array(found) - truth) ** 2, axis=1)))

    for level in LEVELS:
        noise, random = level * np.sqrt(np.mean(clean**2)), np.random.default_rng(0)
        records = clean + noise * random.normal(size=(draws + TUNING_DRAWS, *clean.shape))
        weak, fits = [], []
        for record in records[:draws]:
            data = samples(system, record)
            weak.append(jid.identify(data, system.formulas))
            fits.append(jid.refine(weak[-1], data))
        # Maximum likelihood to first order, on the same draws.
        ideal = (
            truth
            + np.linalg.lstsq(slopes, (records[:draws] - clean).reshape(draws, -1).T)[0][
                : len(truth)
            ].T
        )
        found = {
            "ideal": ideal,
            "refined": list(map(joined, fits)),
            "weak": list(map(joined, weak)),
        }
        for peer, (run, settings) in peers.items():
            best = min(
                settings,
                key=lambda s, run=run, r=records: size([run(system, y, s) for y in r[draws:]]),
            )
            found[peer] = [run(system, record, best) for record in records[:draws]]
        done = [fit for fit in fits if fit.refined]
        inside = [
            np.abs(joined(fit) - truth) <= 1.96 * joined(fit, "standard_errors") for fit in done
        ]
        yield {
            "system": name,
            "noise": f"{100 * level:.0f} %",
            "bound": f"{noise * unit_bound / np.linalg.norm(truth):.1e}",
            **{how: f"{size(each) / (noise * unit_bound):.3g}" for how, each in found.items()},
            "cover": f"{100 * np.mean(inside):.0f} %",
            "converged": len(done),
            "bounds broken": sum(
                np.any(np.abs(joined(f) - truth) > joined(f, "error_bounds")) for f in fits
            ),
        }


def selection(draws: int) -> list[dict]:
    system = SYSTEMS["Lorenz"]._replace(samples=10_001)
    clean, random = system.solve(), np.random.default_rng(1)
    noise = 0.1 * np.sqrt(np.mean(clean**2))
    records = clean + noise * random.normal(size=(draws + 2 * TUNING_DRAWS, *clean.shape))
    wanted = [set(side) for side in system.sides]

    def ours(record) -> bool:
        formula = "dt(x), dt(y), dt(z) ~ poly(x, y, z, degree=3)"
        fit = jid.identify(samples(system, record), formula, select=True)
        return [{term.replace("*", "") for term in each.terms} for each in fit.equations] == wanted

    def theirs(record, library, threshold) -> bool:
        G, b = np.asarray(library.fit_transform(record.T)), library.convert_u_dot_integral(record.T)
        kept = pysindy.STLSQ(threshold=threshold, alpha=0).fit(G, b).coef_ != 0
        return [set(itertools.compress(monomials(system, 3), row)) for row in kept] == wanted

    settings = itertools.product(
        (weak_library(system, 3, s) for s in (0.01, 0.025, 0.06)), (0.05, 0.1, 0.2, 0.4, 0.6)
    )
    best = max(settings, key=lambda own: sum(theirs(record, *own) for record in records[draws:]))
    return [
        {
            "jid": sum(map(ours, records[:draws])),
            f"PySINDy, threshold {best[1]}": sum(
                theirs(record, *best) for record in records[:draws]
            ),
        }
    ]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=100)
    draws = parser.parse_args().draws
    show(f"Draws of {draws} with exactly Lorenz's seven terms, at 10 % noise", selection(draws))
    rows = [row for name, system in SYSTEMS.items() for row in accuracy(name, system, draws)]
    show("RMS coefficient error over the Cramér–Rao bound", rows)
