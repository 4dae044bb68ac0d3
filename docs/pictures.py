"""Draw the manual's pictures again, from the code on its pages.

python docs/pictures.py [NAME]...
"""

import contextlib
import io
import re
import runpy
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

import jid

DOCS = Path(__file__).resolve().parent


def page(name):
    """The names that a page's code defines."""
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)), names)
    return names


def example(name):
    return runpy.run_path(str(DOCS.parent / "examples" / name))


def spring():
    example("bench_record.py")
    formula = "dt(x, 2) ~ drive + poly(x, dt(x), degree=3)"
    fit = jid.refine(jid.identify("bench.csv", formula, inputs=["drive"], select=True), "bench.csv")
    figure = jid.plot_fit(jid.Model(fit), "bench.csv")
    figure.axes[0].set_title(f"{str(fit).splitlines()[0]}     ({fit.equations[0].status})")
    return figure


def doses():
    names = page("records.md")
    return jid.plot_fit(jid.Model(names["elimination"]), names["dosed"])


def score():
    return page("models.md")["figure"]


def refined():
    names = page("noise.md")
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for name in "xy":
        left.plot(names["t"], names[name], ".", markersize=3, label=name)
    whole = jid.identify(names["data"], "dt(x), dt(y) ~ poly(x, y, degree=2)")
    fits = {"all terms": whole, "selected": names["fit"], "refined": names["refined"]}
    truth = {
        ("dt(x)", "x"): 1,
        ("dt(x)", "x*y"): -0.5,
        ("dt(y)", "y"): -0.8,
        ("dt(y)", "x*y"): 0.25,
    }
    for k, (label, fit) in enumerate(fits.items()):
        own = [(fit[target], fit[target].terms.index(term)) for target, term in truth]
        both = np.array([(each.coefficients[j], each.standard_errors[j]) for each, j in own])
        ratios, errors = both.T / list(truth.values())
        places = np.arange(4) + 0.2 * (k - 1)
        right.errorbar(places, ratios, 1.96 * abs(errors), fmt="o", markersize=4, label=label)
    right.axhline(1, color="0.55", linewidth=1)
    right.set_xticks(range(4), [f"{term} in {target}" for target, term in truth])
    right.set(ylabel="estimate ÷ truth")
    left.set(xlabel="t", ylabel="count")
    left.legend()
    right.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return figure


def design():
    best = page("design.md")["best"]
    figure, axes = plt.subplots(2, sharex=True, figsize=(9, 3.6), layout="constrained")
    for ax, name, limit in zip(axes, "ux", (1, 4), strict=True):
        ax.plot(best.run["t"], best.run[name], linewidth=1)
        ax.hlines([-limit, limit], 0, 0.5, color="0.55", linestyle="dashed", linewidth=1)
        ax.set(ylabel=name)
    axes[1].set(xlabel="t")
    return figure


def weak_form():
    t = np.linspace(0, 10, 501)
    v = -2 * np.sin(2 * t) + 0.15 * np.random.default_rng(0).normal(size=t.size)
    figure, axes = plt.subplots(1, 3, figsize=(9, 2.6), layout="constrained")
    axes[0].plot(t, v, ".", color="0.55", markersize=3)
    axes[1].plot(t[1:], np.diff(v) / t[1], ".", color="0.55", markersize=3, label="differences")
    axes[1].plot(t, -4 * np.cos(2 * t), label="true dv/dt")
    axes[1].legend(loc="lower right")
    axes[2].plot(t, np.sin(np.outer(t, [1, 2, 3]) * np.pi / 10))
    titles = "Samples of v", "Differences magnify the noise", "Test functions ψ are exact"
    for ax, title in zip(axes, titles, strict=True):
        ax.set(title=title, xlabel="t")
    return figure


def phi():
    def field(t, state, args):
        return jnp.array([[-1, 1], [0.5, -1]]) @ state

    experiment = jid.ODEExperiment(field, "dt(x) ~ x + y", ("x", "y"), (0, 3), test_functions=2)
    figure, ax = plt.subplots(figsize=(4.8, 3.6), layout="constrained")
    jid.plot_phi(experiment, (-2, 2), (-2, 2), resolution=120, ax=ax)
    ax.set(xlabel="x at the start", ylabel="y at the start")
    return figure


def draw_field(ax, data, **options):
    u = data.variables["u"] if data.axis_names == ("t", "x") else data.variables["u"].T
    ax.set(xlabel="x", ylabel="t")
    return ax.pcolormesh(data.axes["x"], data.axes["t"], u, **options)


def field():
    figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
    figure.colorbar(draw_field(ax, page("pdes.md")["film"]), label="u")
    return figure


def burgers():
    names = example("burgers.py")
    figure, axes = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained", sharey=True)
    starts = {"Typical start": names["typical"], "Designed start": names["best"].input}
    for ax, (title, start) in zip(axes, starts.items(), strict=True):
        image = draw_field(ax, names["solve"](start), cmap="RdBu_r", vmin=-0.6, vmax=0.6)
        ax.set_title(title)
    figure.colorbar(image, ax=axes, label="u")
    return figure


def noise_sweep():
    return example("noise_sweep.py")["figure"]


PICTURES = {
    f.__name__: f
    for f in (spring, doses, score, refined, weak_form, phi, field, burgers, design, noise_sweep)
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    plt.switch_backend("Agg")
    for name in sys.argv[1:] or PICTURES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            PICTURES[name]().savefig(drawn := io.BytesIO(), dpi=100)
        # A palette makes the file a third of the size.
        Image.open(drawn).convert("RGB").quantize(128).save(DOCS / "pictures" / f"{name}.png")
