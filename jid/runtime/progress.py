"""A progress bar for long studies, which also shows that a compilation is under way."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

# Without a bar, a compilation that takes this many seconds gets one line.
_PATIENCE = 15.0


@contextlib.contextmanager
def progress_bar(label: str, total: int, shown: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. `shown=None` draws it in a terminal only."""
    console = Console(stderr=True)
    if shown is None and not console.is_terminal:
        note = threading.Timer(_PATIENCE, console.print, [f"{label}: still compiling."])
        note.start()
        try:
            yield lambda count: note.cancel()
        finally:
            note.cancel()
        return
    if shown is False:
        yield lambda count: None
        return
    if not console.is_terminal:
        yield _in_lines(console, label, total)
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(SpinnerColumn(), *columns, console=console, transient=shown is None) as bar:
        task = bar.add_task(f"{label}: compiling", total=total)
        yield lambda count: bar.update(task, advance=count, description=label)


def _in_lines(console: Console, label: str, total: int) -> Callable[[int], None]:
    """In a log, a bar would appear only once it is full. A line for each tenth appears at once."""
    done = 0
    console.print(f"{label}: started.")

    def advance(count: int) -> None:
        nonlocal done
        before, done = done, done + count
        if 10 * done // max(total, 1) > 10 * before // max(total, 1):
            console.print(f"{label}: {done}/{total}")

    return advance
