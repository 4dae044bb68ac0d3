"""Measured data against published values, with default settings.

python benchmarks/published.py FOLDER
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import scipy.io
from tables import show

import jid


def cases(folder: Path):
    emps = "gtau*vir ~ dt(qm, 2) + dt(qm) + sign(dt(qm)) + 1"
    yield "EMPS", folder / "DATA_EMPS.mat", emps, [95.1089, 203.5034, 20.3935, -3.1648]
    stored = scipy.io.loadmat(
        folder / "SinglePendulumDataForParameterEstimation.mat", squeeze_me=True
    )
    runs = [
        jid.Samples({"t": 0.001 * np.arange(len(angle))}, {"a": angle})
        for angle, _ in stored["Y_id"]
    ]
    yield "pendulum", runs, "dt(a, 2) ~ sin(a) + dt(a)", [64.219, -0.0672]
    pelts = ["dt(Hare) ~ Hare + Hare*Lynx", "dt(Lynx) ~ Lynx + Hare*Lynx"]
    yield "lynx and hare", folder / "hudson-bay-lynx-hare.csv", pelts, [0.55, -0.028, -0.80, 0.024]


def blocks(name: str, data, formula: str, count: int):
    """The standard errors against the jackknife, which leaves out one block of time after another.

    The scatter of blocks that are fitted alone would be the error of a worse estimate, their mean.
    """
    runs, pieces = data if isinstance(data, list) else [jid.read(data)], []
    for run in runs:
        for rows in np.array_split(np.arange(run.shape[0]), count // len(runs)):
            values = {n: v[rows] if v.ndim else v for n, v in run.variables.items()}
            pieces.append(jid.Samples({"t": run.axes["t"][rows]}, values))
    (whole,) = jid.identify(runs, formula).equations
    without = [jid.identify(pieces[:k] + pieces[k + 1 :], formula) for k in range(count)]
    spread = np.std([fit.equations[0].coefficients for fit in without], axis=0)
    for term, error, own in zip(whole.terms, whole.standard_errors, spread, strict=True):
        yield {
            "data": name,
            "blocks": count,
            "term": f"`{term}`",
            "standard error": f"{error:.2g}",
            "jackknife": f"{own * np.sqrt(count - 1):.2g}",
        }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder, rows = parser.parse_args().folder, []
    for name, data, formula, published in cases(folder):
        expected = iter(published)
        for equation in jid.identify(data, formula).equations:
            numbers = equation.coefficients, equation.standard_errors, equation.error_bounds
            for term, value, error, bound in zip(equation.terms, *numbers, strict=True):
                theirs = next(expected)
                rows.append(
                    {
                        "data": name,
                        "term": f"`{equation.target} ~ {term}`",
                        "jid": f"{value:.5g} ± {error:.2g}",
                        "published": theirs,
                        "off by": f"{100 * abs(value / theirs - 1):.2g} %",
                        "status": equation.status,
                        "bound": f"{bound:.2g}" if np.isfinite(bound) else "none",
                    }
                )
    show("Against published values", rows)
    pairs = zip(cases(folder), (6, 8), strict=False)
    show("Between blocks", [row for case, count in pairs for row in blocks(*case[:3], count)])
    print(jid.identify(folder / "C1.csv"))
