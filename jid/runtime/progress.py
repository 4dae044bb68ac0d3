"""A progress bar for long studies."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(label: str, total: int, shown: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. `shown=None` draws it in a terminal only."""
    console = Console(stderr=True)
    hidden = not console.is_terminal if shown is None else not shown
    if hidden:
        yield lambda count: None
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=shown is None) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)
