"""Aligned text tables."""

from collections.abc import Iterable, Sequence

from ignite_es.errors import escape_controls


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Left-align the first column and right-align the others. `None` is shown as a dash."""
    lines = [["-" if cell is None else escape_controls(str(cell)) for cell in row] for row in (header, *rows)]
    name_width, *cell_widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, cell_widths)]).rstrip()
        for name, *cells in lines
    )
