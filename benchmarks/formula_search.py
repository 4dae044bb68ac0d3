"""`identify` with no formula: measured records beside a linear ARX model, ODEBench beside PySINDy.

    python benchmarks/formula_search.py FOLDER [records] [plants] [laws] [odebench] [speed]

docs/measurements.md says where to get the files in FOLDER.
"""

import itertools
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import driven_laws
import jax
import numpy as np
import odebench
import pandas as pd
import scipy.io
from plants import PLANTS
from random_systems import exponents
from scipy.integrate import odeint
from scipy.interpolate import CubicSpline
from scipy.signal import lfilter

import jid
from jid.formula.formula import expand
from jid.models.equation import shown_terms

NOISE, THRESHOLDS, MOST_LAGS = 0.01, np.geomspace(1e-3, 1, 13), 10
# Its name, the tables to fit and to test, and its inputs.
Record = tuple[str, pd.DataFrame, pd.DataFrame, list[str]]


def measured(folder: Path) -> Iterator[Record]:
    def table(name: str) -> pd.DataFrame:
        frame = pd.read_csv(folder / f"{name}.csv")
        return frame.rename(columns={frame.columns[0]: "t"}).drop_duplicates("t", keep="last")

    for name, inputs in (("buck", ["input"]), ("heaters", ["Q1", "Q2"]), ("battery", ["Current"])):
        yield name, table(f"{name}_fit"), table(f"{name}_test"), inputs
    both = pd.read_csv(folder / "cascaded_tanks.csv")
    first, second = (
        pd.DataFrame({"t": 4.0 * both.index, "u": both[f"u{part}"], "y": both[f"y{part}"]})
        for part in ("Est", "Val")
    )
    yield "tanks", first, second, ["u"]
    file = scipy.io.loadmat(folder / "DATA_EMPS.mat", simplify_cells=True)
    whole = pd.DataFrame({"t": file["t"], "u": file["vir"] * file["gtau"], "y": file["qm"]})
    yield "EMPS", whole[:12_400], whole[12_400:], ["u"]


def samples(frame: pd.DataFrame) -> jid.Samples:
    variables = {name: frame[name].to_numpy() for name in frame if name != "t"}
    return jid.Samples({"t": frame["t"].to_numpy() - frame["t"].iloc[0]}, variables)


