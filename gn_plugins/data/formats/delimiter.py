"""Which character separates the cells of a list or a table."""

import csv
from collections.abc import Callable, Sequence

# On a tie the earlier wins, since commas may be decimal ones.
DELIMITERS = "\t;,|"


def find_delimiter(lines: Sequence[str], is_row: Callable[[list[str]], bool]) -> str | None:
    """The one that makes rows of the most lines. csv.Sniffer is misled by titles and by commas in names."""

    def rows(delimiter: str) -> int:
        heads = ([line[: csv.field_size_limit()]] for line in lines)
        split = (
            next(csv.reader(head, delimiter=delimiter, skipinitialspace=True), []) for head in heads
        )
        return sum(is_row([cell.strip() for cell in cells if cell.strip()]) for cells in split)

    return max(filter(rows, DELIMITERS), key=rows, default=None)
