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
from jid.io.series import Series
from jid.models.estimate import Estimate
from jid.models.fit import Fit
from jid.models.model import Model
from jid.models.petab import PetabProblem
from jid.models.rerun import tables_of
from jid.montecarlo.study import Study
from jid.runtime.arrays import interval, whole_number
from jid.samples.line import cut
from jid.shooting.profile import Profile
from jid.shooting.schedule import Table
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

    On a run that an `Estimate` was fitted to, it also draws the 95 % band.

    Args:
        model: A `Model`, or any fit of ODEs.
        data: One run or a list of runs, as for `identify`; or the PEtab problem of the fit.
        horizon: A fitted formula starts again from the samples after each stretch of this duration.
        figure: An empty Matplotlib figure to draw on; by default a new one.

    Returns:
        That figure.
    """
    model = model if isinstance(model, Model) else Model(model)
    field, axis, names = model.field, model.field.axis, model.field.sensors
    if isinstance(model.fit, Estimate):
        given = data.runs if isinstance(data, PetabProblem) else data
        texts = [*model.fit.summary.setting.amounts.values(), *model.fit.summary.setting.columns]
        runs = tables_of(given, field, texts)[:_MOST_RUNS]
        courses = [None if horizon else _own_course(model.fit, run) for run in runs]
    else:
        given = as_runs(data, [*field.sensors, *field.inputs])[:_MOST_RUNS]
        runs = [Table(np.asarray(run.axes[axis]), run.variables) for run in given]
        courses = [None]
    if None in courses:
        series = [Series(run.times, dict(run.columns)) for run in runs]
        replays = model.replay(series if isinstance(model.fit, Estimate) else given, horizon)
        courses = [(replayed, {}) for replayed in replays]
    names = tuple(n for n in names if not all(np.isnan(run.column(n)).all() for run in runs))
    figure = figure or _pyplot().figure(layout="constrained")
    figure.set_size_inches(5 + 3 * len(runs), 1 + 1.8 * len(names))
    grid = figure.subplots(len(names), len(runs), sharex="col", squeeze=False)
    for run, (replayed, band), column in zip(runs, filter(None, courses), grid.T, strict=True):
        step, times = max(len(run.times) // _MOST_POINTS, 1), _drawable(replayed[axis])
        gaps = not isinstance(model.fit, Estimate)
        breaks = [part[0] for part in cut(times).stretches()[1:]] if gaps else []
        for name, ax in zip(names, column, strict=True):
            samples = _drawable(run.times)[::step], run.column(name)[::step]
            ax.plot(*samples, ".", color="0.55", markersize=4, label="data")
            if band:
                ax.update_datalim(np.column_stack([times, replayed[name]]))
            # A model that runs away must not flatten the data.
            ax.margins(y=0.15)
            ax.set_ylim(ax.get_ylim())
            course = (np.insert(x, breaks, np.nan) for x in (times, replayed[name]))
            ax.plot(*course, color="tab:blue", label="model")
            if band:
                ends = (end.clip(*ax.get_ylim()) for end in band[name])
                ax.fill_between(times, *ends, color="tab:blue", alpha=0.25, label="95 % band")
            ax.set_ylabel(name)
        column[-1].set_xlabel(axis)
    grid[0, 0].legend(loc="upper right")
    return figure


def _own_course(
    fit: Estimate, run: Table
) -> tuple[dict[str, np.ndarray], dict[str, tuple[np.ndarray, np.ndarray]]] | None:
    """The fitted course and its band, if the fit followed this very run in one piece."""
    if (number := fit._number_of(run)) is None:
        return None
    start = fit.summary.setting.start_times[number]
    end = run.times[np.isfinite(run.times)].max(initial=start)
    times = np.linspace(
        start, end, np.clip(4 * len(run.times), 400, _MOST_POINTS) if end > start else 1
    )
    times = np.r_[times, [np.inf] * int(np.isinf(run.times[-1]))]
    values, band = fit._course(times, 0.95, None, None, number)
    return {"t": times, **values}, band


def _drawable(times: np.ndarray) -> np.ndarray:
    """A steady state stands a little after the last time."""
    finite = times[np.isfinite(times)].tolist() or [0.0]
    return np.where(np.isinf(times), max(finite) + (0.1 * np.ptp(finite) or 1.0), times)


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
