"""Scans stored as text, one point a line. The first lines give the layout, and numpy.loadtxt reads the rest."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Callable
from itertools import product, takewhile
from operator import length_hint
from pathlib import Path

import numpy as np
from scan_tables import NAME_THEM, UNIT, Array, ScanError, named_axes, points_of

ENCODINGS = ["utf_8", "utf_16", "latin_1"]  # numbers read alike in Latin-1 and in the other code pages
SEPARATORS = (";", "\t", "|", ",", None)  # None is any run of spaces. A comma comes late, as it may be a decimal mark
NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
SPACED = re.compile(r"[-+]?\d{1,3}(\s\d{3})+([.,]\d+)?")  # 5 412 345,6 is refused, and not read as three numbers
COMMENT = re.compile(r"\s*(//|%|#(?!N/A|[A-Z/0]+[!?]))")  # but not a spreadsheet's #N/A or #DIV/0!


def read_text(path: Path) -> Array:
    import charset_normalizer

    # With no threshold, a file is accepted however little it looks like prose.
    text = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=math.inf).best()
    lines = re.split(r"\r\n?|\n", str(text).replace("\N{MINUS SIGN}", "-"))
    rows = [i for i, line in enumerate(lines) if line.strip(' \t,;|"') and not COMMENT.match(line)]
    if path.suffix.lower() == ".pts":  # each of its scans starts with a count
        rows = [i for i in rows if not lines[i].strip().isdigit()]
    start, separator = _first_point(lines, rows)
    width = len(_cells(lines[start], separator))
    places = _named_columns(lines[:start], separator, width)

    first, last = (_cells(lines[row], separator)[0] for row in (start, rows[-1]))
    if NUMBER.fullmatch(first) and last.isalpha() and not NUMBER.fullmatch(last):
        raise ScanError(f"line {rows[-1] + 1} starts with {last!r}, so it may be a summary and no point: remove it")

    decimal_marks: set[str] = set()
    spellings: set[str] = set()

    def coordinate(cell: str) -> float:
        decimal_marks.update(mark for mark in ".," if mark in cell)
        if len(decimal_marks) > 1:
            raise ValueError
        spellings.add("whole" if "," not in cell else "either" if THOUSANDS.fullmatch(cell) else "decimal")
        return float(cell.replace(",", ".")) if cell.strip() not in ("", "NA", "n/a", "N/A", "#N/A") else math.nan

    converters: dict[int | str, Callable[[str], float]] = {
        i: coordinate if i in (places or range(3)) else lambda _: 0 for i in range(width)
    }
    remaining = iter([i for i in rows if i >= start])
    try:
        table = np.loadtxt(
            (lines[i] for i in remaining),
            delimiter=separator,
            converters=converters,
            comments=None,
            quotechar='"',
            ndmin=2,
        )
    except ValueError:
        row = rows[-1 - length_hint(remaining)]
        count = len(_cells(lines[row], separator))
        if count != width:
            cause = f"has {count} values, but line {start + 1} has {width}: correct or remove it"
        elif len(decimal_marks) > 1:
            cause = "mixes dots and commas in the coordinates: write one decimal mark, and no thousands separator"
        else:
            cause = "has x, y or z that is no number: correct or remove it, or name the columns above the points"
        raise ScanError(f"line {row + 1}, {lines[row][:80]!r}, {cause}") from None
    if spellings == {"whole", "either"}:
        raise ScanError("its commas, as in 1,234, may separate thousands or decimals: write the numbers without them")
    starts_with_x = places or width == 3 or path.suffix.lower().startswith((".xyz", ".pts"))
    if not starts_with_x and len(table) > 10 and (np.diff(table[:, 0]) >= 0).all() and (table[:, 0] % 1).any():
        raise ScanError(f"its first column only rises, so it may be a time, or x in order: {NAME_THEM}")
    return table[:, places] if places else points_of(table)


def _cells(line: str, separator: str | None) -> list[str]:
    line = line if separator else " ".join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))]


def _first_point(lines: list[str], rows: list[int]) -> tuple[int, str | None]:
    """The line of the first point, and what separates its values."""
    for row in takewhile(lambda row: any(map(str.isalpha, NUMBER.sub("", lines[row]))), rows[:100]):
        if any(named_axes(_cells(lines[row], separator)) for separator in SEPARATORS):
            rows = rows[rows.index(row) :]  # what is above the headings is a title, even if it has numbers
            break
    for row, separator in product(rows[:1000], SEPARATORS):
        cells = _cells(lines[row], separator)
        numbers = [cell for cell in cells if NUMBER.fullmatch(cell) or (separator != "," and SPACED.fullmatch(cell))]
        if len(numbers) >= 3 and not named_axes(cells):
            break
    else:
        raise ScanError("it starts with no line of three numbers: write x, y and z of one point on each line")

    place, numbering = rows.index(row), list(filter(None, cells))
    if numbering == [str(i) for i in range(len(numbering))] and "." in lines[rows[-1]]:
        return rows[place + 1], separator  # pandas heads unnamed columns 0, 1, 2
    for earlier in reversed(rows[:place]):  # points with a faulty value must not pass for a title
        above = _cells(lines[earlier], separator)
        if len(above) != len(cells) or named_axes(above) or not any(re.match(r"\W*\d", cell) for cell in above):
            break
        row = earlier
    return row, separator


def _named_columns(above: list[str], separator: str | None, width: int) -> list[int] | None:
    """The places of x, y and z according to the lines above the points, or None if those name no columns."""
    plain = [UNIT.sub("", line).lstrip(" #/%") for line in above]
    for row, each in product(reversed(range(len(above))), (separator, *SEPARATORS)):
        if places := named_axes(names := _cells(plain[row], each)):
            if len(names) == width:
                return places
            if places != [0, 1, 2] or '"' in above[row]:
                raise ScanError(f"line {row + 1} names {len(names)} columns, but the points have {width}: name each")
            return None  # the column without a name may be the first, as pandas and R write their index
    for row, line in enumerate(plain):
        names = _cells(line, separator)
        if names[:4] == ["", "0", "1", "2"]:  # pandas' index, and its unnamed columns
            return [1, 2, 3]
        if (
            len(names) == width
            and sum(any(map(str.isalpha, name)) for name in names) > 1
            and (width > 3 or not COMMENT.match(above[row]))
            and names != [f"{names[0][:-1]}{i + 1}" for i in range(width)]  # such as R's V1, V2, V3
        ):
            raise ScanError(
                f"line {row + 1} names the columns {', '.join(names)}, and which are the coordinates is unclear: "
                "name one each x, y and z, or remove the line to use the first three"
            )
    return None
