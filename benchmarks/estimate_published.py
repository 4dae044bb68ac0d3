"""`estimate` on measured data, with no guess, against published values.

python benchmarks/estimate_published.py FOLDER

FOLDER holds alpha_pinene.csv, cascaded_tanks.csv and DATA_EMPS.mat.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import scipy.io
from tables import show

import jid


def against(fit: jid.Estimate, published: dict[str, float]) -> None:
    rows = [
        {
            "unknown": name,
            "jid": f"{fit.values[name]:.5g} ± {fit.standard_errors[name]:.2g}",
            "published": value,
            "off by": f"{100 * abs(fit.values[name] / value - 1):.2g} %",
        }
        for name, value in published.items()
    ]
    print(fit)
    show("Against published values", rows)


def pinene(folder: Path, key: jax.Array) -> None:
    model = jid.Mechanism(
        [
            "dt(pinene) = -(k1 + k2)*pinene",
            "dt(dipentene) = k1*pinene",
            "dt(alloocimene) = k2*pinene - (k3 + k4)*alloocimene + k5*dimer",
            "dt(pyronene) = k3*alloocimene",
            "dt(dimer) = k4*alloocimene - k5*dimer",
        ]
    )
    known = dict(zip(model.starts, [100, 0, 0, 0, 0], strict=True))
    rates = dict(zip(model.parameters, [5.926e-5, 2.963e-5, 2.047e-5, 27.45e-5, 4e-5], strict=True))
    for noise in (None, "sigma"):
        print(f"With noise={noise}:")
        fit = jid.estimate(model, folder / "alpha_pinene.csv", known=known, noise=noise, key=key)
        against(fit, rates)


# The upper tank stops filling at its rim, and some of what spills lands in the lower one.
TANKS = {
    "plain": (["dt(x) = k4*u - k1*sqrt(x)", "dt(h) = k2*sqrt(x) - k3*sqrt(h)"], "h"),
    "with a full sensor range and an offset": (
        ["dt(x) = k4*u - k1*sqrt(x)", "dt(h) = k2*sqrt(x) - k3*sqrt(h)"],
        "min(h + offset, 10)",
    ),
    "with overflow": (
        [
            "dt(x) = k4*u - k1*sqrt(x) - max(x - 10, 0)",
            "dt(h) = k2*sqrt(x) - k3*sqrt(h) + k5*max(x - 10, 0) - max(h + offset - 10, 0)",
        ],
        "min(h + offset, 10)",
    ),
    "with overflow and leaks": (
        [
            "dt(x) = k4*u - k1*sqrt(x) - k6*x - max(x - 10, 0)",
            "dt(h) = k2*sqrt(x) + k7*x - k3*sqrt(h) - k8*h + k5*max(x - 10, 0)"
            " - max(h + offset - 10, 0)",
        ],
        "min(h + offset, 10)",
    ),
}


def tanks(folder: Path, key: jax.Array) -> None:
    table, rows = pd.read_csv(folder / "cascaded_tanks.csv"), []
    train, test = (
        jid.Samples({"t": 4.0 * np.arange(len(table))}, {n: table[n + part].values for n in "uy"})
        for part in ("Est", "Val")
    )
    for name, (equations, sensor) in TANKS.items():
        fit = jid.estimate(jid.Mechanism(equations, {"y": sensor}, ["u"]), train, key=key)
        print(fit, end="\n\n")
        errors = [fit.score(own)["y"] * np.std(own.variables["y"]) for own in (train, test)]
        rows.append({"model": name, "fit, V": f"{errors[0]:.3f}", "test, V": f"{errors[1]:.3f}"})
    show("Cascaded tanks: RMS error of a free run", rows)


def emps(folder: Path, key: jax.Array) -> None:
    stored = scipy.io.loadmat(folder / "DATA_EMPS.mat", squeeze_me=True)
    data = jid.Samples({"t": stored["t"]}, {"q": stored["qm"], "f": stored["gtau"] * stored["vir"]})
    model = jid.Mechanism("f = M*dt(q, 2) + Fv*dt(q) + Fc*sign(dt(q)) + F0", inputs=["f"])
    published = {"M": 95.1089, "Fv": 203.5034, "Fc": 20.3935, "F0": -3.1648}
    against(jid.estimate(model, data, key=key), published)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["pinene", "tanks", "emps"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for case in (pinene, tanks, emps):
        if options.only in (None, case.__name__):
            case(options.folder, jax.random.key(options.seed))
