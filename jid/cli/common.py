"""What the subcommands share."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from jaxtyping import PyTree

from jid.io.atomic import write_atomically
from jid.io.options import ReadOptions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The random seed.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]

NoiseTexts = Annotated[
    list[str] | None,
    typer.Option(
        "--noise",
        metavar="[NAME=]NOISE",
        help="Of all sensors or of one: a deviation, a share such as 2%, or a kind such as counts.",
    ),
]
PlotFile = Annotated[Path | None, typer.Option(help="Plot the model against the data here.")]

# Each option of `jid.read`, with its type, its flag, the word for its value, and its help.
_FILE_OPTIONS = {
    "time": (str, "--time", "COLUMN", "The time column."),
    "dt": (float, "--dt", "STEP", "The time between rows."),
    "time_format": (str, "--time-format", "LAYOUT", "Such as mm.ss, %y/%m/%d or number."),
    "day_first": (bool, "--day-first/--month-first", None, "How dates start."),
    "year": (int, "--year", "YEAR", "Of the earliest date, if dates have none."),
    "decimal": (str, "--decimal", "MARK", "'.' or ','."),
    "encoding": (str, "--encoding", "NAME", "Of a text, such as cp1251."),
    "sheet": (str, "--sheet", "NAME", "A workbook's sheet."),
    "axes": (str, "--axes", "NAMES", "A field's axes in order, as x,y,t."),
    "run": (list[str], "--run", "COLUMN", "A column that labels runs."),
    "names": (str, "--names", "COLUMN", "The column of variables' names."),
    "values": (str, "--values", "COLUMN", "The column of their values."),
}


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command every option of `jid.read`, in place of its parameter `options`."""
    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
    for name, (kind, flag, word, text) in _FILE_OPTIONS.items():
        option = typer.Option(flag, metavar=word, help=text, rich_help_panel="Reading files")
        declared = Annotated[kind | None, option]  # type: ignore[valid-type]
        parameters.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=declared)
        )

    @functools.wraps(command)
    def with_options(**arguments: PyTree) -> None:
        given = {name: arguments.pop(name) for name in _FILE_OPTIONS}
        given["axes"] = given["axes"] and [axis.strip() for axis in given["axes"].split(",")]
        with one_line_errors():
            options = ReadOptions(**given)
        command(**arguments, options=options)

    # typer reads both of these.
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, RuntimeError) as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None
    except MemoryError:
        typer.echo("Error: This does not fit in memory.", err=True)
        raise typer.Exit(1) from None


def assignments(options: Sequence[str], flag: str, *counts: int) -> dict[str, list[float]]:
    """NAME=VALUE or NAME=LOW:HIGH, as `counts` allows."""
    found = {}
    for option in options:
        name, _, text = option.replace(" ", "").partition("=")
        try:
            found[name] = numbers = [float(part) for part in text.split(":")]
        except ValueError:
            numbers = []
        if (
            len(numbers) not in counts
            or numbers != sorted(numbers)
            or not math.isfinite(sum(numbers))
        ):
            forms = " or ".join(["NAME=VALUE", "NAME=LOW:HIGH"][count - 1] for count in counts)
            raise ValueError(f"{flag} takes {forms}, not {option!r}.")
    return found


def noise_of(options: Sequence[str] | None, sensors: Sequence[str]) -> dict[str, str] | None:
    """`noise=` from each NOISE, which is for all the `sensors`, and NAME=NOISE."""
    found: dict[str, str] = {}
    for option in sorted(options or (), key=lambda text: "=" in text):
        name, _, text = option.replace(" ", "").rpartition("=")
        found |= dict.fromkeys([name] if name else sensors, text)
    return found or None


def require_distinct(sources: Sequence[Path], results: Sequence[Path | None]) -> None:
    """Before any work: no result may replace an input or another result, or lack its folder."""
    taken = [path.resolve() for path in sources]
    for path in filter(None, results):
        if path.resolve() in taken:
            raise ValueError(f"{path} is already in use here: choose another name for the result.")
        if not path.resolve().parent.is_dir() or path.is_dir():
            raise ValueError(f"Cannot write {path}: it is a folder, or its folder does not exist.")
        taken.append(path.resolve())


def blank_figure() -> "Figure":
    """One that needs no display."""
    from matplotlib.figure import Figure

    return Figure(layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    kind = path.suffix[1:].lower() or "png"
    write_atomically(path, lambda file: figure.savefig(file, format=kind, dpi=150))
