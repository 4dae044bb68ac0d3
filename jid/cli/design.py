"""`jid design`: the next run for a saved model, within the limits of the user's rig."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from jid.cli.common import AsJson, Seed, assignments, one_line_errors, require_distinct
from jid.experiment_design.rig.design_run import design_run
from jid.experiment_design.rig.protocol import Protocol
from jid.experiment_design.rig.rig import Rig
from jid.models.model import load

_RIG, _MEASURING, _GOAL = "What the rig allows", "What is measured", "What the run is for"


def _option(panel: str, text: str, *flags: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel=panel, **more)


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
        int | None, _option(_RIG, "The band, as the most cycles in the run.", min=1, max=10_000)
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
    sensors: Annotated[
        str | None,
        _option(_MEASURING, "How many sensors to choose, or which to read.", metavar="N|NAME,NAME"),
    ] = None,
    noise: Annotated[
        list[str] | None,
        _option(
            _MEASURING,
            "The noise of all sensors or of one, such as 0.01 or y=5%, to predict the errors.",
            metavar="STD|NAME=STD",
        ),
    ] = None,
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
        rig = Rig(
            duration,
            assignments(limits or [], "--limit", 2),
            start={n: (v[0], v[-1]) for n, v in assignments(starts or [], "--start", 1, 2).items()},
            slew={name: own[0] for name, own in assignments(slew or [], "--slew", 1).items()},
            rms={name: own[0] for name, own in assignments(rms or [], "--rms", 1).items()},
            at_rest=at_rest,
            band=_band(band, harmonics, duration),
            hold=hold,
            samples=samples,
            sample_times=sample_times,
            sensors=sensors and (int(sensors) if sensors.isdecimal() else sensors.split(",")),
            noise=_noise(noise or []),
        )
        best = design_run(
            load(model),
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


def _band(text: str | None, harmonics: int | None, duration: float) -> Any:
    if text is None:
        return (0.0, harmonics / duration) if harmonics and duration > 0 else None
    if harmonics:
        raise ValueError("Give --band or --harmonics, not both.")
    return text.split(":")


def _noise(options: list[str]) -> str | dict[str, str] | None:
    levels = {name: level for name, _, level in (option.rpartition("=") for option in options)}
    if "" in levels and len(levels) > 1:
        raise ValueError("Give one --noise for all sensors, or --noise NAME=STD for each.")
    return levels.get("", levels or None)


def _by_target(best: Protocol) -> list[list[float | None]] | None:
    """A row for each equation and a column for each term, with zero for a term that it lacks."""
    if best.standard_errors is None:
        return None
    errors = {name.rpartition(": ")[::2]: own for name, own in best.standard_errors.items()}
    targets, terms = (dict.fromkeys(own) for own in zip(*errors, strict=True))
    rows = ([errors.get((target, term), 0.0) for term in terms] for target in targets)
    return [[own if own < math.inf else None for own in row] for row in rows]
