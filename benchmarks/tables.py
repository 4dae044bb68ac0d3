"""Results as Markdown tables, ready for the docs."""


def show(title: str, rows: list[dict]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(f"\n{title}\n")
    print(
        "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines),
        end="\n\n",
        flush=True,
    )
