"""Pictures of φ, spectra, studies, designs and fits. Each function returns what it drew on."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jid.experiment_design.result import Design
from jid.io.read import as_runs
from jid.models.estimate import Estimate
from jid.models.fit import Fit
from jid.models.model import Model
from jid.montecarlo.study import Study
from jid.runtime.arrays import interval, whole_number
from jid.samples.line import cut
from jid.shooting.profile import Profile
from jid.solver.certificate import Certificate, Status
from jid.solver.experiment import Experiment, run_once
from jid.solver.phi import log_phi, phi
from jid.solver.rank import CLEAR
from jid.solver.system import LinearSystem

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = {
    Status.CERTIFIED: "tab:blue",
    Status.NOT_IDENTIFIABLE: "tab:orange",
    Status.MISFIT: "tab:red",
}
_AT_ONCE = 64
_MOST_POINTS, _MOST_RUNS = 5_000, 4


def plot_phi(
    experiment: Experiment,
    x_range: tuple[float, float],
    y_range: tuple[float, float],
    input_at: Callable[[Array, Array], PyTree] | None = None,
    *,
    resolution: int = 81,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw φ over a plane of inputs, with its zero set, the inputs that fail, in black.

    A square G shows φ. A tall one shows log₁₀ φ, whose zeros are valleys with no change of sign.
    Inputs that blow up stay white.

    Args:
        experiment: A function from an input to a `LinearSystem`.
        x_range, y_range: The lowest and highest value of each coordinate.
        input_at: A JAX function from x and y to the input; by default, the array [x, y].
        resolution: The number of points along each side.
        ax: The Matplotlib axes to draw on; by default, those of a new figure.

    Returns:
        Those axes.
    """
    count = whole_number(resolution, "resolution", 3, 2_000)
    x, y = np.meshgrid(*(np.linspace(*interval(ends), count) for ends in (x_range, y_range)))
    points = np.stack([x.ravel(), y.ravel()], axis=1)
    flat, square = _phi_at(experiment, input_at, points)
    values, ax = np.asarray(flat).reshape(x.shape), ax or _axes()
    finite = values[np.isfinite(values)]
    if square:
        reach = np.abs(finite).max(initial=0.0) or 1.0
        image = ax.pcolormesh(x, y, values, cmap="RdBu_r", vmin=-reach, vmax=reach)
        if finite.size and finite.min() < 0 < finite.max():
            ax.contour(x, y, values, [0.0], colors="black", linewidths=1.5)
    else:
        low = np.quantile(finite, 0.03) if finite.size else None
        image = ax.pcolormesh(x, y, values.clip(min=-1e300), cmap="viridis", vmin=low)
        zeros = _valleys(values)
        ax.plot(x[zeros], y[zeros], "k.", markersize=3)
    ax.figure.colorbar(image, ax=ax, label="φ" if square else "log₁₀ φ")
    ax.set(xlabel="first coordinate of the input", ylabel="second coordinate")
    return ax


