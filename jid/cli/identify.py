"""`jid identify`: from files to equations, a certificate and a saved model."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from jid.cli.common import (
    FILES_PANEL,
    AsJson,
    DayFirst,
    DecimalMark,
    NoiseTexts,
    PlotFile,
    RunColumns,
    Sheet,
    TimeColumn,
    TimeStep,
    blank_figure,
    noise_of,
    one_line_errors,
    require_distinct,
    save_figure,
)
from jid.fitting.identify import identify as fit_formulas
from jid.fitting.refine import refine as refine_fit
from jid.io.read import listed, read, respelled
from jid.plots import plot_fit
from jid.samples.samples import Samples
from jid.solver.certificate import Status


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
            help="Such as 'dt(x) ~ x + x*y'. By default, each variable's time derivative is fitted "
            "to quadratic polynomials.",
        ),
    ] = None,
    time: TimeColumn = None,
    dt: TimeStep = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME", help="A variable that was set, not measured."),
    ] = None,
    noise: NoiseTexts = None,
    select: Annotated[
        bool, typer.Option("--select", help="Keep only the terms that the data support.")
    ] = False,
    refine: Annotated[bool, typer.Option("--refine", help="Go on to maximum likelihood.")] = False,
    save: Annotated[Path | None, typer.Option(help="Save the model in this JSON file.")] = None,
    plot: PlotFile = None,
    as_json: AsJson = False,
    decimal: DecimalMark = None,
    day_first: DayFirst = None,
    sheet: Sheet = None,
    axes: Annotated[
        str | None,
        typer.Option(help="A field's axes in order, as x,y,t.", rich_help_panel=FILES_PANEL),
    ] = None,
    run: RunColumns = None,
    names: Annotated[
        str | None,
        typer.Option(help="The column of variables' names.", rich_help_panel=FILES_PANEL),
    ] = None,
    values: Annotated[
        str | None, typer.Option(help="The column of their values.", rich_help_panel=FILES_PANEL)
    ] = None,
) -> None:
    """Find the equations that measured records obey, and whether the records determine them."""
    with one_line_errors():
        require_distinct(files, [save, plot])
        order = None if axes is None else [axis.strip() for axis in axes.split(",")]
        runs = [
            read(
                file,
                time=time,
                dt=dt,
                decimal=decimal,
                day_first=day_first,
                sheet=sheet,
                axes=order,
                run=run or (),
                names=names,
                values=values,
            )
            for file in files
        ]
        runs = respelled(listed(runs), [*(formulas or ()), *(inputs or ())])
        levels = noise_of(noise, [name for name in runs[0].variables if name not in (inputs or ())])
        fit = fit_formulas(runs, formulas or None, inputs=inputs or (), noise=levels, select=select)
        if any(equation.status == Status.INVALID for equation in fit.equations):
            raise ValueError(" ".join(fit.advice))
        if refine:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                fit = refine_fit(fit, runs, noise=levels)
            if as_json and not fit.refined:
                typer.echo(fit.advice[0], err=True)
        if plot is not None:
            save_figure(plot_fit(fit, runs, figure=blank_figure()), plot)
        report = json.dumps(fit.to_dict(), indent=1) if as_json else f"{_summary(runs)}\n\n{fit}"
        if save is not None:
            fit.save(save)
        typer.echo(report)


def _summary(runs: Sequence[Samples]) -> str:
    """What was read, so that a misread file shows at once."""
    first, names = runs[0], ", ".join(runs[0].variable_names)
    ranges = ", ".join(
        f"{name} from {axis[0]:g} to {axis[-1]:g}" for name, axis in first.axes.items()
    )
    if len(runs) > 1:
        return f"Read {len(runs)} runs, {sum(run.shape[0] for run in runs):,} samples of {names}"
    return f"Read {' × '.join(f'{size:,}' for size in first.shape)} samples of {names}; {ranges}"
