"""LabVIEW's measurement files, in which each segment and each channel has its own clock."""

import re

_SEGMENT = re.compile(r"(?m)((?:^[A-Za-z].*\n)+\*\*\*End_of_Header.*\n(?:[ \t]*\n)*)(X_Value.*)\n")


def is_labview(text: str) -> bool:
    return text.startswith("LabVIEW Measurement") and "\nDelta_X" in text and "\nX_Value" in text


def as_one_table(text: str) -> str:
    """With tabs, decimal points, and its times in every row. Each line keeps its number."""
    above, *parts = _SEGMENT.split(text.replace(",", "." if "\nChannels\t" in text else "\t"))
    heads, headers, bodies = parts[::3], parts[1::3], parts[2::3]
    if len(set(headers)) != 1:
        raise ValueError("Each segment needs a header with the same channels: save others apart.")
    names = headers[0].split("\t")
    channels = [k for k, name in enumerate(names) if name not in ("X_Value", "Comment", "")]
    clocks = [dict(zip(channels, _clocks(head), strict=False)) for head in heads]
    # A column of times serves only the channel after it, unless all keep step.
    differ = any(len(set(each.values())) > 1 for each in clocks)
    added = [k for k in reversed(channels) if differ and names[k - 1] != "X_Value"]
    lines: list[list[str]] = [[]] * above.count("\n")
    run, last = 0, float("inf")
    for head, body, clock in zip(heads, bodies, clocks, strict=True):
        lines += [[]] * head.count("\n") + [[] if run else [names[0], "run", *names[1:]]]
        for k in () if run else added:
            lines[-1].insert(k + 1, "X_Value")
        rows = [line.split("\t") if line.strip() else [] for line in body.splitlines()]
        for count, cells in enumerate(filter(None, rows)):
            times = {k: f"{start + count * step:.15g}" for k, (start, step) in clock.items()}
            for k in added:
                cells.insert(k, times.get(k, "") if k < len(cells) else "")
            cells[0] = cells[0] or times.get(channels[0], "")
            # A segment whose times start again is another run.
            run += not count and float(cells[0]) <= last
            cells.insert(1, str(run))
        last = float(next((cells[0] for cells in reversed(rows) if cells), last))
        lines += rows
    if run == 1:
        lines = [cells[:1] + cells[2:] for cells in lines]
    return "\n".join(map("\t".join, lines)) + "\n" * text.endswith("\n")


def _clocks(head: str) -> list[tuple[float, float]]:
    """Each channel's first time and step."""
    settings = {name: cells for name, *cells in filter(None, map(str.split, head.splitlines()))}
    steps = settings.get("Delta_X", [])
    starts = settings.get("X0", ["0"] * len(steps))
    return list(zip(map(float, starts), map(float, steps), strict=False))
