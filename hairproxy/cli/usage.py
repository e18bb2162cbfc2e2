"""`hairproxy usage`: the running gateway's usage, as a table or as CSV."""

import argparse
import csv
import sys
from typing import Any
from urllib.parse import urlencode

from hairproxy.cli.remote import call
from hairproxy.cli.text import printable

COLUMNS = ("day", "caller", "route", "requests", "gpu_seconds", "images")
# A spreadsheet runs a cell that starts with one of these, also in their full-width forms.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20'")


def usage(options: argparse.Namespace) -> bool:
    given = {name: value for name in ("from", "to", "caller") if (value := vars(options)[name])}
    rows = call(options.config, "GET", f"/api/usage?{urlencode(given)}")["usage"]
    if options.csv:
        print(",".join(COLUMNS), end="\r\n")
        # Quoted, since some spreadsheets split a line at semicolons.
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_cell(row[name]) for name in COLUMNS] for row in rows)
    else:
        _print_table(rows)
    return True


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _print_table(rows: list[dict[str, Any]]) -> None:
    total = {"day": "total", "caller": "", "route": ""}
    total |= {name: sum(row[name] for row in rows) for name in COLUMNS[3:]}
    lines = [list(COLUMNS)]
    for row in (*rows, total):
        shown = row | {"gpu_seconds": f"{row['gpu_seconds']:.1f}"}
        lines.append([printable(str(shown[name])) for name in COLUMNS])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, "<<<>>>", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells))
