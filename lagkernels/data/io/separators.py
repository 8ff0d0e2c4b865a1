"""Detection of the separator and the quote character of a text file."""

import re
from statistics import mode

from lagkernels.data.io.cell_patterns import is_value

_SEPARATORS = ",;\t|"
_SAMPLE_LINE_COUNT = 20
_SAMPLE_LENGTH = 10_000
_SINGLE_QUOTED_CELL = re.compile(rf"(?:^|[{_SEPARATORS}]) *'[^']*' *(?:$|[{_SEPARATORS}])")


def detect_dialect(head: list[str]) -> tuple[str, str]:
    """Return the separator and the quote character of a file whose first lines are `head`.

    Raises:
        ValueError: If the lines are empty, or have no consistent separator.
    """
    lines = [line for line in head if line.strip()]
    if not lines:
        raise ValueError("it is empty")
    # Sample the last lines, because titles and notes above the table follow no dialect.
    sample = lines[-min(_SAMPLE_LINE_COUNT, 2 + _SAMPLE_LENGTH // max(map(len, lines))) :]
    text = "".join(sample)
    quoted_count = sum(bool(_SINGLE_QUOTED_CELL.search(line)) for line in sample)
    quote = "'" if '"' not in text and 2 * quoted_count > len(sample) else '"'

    def count_cells(line: str, separator: str) -> int:
        return re.sub(f"{quote}[^{quote}]*{quote}", "", line).count(separator) + 1

    # Dates contain spaces, so the space is a candidate only in a file with no other.
    candidates = [separator for separator in _SEPARATORS if separator in text] or [" "]
    # A character inside cells, as in the id CA|FOODS|1, gives the header another cell count.
    header = _guess_header_line(lines)
    header_separators = [
        separator
        for separator in candidates
        if separator in header
        and count_cells(header, separator) == mode(count_cells(line, separator) for line in sample)
    ]
    if len(header_separators) == 1 and header_separators != [" "]:
        return header_separators[0], quote
    if max(map(len, sample)) > _SAMPLE_LENGTH:  # The sniffer takes seconds for each megabyte.
        text = "".join(line.rstrip("\n")[:_SAMPLE_LENGTH] + "\n" for line in sample)
    return _sniff_separator(text, header_separators or candidates), quote


def _guess_header_line(lines: list[str]) -> str:
    """Return the last line with no number or date above the median data line, or ""."""
    has_value = [
        any(is_value(cell.strip()) for cell in re.split(f"[{_SEPARATORS}]", line[:_SAMPLE_LENGTH]))
        for line in lines
    ]
    data_indices = [index for index, is_data in enumerate(has_value) if is_data]
    median_index = data_indices[len(data_indices) // 2] if data_indices else 0
    return next((lines[i] for i in reversed(range(median_index)) if not has_value[i]), "")


def _sniff_separator(text: str, candidates: list[str]) -> str:
    import clevercsv  # Slow to import, and most files do not need it.

    dialect = clevercsv.Sniffer().sniff(text, delimiters=candidates)
    if dialect is None:
        raise ValueError(
            "its separator cannot be detected; add a header, and use commas, semicolons or tabs "
            "throughout"
        )
    # A single column has no separator, and a tab splits none of its cells.
    return str(dialect.delimiter) or "\t"
