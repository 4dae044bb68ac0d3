"""`jid identify`: from files to equations, a certificate and a saved model."""

import json
import math
import shlex
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from jid.cli.common import (
    AsJson,
    NoiseTexts,
    PlotFile,
    blank_figure,
    noise_of,
    one_line_errors,
    reads_files,
    require_distinct,
    save_figure,
)
from jid.fitting.identify import identify as fit_formulas
from jid.fitting.refine import refine as refine_fit
from jid.io.names import matching
from jid.io.options import ReadOptions
from jid.io.read import read_samples, respelled
from jid.models.fit import Fit
from jid.models.ranking import Ranking
from jid.models.text import json_numbers
from jid.plots import plot_fit
from jid.runtime.messages import few
from jid.samples.line import MIN_SAMPLES
from jid.samples.samples import Samples
from jid.solver.certificate import Status

_PART = "Part of a record"


@reads_files
def identify(
    files: Annotated[
        list[Path], typer.Argument(help="Text, Excel, Parquet, NumPy, MATLAB, HDF5 or NetCDF.")
    ],
    formulas: Annotated[
        list[str] | None,
        typer.Option(
            "--equation",
            "-e",
            metavar="FORMULA",
            help="Such as 'dt(x) ~ x + x*y'. Without one, jid searches for the simplest that "
            "predicts the record.",
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME", help="A variable that was set, not measured."),
    ] = None,
    noise: NoiseTexts = None,
    select: Annotated[
        bool, typer.Option("--select", help="Keep only the terms that the data support.")
    ] = False,
    refine: Annotated[bool, typer.Option("--refine", help="Go on to maximum likelihood.")] = False,
    validate: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Score the model on this other record, and plot it too."),
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Save the model in this JSON file.")] = None,
    plot: PlotFile = None,
    as_json: AsJson = False,
    start: Annotated[
        float | None,
        typer.Option(
            "--from", metavar="TIME", help="Fit from this time on.", rich_help_panel=_PART
        ),
    ] = None,
    end: Annotated[
        float | None,
        typer.Option("--to", metavar="TIME", help="Fit up to this time.", rich_help_panel=_PART),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Use only these, as x,y.", rich_help_panel=_PART),
    ] = None,
    *,
    options: ReadOptions,
) -> None:
    """Find the equations that measured records obey, and whether the records determine them."""
    with one_line_errors():
        require_distinct([*files, *(validate or ())], [save, plot])
        runs, others = (
            [run for file in some for run in read_samples(file, options)]
            for some in (files, validate or [])
        )
        every = respelled([*runs, *others], [*(formulas or ()), *(inputs or ())])
        runs, others = _between(every[: len(runs)], start, end), every[len(runs) :]
        if columns:
            names = [name.strip() for text in columns for name in text.split(",")]
            runs = [_with_only(run, [*filter(None, names), *(inputs or ())]) for run in runs]
        levels = noise_of(noise, [name for name in runs[0].variables if name not in (inputs or ())])
        # The report says what these warnings would.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            fit = fit_formulas(
                runs, formulas or None, inputs=inputs or (), noise=levels, select=select
            )
            if fit.status == Status.INVALID:
                raise ValueError(" ".join(fit.advice))
            ranking = fit.ranking
            if refine and not fit.refined:
                fit = refine_fit(fit, runs, noise=levels)
        horizon = ranking.horizon if ranking and ranking.horizon < math.inf else None
        try:
            scores = fit.score(others, horizon) if others else {}
        except ValueError as error:
            typer.echo(fit.report(), err=as_json)
            raise ValueError(f"This model cannot run on the validation record. {error}") from None
        if plot is not None:
            shown = [runs[0], *others] if others else runs
            save_figure(plot_fit(fit, shown, horizon, figure=blank_figure()), plot)
        if save is not None:
            fit.save(save)
        if as_json:
            _print_json(fit, ranking, scores, refine)
        else:
            # The search does not know that it saw only a part of the record.
            part = _options({"--from": start, "--to": end, "--columns": ",".join(columns or ())})
            parts = [_summary(runs), fit.report(part)]
            if ranking and not fit.ranking:
                # A fit that was refined here no longer holds the search.
                parts += [*ranking.warnings, ranking.text(fit.refined, part)]
            typer.echo("\n\n".join(filter(None, [*parts, _validation(scores, horizon)])))