def plot_spectrum(certificate: Certificate, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each singular value of G in units of the data's error. Those above a band make the rank.

    Args:
        certificate: That of one `Recovery`, not of a batch.
        ax: The Matplotlib axes to draw on; by default, those of a new figure.

    Returns:
        Those axes.
    """
    clearance, ax = np.asarray(certificate.clearance), ax or _axes()
    if clearance.ndim != 1:
        raise ValueError("plot_spectrum takes one certificate, not a batch.")
    shown, place, clear = clearance.clip(min=1e-3), np.arange(len(clearance)) + 1, clearance > CLEAR
    ax.axhspan(5e-4, CLEAR, color="0.88", label="within the data's error")
    ax.semilogy(place[clear], shown[clear], "o", color="tab:blue", label="determined")
    ax.semilogy(place[~clear], shown[~clear], "x", color="tab:orange", label="not determined")
    ax.set(xlabel="direction", ylabel="singular value ÷ error level", ylim=(5e-4, None))
    ax.set_title(f"Rank {int(certificate.rank)} of {len(clearance)}")
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def plot_study(study: Study, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each trial's conditioning against the clearance of its weakest direction, by status.

    Args:
        study: The result of `monte_carlo`.
        ax: The Matplotlib axes to draw on; by default, those of a new figure.

    Returns:
        Those axes.
    """
    ax, step = ax or _axes(), max(len(study.indices) // _MOST_POINTS, 1)
    condition = np.asarray(study.certificate.condition).clip(max=1e18)
    weakest = np.asarray(study.certificate.clearance)[:, -1].clip(min=1e-3)
    ax.axhline(CLEAR, color="0.5", linestyle="--", label="rank threshold")
    for status, colour in _COLOURS.items():
        trials = np.flatnonzero(study.status == status)
        if trials.size:
            shown = trials[::step] if trials.size > _MOST_POINTS else trials
            label = f"{status} ({trials.size:,})"
            ax.loglog(condition[shown], weakest[shown], ".", color=colour, alpha=0.4, label=label)
    ax.set(xlabel="condition number", ylabel="smallest singular value ÷ error level")
    ax.set_title(f"{study.verdict}: {study.trials:,} trials, {study.counts['invalid']:,} failed")
    ax.legend()
    return ax


def plot_design(design: Design, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the criterion of every start, and the best so far, as multiples of the final one.

    Args:
        design: The result of `jid.design`.
        ax: The Matplotlib axes to draw on; by default, those of a new figure.

    Returns:
        Those axes.
    """
    ax = ax or _axes()
    ratios = np.exp(np.clip(design.history - design.value, None, 70))
    best = np.fmin.accumulate(np.fmin.reduce(ratios, axis=1))
    ax.semilogy(ratios, color="tab:blue", alpha=0.35, linewidth=1)[0].set_label("each start")
    ax.semilogy(best, color="black", label="best so far")
    if np.isfinite(ratios).any():
        ax.set_ylim(0.8, 3 * np.quantile(ratios[np.isfinite(ratios)], 0.95))
    ax.set(xlabel="step", ylabel="criterion ÷ that of the design")
    ax.legend()
    return ax


def plot_fit(
    model: Model | Fit | Estimate,
    data: object,
    horizon: float | None = None,
    *,
    figure: "Figure | None" = None,
) -> "Figure":
    """Draw each variable's samples and the model's run, with a column for each of up to four runs.

    Args:
        model: A `Model`, or any fit of ODEs.
        data: One run or a list of runs, as for `identify`.
        horizon: A fitted formula starts again from the samples after each stretch of this duration.
        figure: An empty Matplotlib figure to draw on; by default a new one.

    Returns:
        That figure.
    """
    model = model if isinstance(model, Model) else Model(model)
    field = model.field
    runs = as_runs(data, [*field.sensors, *field.inputs])[:_MOST_RUNS]
    axis, replays = field.axis, model.replay(runs, horizon)
    names = [name for name in replays[0] if name != axis]
    figure = figure or _pyplot().figure(layout="constrained")
    figure.set_size_inches(5 + 3 * len(runs), 1 + 1.8 * len(names))
    grid = figure.subplots(len(names), len(runs), sharex="col", squeeze=False)
    for run, replayed, column in zip(runs, replays, grid.T, strict=True):
        step = max(run.shape[0] // _MOST_POINTS, 1)
        blank = np.full(run.shape[0], np.nan)
        breaks = [part[0] for part in cut(replayed[axis]).stretches()[1:]]
        for name, ax in zip(names, column, strict=True):
            ax.plot(
                *(np.asarray(a)[::step] for a in (run.axes[axis], run.variables.get(name, blank))),
                ".",
                color="0.55",
                markersize=4,
                label="data",
            )
            # A model that runs away must not flatten the data.
            ax.margins(y=0.15)
            ax.set_ylim(ax.get_ylim())
            ax.plot(
                *(np.insert(replayed[key], breaks, np.nan) for key in (axis, name)), label="model"
            )
            ax.set_ylabel(name)
        column[-1].set_xlabel(axis)
    grid[0, 0].legend(loc="upper right")
    return figure


def plot_profile(profile: Profile, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how much worse the fit is at each value of an unknown, beside the linear theory.

    Args:
        profile: The result of `Estimate.profile`.
        ax: The Matplotlib axes to draw on; by default, those of a new figure.

    Returns:
        Those axes.
    """
    ax, (low, high), top = ax or _axes(), profile.linear, profile.threshold
    ax.plot(profile.values, profile.rises.clip(max=10 * top), "o-", label="profile likelihood")
    if np.isfinite(high - low):
        shares = np.linspace(-1.2, 1.2, 61)
        parabola = (low + high + shares * (high - low)) / 2, top * shares**2
        ax.plot(*parabola, ":", color="0.3", label="from the standard error")
    ax.axhline(top, color="0.5", linestyle="--", label="end of the interval")
    ax.set(xlabel=profile.name, ylabel="rise in χ²", ylim=(-0.05 * top, 1.6 * top))
    ax.set_title("{}: {:.4g} to {:.4g}".format(profile.name, *profile.interval))
    ax.legend()
    return ax


def _axes() -> "Axes":
    return _pyplot().subplots(layout="constrained")[1]


def _pyplot() -> ModuleType:
    # Matplotlib takes a third of a second to import, and most programs never plot.
    import matplotlib.pyplot as plt

    return plt


@eqx.filter_jit
def _phi_at(
    experiment: Experiment, input_at: Callable[[Array, Array], PyTree] | None, points: np.ndarray
) -> tuple[Array, bool]:
    def system_at(point: Array) -> LinearSystem:
        return run_once(experiment, point if input_at is None else input_at(*point))

    rows, terms = eqx.filter_eval_shape(system_at, points[0]).G.shape

    def value(point: Array) -> Array:
        return phi(system_at(point)) if rows == terms else log_phi(system_at(point)) / np.log(10)

    return jax.lax.map(value, points, batch_size=_AT_ONCE), rows == terms


def _valleys(logarithm: np.ndarray) -> np.ndarray:
    """The points within half a cell of a zero: there φ is under a third of its larger neighbour."""
    zeros = np.isneginf(logarithm)
    for values, marks in ((logarithm, zeros), (logarithm.T, zeros.T)):
        before, here, after = values[:-2], values[1:-1], values[2:]
        lowest = here <= np.minimum(before, after)
        marks[1:-1] |= lowest & (here <= np.maximum(before, after) - np.log10(3))
    return zeros
