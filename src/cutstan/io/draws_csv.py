"""Reads draws from a CSV file written by Stan, R, pandas or a spreadsheet. Only requested columns are parsed."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from math import ceil

import numpy as np
from numpy.typing import NDArray

from cutstan._util.files import PathLike, read_text
from cutstan.errors import CutstanError, Location

_NUMBER_PATTERN = re.compile(r"[+-]?(?:[\d.,]*\d[\d.,]*(?:e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
_UNAMBIGUOUS_DECIMAL = re.compile(
    r"[+-]?(?![1-9]\d{0,2}[.,]\d{3}$)\d*([.,])\d+(?:e[+-]?\d+)?", re.IGNORECASE
)  # unlike 1,234
_SUMMARY_ROW = re.compile(r"""[\s,;"]*(?:grand |sub)?(?:totals?|sum|mean|average|median|sd)\b""", re.IGNORECASE)
# Spreadsheet errors (#DIV/0!, #N/A, ####) and a # that heads a column of row numbers are not comments.
_CELL_WITH_HASH = re.compile(r'"?#(?:[A-Z/0¡]+[!?]|N/?[ADV]\b|#*"?[,;\t]"?[-\w.#])')
_DELIMITER_SAMPLE_ROWS = 50


class DrawsFile:
    """The column `names` and the (line number, text) `rows` of a file, without comments, titles or warm-up."""

    def __init__(self, path: PathLike) -> None:
        self.origin = str(path)
        lines = list(enumerate(read_text(path, "file of draws").split("\n"), 1))
        comments = [(line_number, line) for line_number, line in lines if _is_comment(line)]
        rows = [(line_number, line) for line_number, line in lines if line.strip(' \t,;|"') and not _is_comment(line)]
        self.delimiter = _detect_delimiter([line for _, line in rows[:_DELIMITER_SAMPLE_ROWS]])
        first_data_index = next((i for i, (_, line) in enumerate(rows) if self._has_numbers(line)), None)
        if first_data_index is None:
            raise CutstanError("The file has no draws.", Location(self.origin))
        if first_data_index == 0:
            raise CutstanError("The draws need a header row of names, such as phi[1].", self._locate_row(rows[0]))
        # Titles and a header may both precede the draws; a row of text between the header and the draws is rejected.
        cell_counts = [sum(map(bool, self._split_cells(line))) for _, line in rows[:first_data_index]]
        header_index = cell_counts.index(max(cell_counts)) if max(cell_counts) > 1 else first_data_index - 1
        self.names = self._parse_header(rows[header_index][1])
        self.rows = self._drop_warmup(rows[header_index + 1 :], comments)
        self._check_rows()

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, columns: Sequence[int]) -> NDArray[np.float64]:
        lines = (line for _, line in self.rows)
        try:
            values = np.loadtxt(lines, delimiter=self.delimiter, quotechar='"', comments=None, usecols=columns, ndmin=2)
        except ValueError:
            return self._read_by_cell(columns)
        return values

    def _read_by_cell(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """The slow path, which accepts decimal commas and reports the invalid cell."""
        matches = (_UNAMBIGUOUS_DECIMAL.fullmatch(cell) for _, line in self.rows for cell in self._split_cells(line))
        decimal_marks = {match[1] for match in matches if match} or {"."}
        values = np.empty((len(self.rows), len(columns)))
        for row_index, row in enumerate(self.rows):
            cells = self._split_cells(row[1])
            for output_index, column in enumerate(columns):
                text = cells[column].replace("\N{MINUS SIGN}", "-")
                separators = set(text) & set(".,")
                is_unambiguous = not separators or separators == decimal_marks or _UNAMBIGUOUS_DECIMAL.fullmatch(text)
                try:
                    values[row_index, output_index] = float(text.replace(",", ".") if is_unambiguous else "")
                except ValueError:
                    cause = f"{self.names[column]} is {repr(text[:40]) if text else 'empty'}, where a number is needed."
                    hint = "Write numbers with one kind of decimal mark and no thousands separator."
                    raise CutstanError(
                        cause, self._locate_row(row), hint if _NUMBER_PATTERN.fullmatch(text) else ""
                    ) from None
        return values

    def _split_cells(self, line: str) -> list[str]:
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))]
        except csv.Error as error:
            raise CutstanError(f"Not a CSV file: {error}.", Location(self.origin)) from None

    def _has_numbers(self, line: str) -> bool:
        """Whether `line` looks like a row of draws: at least a third of its cells are numeric."""
        cells = [cell for cell in self._split_cells(line) if cell]
        number_count = sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in cells)
        return number_count > 0 and 3 * number_count >= len(cells) and (len(cells) > 1 or self.delimiter not in line)

    def _parse_header(self, line: str) -> list[str]:
        """The comma in an unquoted `Sigma[1,2]` does not end the name."""
        return self._split_cells(re.sub(r"\[[\d, ]*\]", lambda match: match[0].replace(",", "."), line))

    def _drop_warmup(self, rows: list[tuple[int, str]], comments: list[tuple[int, str]]) -> list[tuple[int, str]]:
        matches = (re.match(r'"?#\s*(\w+)\s*=\s*(\w+)', line) for _, line in comments)
        config = {match[1]: match[2] for match in matches if match}
        if config.get("method") == "optimize":
            raise CutstanError("The file holds an optimum, not draws.", Location(self.origin))
        if config.get("method") == "variational":
            return rows[1:]  # the first row is the mean
        for comment_line_number, line in comments:
            if "Adaptation terminated" in line:
                if any(line_number > comment_line_number and line == comments[0][1] for line_number, line in comments):
                    break  # several files joined into one: their repeated headers are rejected as text
                return [row for row in rows if row[0] > comment_line_number]
        if config.get("save_warmup") in ("1", "true") and config.get("algorithm") != "fixed_param":
            warmup_count, thin = config.get("num_warmup", config.get("warmup", "0")), config.get("thin", "1")
            if warmup_count.isdecimal() and thin.isdecimal():
                return rows[ceil(int(warmup_count) / max(int(thin), 1)) :]
        return rows

    def _check_rows(self) -> None:
        if not self.rows:
            raise CutstanError("The file has no draws after warm-up.", Location(self.origin))
        widths = [
            len(self._split_cells(line)) if '"' in line else line.count(self.delimiter) + 1 for _, line in self.rows
        ]
        if set(widths) == {len(self.names) + 1}:
            has_last_column = any(self._split_cells(line)[-1] for _, line in self.rows)
            first_cells = [self._split_cells(line)[0] for _, line in self.rows]
            has_row_names = first_cells == [
                str(i + 1) for i in range(len(first_cells))
            ]  # R's write.table leaves them unnamed
            if not has_last_column:
                self.names.append("")
            elif has_row_names or all(line.startswith('"') for _, line in self.rows):
                self.names.insert(0, "")
        for width, row in zip(widths, self.rows, strict=True):
            if width != len(self.names):
                cause = f"This row has {width} values, but the header has {len(self.names)} names."
                raise CutstanError(cause, self._locate_row(row))
            if _SUMMARY_ROW.match(row[1]):
                raise CutstanError("This row is a summary, not a draw.", self._locate_row(row), "Remove it.")

    def _locate_row(self, row: tuple[int, str]) -> Location:
        return Location(self.origin, row[0], 0, row[1])


def _is_comment(line: str) -> bool:
    """A spreadsheet may quote a comment, or put `sep=;` first."""
    return line.startswith(("#", '"#', "sep=")) and not _CELL_WITH_HASH.match(line)


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Returns the delimiter with a consistent count per line. The comma ranks low: it may be a decimal mark."""
    unquoted_lines = [re.sub(r'"[^"]*"|\[[\d, ]*\]', "x", line).strip(" ") for line in lines]
    for delimiter in "\t;|, ":
        counts = Counter(line.count(delimiter) for line in unquoted_lines)
        if counts and (modal_count := counts.most_common(1)[0][0]) and counts[modal_count] > 1:
            return delimiter
        if len(unquoted_lines) == 2 and not counts[0]:
            return delimiter
    return ","