def _options(values: Mapping[str, float | str | None]) -> list[str]:
    texts = {n: f"{x:.15g}" if isinstance(x, float) else x for n, x in values.items()}
    return [f"{name} {shlex.quote(text)}" for name, text in texts.items() if text]


def _print_json(
    fit: Fit, ranking: Ranking | None, scores: Mapping[str, float], refine: bool
) -> None:
    """What a reader of the report must not miss goes to standard error."""
    notes = ranking.warnings if ranking else []
    for note in notes + (fit.advice[:1] if refine and not fit.refined else []):
        typer.echo(note, err=True)
    validation = dict(zip(scores, json_numbers(scores.values()), strict=True))
    typer.echo(json.dumps(fit.to_dict() | ({"validation": validation} if scores else {}), indent=1))


def _between(runs: Sequence[Samples], start: float | None, end: float | None) -> list[Samples]:
    """A run with too few samples in that time is left out."""
    if start is None and end is None:
        return list(runs)
    low, high, found = -math.inf if start is None else start, math.inf if end is None else end, []
    for run in runs:
        if "t" not in run.axes:
            raise ValueError("--from and --to need a time axis t, which these data lack.")
        times, axis = np.asarray(run.axes["t"]), run.axis_names.index("t")
        rows = np.flatnonzero((times >= low) & (times <= high))
        if len(rows) >= MIN_SAMPLES:
            arrays = {name: np.asarray(x) for name, x in run.variables.items()}
            variables = {name: x.take(rows, axis) if x.ndim else x for name, x in arrays.items()}
            found.append(Samples({**run.axes, "t": times[rows]}, variables))
    if not found:
        raise ValueError(
            f"--from and --to leave fewer than {MIN_SAMPLES} samples; t runs {_span(times)}."
        )
    return found


def _with_only(run: Samples, wanted: Sequence[str]) -> Samples:
    """The axes stay, whether they are named or not."""
    found = {name: matching(name, (*run.variable_names, *run.axis_names)) for name in wanted}
    if missing := [name for name, match in found.items() if match is None]:
        raise ValueError(f"There is no column {missing[0]!r}; there are {few(run.variable_names)}.")
    return Samples(run.axes, {n: x for n, x in run.variables.items() if n in found.values()})


def _validation(scores: Mapping[str, float], horizon: float | None) -> str:
    if not scores:
        return ""
    runs = f"runs of {horizon:.3g} in t" if horizon else "a free run"
    lines = [f"On the validation record, the error of {runs}; the mean's would be 1:"]
    for name, score in scores.items():
        lines.append(f"  {name}: {score:.2g}" if math.isfinite(score) else f"  {name}: it diverges")
    return "\n".join(lines)


def _span(axis: np.ndarray) -> str:
    """Times far from zero, such as seconds since 1970, need more digits."""
    digits = 6 + max(int(np.log10(abs(axis).max() / np.ptp(axis))), 0)
    return f"from {axis[0]:.{digits}g} to {axis[-1]:.{digits}g}"


def _summary(runs: Sequence[Samples]) -> str:
    """What was read, so that a misread file shows at once."""
    first, names = runs[0], few(runs[0].variable_names)
    ranges = ", ".join(f"{name} {_span(np.asarray(axis))}" for name, axis in first.axes.items())
    if len(runs) > 1:
        return f"Read {len(runs)} runs, {sum(run.shape[0] for run in runs):,} samples of {names}"
    return f"Read {' × '.join(f'{size:,}' for size in first.shape)} samples of {names}; {ranges}"