def arx_error(fitted: pd.DataFrame, tested: pd.DataFrame, inputs: list[str]) -> float:
    """On evenly resampled tables. Its order is chosen on the last third of the first."""
    outputs = [name for name in fitted if name not in ("t", *inputs)]

    def resampled(frame: pd.DataFrame) -> np.ndarray:
        t = frame["t"].to_numpy()
        even = np.arange(t[0], t[-1], np.median(np.diff(t)))
        return np.column_stack([np.interp(even, t, frame[name]) for name in (*outputs, *inputs)])

    def regressors(table: np.ndarray, row: int, lags: int) -> np.ndarray:
        return np.r_[1.0, table[row, len(outputs) :], table[row - lags : row].ravel()]

    def error(early: np.ndarray, late: np.ndarray, lags: int) -> float:
        rows = [regressors(early, row, lags) for row in range(lags, len(early))]
        weights, run = np.linalg.lstsq(rows, early[lags:, : len(outputs)])[0], late.copy()
        for row in range(lags, len(late)):
            run[row, : len(outputs)] = regressors(run, row, lags) @ weights
        errors = np.sqrt(np.mean((run - late) ** 2, axis=0)) / late.std(axis=0)
        return float(np.nan_to_num(errors[: len(outputs)].mean(), nan=np.inf))

    table = resampled(fitted)
    parts = np.split(table, [2 * len(table) // 3])
    best = min(range(1, MOST_LAGS + 1), key=lambda lags: error(*parts, lags))
    return error(table, resampled(tested), best)


def records(folder: Path) -> None:
    print("| Record | Held out | Test run | ARX | Ratio | CPU s |\n|---|---|---|---|---|---|")
    ratios = []
    for name, fitted, tested, inputs in measured(folder):
        start = time.process_time()
        fit = jid.identify(samples(fitted), inputs=inputs)
        seconds = time.process_time() - start
        ours = np.mean(list(fit.score(samples(tested)).values()))
        theirs = arx_error(fitted, tested, inputs)
        ratios.append(ours / theirs)
        cells = fit.ranking.contenders[0].error, ours, theirs, ratios[-1], seconds
        print(f"| {name} | {' | '.join(f'{cell:#.2g}' for cell in cells)} |", flush=True)
    print(f"The geometric mean of the ratios is {np.exp(np.mean(np.log(ratios))):.2f}.")


def plants(_: Path, seeds: range = range(300, 305)) -> None:
    """Each seed gives one run to fit, and another to test."""
    print("| Plant | Median error | Median ratio to ARX | Worst ratio |\n|---|---|---|---|")
    ratios = []
    for plant in PLANTS:
        errors = []
        for seed in seeds:
            fitted, tested = (plant(np.random.default_rng([seed, run])) for run in (0, 1))
            inputs = [name for name in "uw" if name in fitted]
            scores = jid.identify(samples(fitted), inputs=inputs).score(samples(tested))
            errors.append(np.mean(list(scores.values())))
            ratios.append(errors[-1] / arx_error(fitted, tested, inputs))
        own = ratios[-len(seeds) :]
        cells = (f"{cell:#.2g}" for cell in (np.median(errors), np.median(own), max(own)))
        print(f"| {plant.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)
    print(
        f"The geometric mean of {len(ratios)} ratios is {np.exp(np.mean(np.log(ratios))):.2f}, "
        f"and {np.sum(np.array(ratios) > 1.1)} are above 1.1."
    )


def laws(_: Path, seeds: range = range(300, 305)) -> None:
    """A record counts if every equation has exactly the true terms, whatever their delay."""
    found = []
    for (place, (name, law)), seed in itertools.product(enumerate(driven_laws.LAWS.items()), seeds):
        frame, settings = driven_laws.record(law, np.random.default_rng([seed, place]))
        fit = jid.identify(samples(frame), inputs=["u"])
        found.append([driven_laws.plain(each.terms) for each in fit.equations] == law.terms)
        if not found[-1]:
            print(f"Missed {name}, {settings}: {[e.formula for e in fit.equations]}", flush=True)
    print(f"Of {len(found)} driven records, jid finds the terms of {sum(found)}.")


def sindy_supports(t: np.ndarray, states: np.ndarray) -> dict[float, np.ndarray]:
    """For each threshold, `(terms, equations)`: which monomials PySINDy keeps."""
    import pysindy as ps

    found = {}
    for threshold in THRESHOLDS:
        model = ps.SINDy(
            optimizer=ps.STLSQ(threshold=threshold),
            feature_library=ps.PolynomialLibrary(degree=odebench.DEGREE),
            differentiation_method=ps.SmoothedFiniteDifference(),
        )
        found[threshold] = model.fit(states.T, t=t).coefficients().T != 0
    return found


def terms_found(folder: Path, seed: int = 0) -> None:
    """A trajectory counts if every equation has exactly the true terms."""
    random, ours, theirs = np.random.default_rng(seed), [], []
    for case in odebench.cases(folder / "odebench_odd.json", "stored"):
        spreads = case.states.std(axis=1, keepdims=True)
        states = case.states + NOISE * spreads * random.normal(size=case.states.shape)
        names = [f"x{k}" for k in range(len(states))]
        monomials = np.array(expand(f"poly({', '.join(names)}, degree={odebench.DEGREE})"))
        assert len(monomials) == len(exponents(len(names), odebench.DEGREE))
        true = {
            f"dt({n})": set(monomials[c != 0]) for n, c in zip(names, case.truth.T, strict=True)
        }
        fit = jid.identify(jid.Samples({"t": case.times}, dict(zip(names, states, strict=True))))
        found = {e.target: {e.terms[k] for k in shown_terms(e)} for e in fit.equations}
        supports = sindy_supports(case.times, states).values()
        ours.append(found == true)
        theirs.append([np.array_equal(kept, case.truth != 0) for kept in supports])
        if not ours[-1]:
            print(f"Missed {case.settings}: {[e.formula for e in fit.equations]}", flush=True)
    print(
        f"Of {len(ours)} trajectories, jid finds {sum(ours)}. PySINDy finds "
        f"{np.sum(theirs, axis=0).max()} at its best threshold, and {np.any(theirs, axis=1).sum()} "
        "if each trajectory gets its own best."
    )


def speed(_: Path) -> None:
    """Searches of 10,000 samples with 2 % noise."""
    random, t = np.random.default_rng(0), np.linspace(0, 300, 10_000)
    force, white = (
        CubicSpline(np.linspace(0, 300, 450), random.normal(size=450)),
        random.normal(size=len(t)),
    )

    def spring(state: np.ndarray, t: float) -> list[float]:
        return [state[1], force(t) - 0.4 * state[1] - 2 * state[0] - state[0] ** 3]

    def lorenz(state: np.ndarray, _: float) -> list[float]:
        x, y, z = state
        return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    cases = {
        "A driven spring": (t, {"y": odeint(spring, [0, 0], t)[:, 0]}, {"u": force(t)}),
        "A filter": (t, {"y": lfilter([0, 0, 1, 0.5], [1, -0.9, -0.2, 0.42], white)}, {"u": white}),
        "Lorenz": (t / 3, dict(zip("xyz", odeint(lorenz, [5, 5, 20], t / 3).T, strict=True)), {}),
    }
    for name, (times, outputs, inputs) in cases.items():
        noisy = {k: y + 0.02 * y.std() * random.normal(size=len(y)) for k, y in outputs.items()}
        wall, cpu = time.perf_counter(), time.process_time()
        fit = jid.identify(jid.Samples({"t": times}, noisy | inputs), inputs=list(inputs))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{name}: {wall:.1f} s, {cpu:.1f} CPU s; {[each.formula for each in fit.equations]}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    parts = {"records": records, "plants": plants, "laws": laws}
    parts |= {"odebench": terms_found, "speed": speed}
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]))
