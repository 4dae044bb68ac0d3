"""`jid design`: the next experiment for a saved model, within the user's limits."""

import json
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from jid.cli.common import AsJson, Seed, assignments, one_line_errors, require_distinct
from jid.experiment_design.protocol import Protocol
from jid.fitting.model import Model
from jid.io.atomic import write_atomically
from jid.solver.certificate import Status


def design(
    model: Annotated[Path, typer.Argument(help="A model saved by jid identify --save.")],
    duration: Annotated[float, typer.Option(help="How long the experiment lasts.")],
    limits: Annotated[
        list[str] | None,
        typer.Option(
            "--limit",
            metavar="NAME=LOW:HIGH",
            help="The range of an input, or of a variable along the whole run.",
        ),
    ] = None,
    starts: Annotated[
        list[str] | None,
        typer.Option(
            "--start",
            metavar="NAME=VALUE",
            help="Where a variable starts, or LOW:HIGH to let the design choose. By default it is "
            "chosen within its limit, and a derivative starts at zero.",
        ),
    ] = None,
    formula: Annotated[
        str | None,
        typer.Option(
            "--equation", "-e", help="The dictionary to design for; the model's by default."
        ),
    ] = None,
    noise: Annotated[
        float | None, typer.Option(help="The sensors' noise, to predict the coefficients' errors.")
    ] = None,
    samples: Annotated[int, typer.Option(min=32, max=100_000, help="Samples in the run.")] = 501,
    harmonics: Annotated[int, typer.Option(min=1, max=200, help="Harmonics in each input.")] = 8,
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="Steps of the search.")] = 60,
    output: Annotated[
        Path | None, typer.Option(help="Write the inputs and the predicted run to this CSV file.")
    ] = None,
    as_json: AsJson = False,
    seed: Seed = 0,
) -> None:
    """Design the start and the inputs that will determine a model's coefficients best."""
    with one_line_errors():
        require_distinct([model], [output])
        protocol = Protocol(
            Model.load(model),
            duration,
            assignments(limits or [], "--limit", 2),
            assignments(starts or [], "--start", 1, 2),
            harmonics,
        )
        best = protocol.design(formula, samples, noise, steps, jax.random.key(seed))
        run = protocol.run(best.input, samples)
        start = {name: float(run[name][0]) for name in protocol.model.states}
        forced = protocol.model.forcings
        if as_json:
            result: dict[str, Any] = {
                "status": str(Status(int(np.max(best.certificate.status)))),
                "start": start,
                "t": run["t"].tolist(),
                "inputs": {name: run[name].tolist() for name in forced},
                "predicted_errors": None
                if best.predicted_error is None
                else best.predicted_error.T.tolist(),
            }
            typer.echo(json.dumps(result))
        else:
            typer.echo(f"{best}\nStart: " + ", ".join(f"{n} = {v:.6g}" for n, v in start.items()))
            for name in list(run)[1:]:
                typer.echo(
                    f"  {name} stays between {run[name].min():.4g} and {run[name].max():.4g}"
                )
            if forced and output is None:
                typer.echo(f"Add --output FILE for the course of {', '.join(forced)}.")
        if output is not None:
            table, header = np.column_stack(list(run.values())), ",".join(f'"{n}"' for n in run)
            write_atomically(
                output,
                lambda file: np.savetxt(
                    file, table, "%.12g", ",", header=header, comments="", encoding="utf-8"
                ),
            )
