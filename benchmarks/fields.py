"""Burgers and Kuramoto–Sivashinsky from gridded data, with 16 terms; the latter beside PySINDy.

python benchmarks/fields.py FOLDER [--draws 100]
"""

import argparse
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pysindy
from tables import show

import jid

TERMS = ["1", *(f"dx({p}, {k})" if k else p for k in range(5) for p in ("u", "u^2", "u^3"))]
FORMULA = "dt(u) ~ " + " + ".join(TERMS)
EQUATIONS = {
    "burgers.mat": {"dx(u^2, 1)": -0.5, "dx(u, 2)": 0.1},
    "kuramoto_sivishinky.mat": {"dx(u^2, 1)": -0.5, "dx(u, 2)": -1.0, "dx(u, 4)": -1.0},
}


def record(path: Path, level: float = 0.0, seed: int = 0) -> jid.Samples:
    data = jid.read(path)
    u = np.asarray(data.values[0])
    noise = level * np.sqrt(np.mean(u**2)) * np.random.default_rng(seed).normal(size=u.shape)
    return jid.Samples(data.axes, {"u": u + noise})


def error(equation: jid.Equation, truth: dict) -> np.ndarray:
    return np.abs(equation.coefficients - [truth.get(term, 0.0) for term in equation.terms])


def selection(path: Path, level: float, draws: int) -> dict:
    truth = EQUATIONS[path.name]
    fits = [
        jid.identify(record(path, level, seed), FORMULA, select=True).equations[0]
        for seed in range(draws)
    ]
    right = [each for each in fits if set(each.terms) == set(truth)]
    errors = [np.max(error(each, truth) / np.abs([truth[t] for t in each.terms])) for each in right]
    return {
        "data": path.name,
        "noise": f"{100 * level:.0f} %",
        "right terms": len(right),
        "largest relative error: median": f"{100 * np.median(errors):.2g} %",
        "within 2 %": int(np.sum(np.array(errors) <= 0.02)),
        "certified": sum(each.status == jid.Status.CERTIFIED for each in fits),
        "bounds broken": sum(np.any(error(each, truth) > each.error_bounds) for each in fits),
    }


def race(path: Path) -> list[dict]:
    """PySINDy's dictionary has u^j times each derivative of u, where u·u_x is ½ (u²)_x."""
    data, truth = record(path), EQUATIONS[path.name]
    x, t, u = (np.asarray(array) for array in (*data.coordinates, *data.values))

    def ours() -> float:
        return error(jid.identify(data, FORMULA).equations[0], truth).max()

    def theirs(count: int, order: int) -> float:
        np.random.seed(0)
        library = pysindy.WeakPDELibrary(
            pysindy.PolynomialLibrary(degree=2, include_bias=False),
            derivative_order=4,
            spatiotemporal_grid=np.stack(np.meshgrid(x, t, indexing="ij"), axis=-1),
            K=count,
            p=order,
            include_bias=True,
        )
        model = pysindy.SINDy(pysindy.STLSQ(threshold=0, alpha=0), library)
        model.fit(u[..., None], t=t, feature_names=["u"])
        wanted = {"uu_1": -1.0, "u_11": -1.0, "u_1111": -1.0}
        return np.abs(
            model.coefficients()[0] - [wanted.get(n, 0) for n in model.get_feature_names()]
        ).max()

    runs = {"jid": ours}
    runs |= {
        f"PySINDy, K = {k}, p = {p}": lambda k=k, p=p: theirs(k, p)
        for k, p in ((100, 4), (100, 10), (1_000, 10))
    }
    rows = []
    for name, run in runs.items():
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            found = run()
            seconds.append(time.perf_counter() - started)
        rows.append(
            {
                "how": name,
                "seconds": f"{np.median(seconds[1:]):.3f}",
                "largest error": f"{found:.1e}",
            }
        )
    return rows


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    paths = [options.folder / name for name in EQUATIONS]
    clean = {path.name: jid.identify(record(path), FORMULA).equations[0] for path in paths}
    show(
        "Clean",
        [
            {"data": n, "status": e.status, "largest error": f"{error(e, EQUATIONS[n]).max():.1e}"}
            for n, e in clean.items()
        ],
    )
    show("Clean Kuramoto–Sivashinsky, compilation apart", race(paths[1]))
    if options.draws:
        rows = [
            selection(path, level, options.draws) for path in paths for level in (0.2, 0.5, 1.0)
        ]
        show(f"Selection, in {options.draws} draws", rows)
