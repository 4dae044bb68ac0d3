"""Messages stay short, however many names the data have."""

from collections.abc import Iterable

_MOST_NAMES, _LONGEST_NAME = 12, 40


def few(names: Iterable[object]) -> str:
    """The first few, with commas between them, and a count of the rest."""
    texts = [str(name) for name in names]
    shown = [n if len(n) <= _LONGEST_NAME else f"{n[:_LONGEST_NAME]}…" for n in texts[:_MOST_NAMES]]
    rest = len(texts) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
