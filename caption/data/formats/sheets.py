"""Spreadsheets. Each sheet becomes the text of a table, and is read as one."""

import csv
import io
from pathlib import Path

from caption.errors import CaptionError

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def tables(path: Path) -> dict[str, str]:
    """The sheets that are not empty, by name."""
    from python_calamine import CalamineError, CalamineWorkbook

    texts = {}
    try:
        with CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                text = io.StringIO()
                rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
                    map(_cell, row) for row in rows
                )
                texts[name] = text.getvalue().replace("\r\n", "\n")
    except (CalamineError, OSError) as error:
        raise CaptionError(
            f"Cannot read {path} as a spreadsheet: {error}. Save it again, or as CSV."
        ) from error
    return {name: text for name, text in texts.items() if text.strip()}


def _cell(value: object) -> object:
    """A spreadsheet holds the id 42 as 42.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
