"""`jid reproduce`: the paper's table, ours beside theirs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from jid.cli.common import (
    AsJson,
    Seed,
    blank_figure,
    one_line_errors,
    require_distinct,
    save_figure,
)
from jid.runtime.progress import progress_bar


def reproduce(
    examples: Annotated[
        list[str] | None,
        typer.Argument(
            help="Some of allen-cahn, cavity-momentum, cavity-continuity, lorenz, duffing, hankel "
            "and circulant; all by default.",
            metavar="[EXAMPLE]...",
        ),
    ] = None,
    as_json: AsJson = False,
    figure: Annotated[Path | None, typer.Option(help="Draw Figure 1 into this file.")] = None,
    seed: Seed = 0,
    cells: Annotated[int, typer.Option(min=16, max=200, help="Cells along a mesh's side.")] = 100,
    order: Annotated[int, typer.Option(min=2, max=2_500, help="The matrices' order.")] = 1_000,
) -> None:
    """Compute the errors that the paper reports, at the paper's sizes."""
    # scikit-fem loads only for this command.
    from jid.paper import figure as drawing
    from jid.paper.reproduce import DRAWS, EXAMPLES, Reproduction

    with one_line_errors():
        names = list(dict.fromkeys(name.lower() for name in examples or EXAMPLES))
        if unknown := [name for name in names if name not in EXAMPLES]:
            raise ValueError(f"No example is called {unknown[0]!r}; try {', '.join(EXAMPLES)}.")
        require_distinct([], [figure])
        reproduction = Reproduction(seed, cells, order)
        with progress_bar("Reproducing", DRAWS * len(names), None) as advance:
            results = {name: reproduction.row(name, advance) for name in names}
        rows = [row for row, _ in results.values()]
        typer.echo(json.dumps(rows, indent=1) if as_json else _table(rows))
        if figure is not None:
            # The cavity's two rows share a panel.
            panels = {name.split("-")[0]: draw.picture for name, (_, draw) in results.items()}
            save_figure(drawing.panels(list(panels.values()), blank_figure()), figure)


def _table(rows: Sequence[Mapping[str, object]]) -> str:
    layout = "{:<19}{:>9}{:>9}{:>15}{:>9}  {}"
    lines = [layout.format("example", "error", "paper", "rank", "seconds", "status")]
    for row in rows:
        errors = (f"{row[name]:.1e}" for name in ("error", "paper_error"))
        rank, status = f"{row['rank']} of {row['terms']}", str(row["status"])
        if "rank_with_one_probe" in row:
            status += f" (rank {row['rank_with_one_probe']} with one probe)"
        lines.append(layout.format(row["example"], *errors, rank, f"{row['seconds']:.1f}", status))
    return "\n".join(lines)
