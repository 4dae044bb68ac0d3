"""`jid design`: the next run for a saved model, within the limits of the user's rig."""

import json
import math
from pathlib import Path
from typing import Annotated

import jax
import typer
from typer.models import OptionInfo

from jid.cli.common import (
    AsJson,
    NoiseTexts,
    Seed,
    assignments,
    noise_of,
    one_line_errors,
    require_distinct,
)
from jid.experiment_design.rig.design_run import design_run
from jid.experiment_design.rig.protocol import Protocol
from jid.experiment_design.rig.rig import Rig
from jid.models.model import Model, load
from jid.runtime.arrays import whole_number

_RIG, _MEASURING, _GOAL = "What the rig allows", "What is measured", "What the run is for"


def _option(panel: str, text: str, *flags: str, metavar: str | None = None) -> OptionInfo:
    return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel=panel)


def design(
    model: Annotated[Path, typer.Argument(help="A model saved by jid identify or jid estimate.")],
    duration: Annotated[float, _option(_RIG, "How long the run lasts.")],
    limits: Annotated[
        list[str] | None,
        _option(
            _RIG,
            "The range of an input, or of a state, sensor or derivative along the whole run.",
            "--limit",
            metavar="NAME=LOW:HIGH",
        ),
    ] = None,
    starts: Annotated[
        list[str] | None,
        _option(
            _RIG,
            "Where a state starts, or LOW:HIGH to let the design choose. By default it is where "
            "the estimate has it. Otherwise it is chosen within its limit; a derivative is zero.",
            "--start",
            metavar="NAME=VALUE",
        ),
    ] = None,
    slew: Annotated[
        list[str] | None,
        _option(_RIG, "The fastest that an input may change.", metavar="NAME=RATE"),
    ] = None,
    rms: Annotated[
        list[str] | None, _option(_RIG, "An input's largest root mean square.", metavar="NAME=SIZE")
    ] = None,
    at_rest: Annotated[bool, _option(_RIG, "Inputs start and end at zero.", "--at-rest")] = False,
    band: Annotated[
        str | None,
        _option(
            _RIG,
            "The inputs' frequencies, in cycles per unit of time; by default the model's own.",
            metavar="LOW:HIGH",
        ),
    ] = None,
    harmonics: Annotated[
        int | None, _option(_RIG, "The band, as the most cycles in the run.")
    ] = None,
    hold: Annotated[
        float | None, _option(_RIG, "Use levels that each last this long, and not sines.")
    ] = None,
    samples: Annotated[
        int | None, _option(_MEASURING, "Even samples in the run; by default to suit the band.")
    ] = None,
    sample_times: Annotated[
        int | None, _option(_MEASURING, "Measure only this many times, and choose when.")
    ] = None,
    spacing: Annotated[
        float | None, _option(_MEASURING, "The least time between two of those.")
    ] = None,
    sensors: Annotated[
        str | None,
        _option(_MEASURING, "How many sensors to choose, or which to read.", metavar="N|NAME,NAME"),
    ] = None,
    noise: NoiseTexts = None,
    criterion: Annotated[
        str, _option(_GOAL, "error (relative, of the likelihood fit), D, A, E or condition.")
    ] = "error",
    aim: Annotated[
        list[str] | None,
        _option(_GOAL, "A parameter or an expression that matters; by default every parameter."),
    ] = None,
    known: Annotated[
        list[str] | None, _option(_GOAL, "An unknown that the next fit will be given.")
    ] = None,
    pooled: Annotated[
        bool, _option(_GOAL, "The next fit will use the earlier data too.", "--pooled")
    ] = False,
    formula: Annotated[
        str | None,
        _option(_GOAL, "The terms of the next fit; the model's by default.", "--equation", "-e"),
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, max=10_000, help="Steps in each stage of the search.")
    ] = 50,
    output: Annotated[
        Path | None, typer.Option(help="Write the inputs and the predicted run to this CSV file.")
    ] = None,
    as_json: AsJson = False,
    seed: Seed = 0,
) -> None:
    """Design the inputs, the start and the sampling that will determine a model best."""
    with one_line_errors():
        require_distinct([model], [output])
        fitted = Model(load(model))
        rig = Rig(
            duration,
            assignments(limits or [], "--limit", 2),
            start={n: (v[0], v[-1]) for n, v in assignments(starts or [], "--start", 1, 2).items()},
            slew={name: rate for name, (rate,) in assignments(slew or [], "--slew", 1).items()},
            rms={name: size for name, (size,) in assignments(rms or [], "--rms", 1).items()},
            at_rest=at_rest,
            band=_band(band, harmonics, duration),
            hold=hold,
            samples=samples,
            sample_times=sample_times,
            spacing=spacing,
            sensors=sensors and (int(sensors) if sensors.isdecimal() else sensors.split(",")),
            noise=noise_of(noise, fitted.field.sensors),
        )
        best = design_run(
            fitted,
            rig,
            key=jax.random.key(seed),
            criterion=criterion,
            aim=aim,
            pooled=pooled,
            known=known or (),
            formula=formula,
            steps=steps,
            progress=True,
        )
        if output is not None:
            best.save(output)
        if as_json:
            typer.echo(json.dumps(best.to_dict() | {"predicted_errors": _by_target(best)}))
        else:
            typer.echo(best)
            if best.inputs and output is None:
                typer.echo(f"Add --output FILE for the course of {', '.join(best.inputs)}.")


def _band(
    text: str | None, harmonics: int | None, duration: float
) -> list[str] | list[float] | None:
    if harmonics is None:
        return None if text is None else text.split(":")
    if text is not None:
        raise ValueError("Give --band or --harmonics, not both.")
    cycles = whole_number(harmonics, "--harmonics", 1, 10_000)
    return [0.0, cycles / duration] if duration > 0 else None


def _by_target(best: Protocol) -> list[list[float | None]] | None:
    """A row for each equation and a column for each term, with zero for a term that it lacks."""
    if best.standard_errors is None:
        return None
    errors = {name.rpartition(": ")[::2]: error for name, error in best.standard_errors.items()}
    targets, terms = map(dict.fromkeys, zip(*errors, strict=True))
    rows = ([errors.get((target, term), 0.0) for term in terms] for target in targets)
    return [[error if error < math.inf else None for error in row] for row in rows]
