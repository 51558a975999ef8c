"""Reading a table as people save it: CSV with any usual delimiter, .xlsx, or JSON Lines."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

lazy from openpyxl.cell import Cell
lazy from openpyxl.utils.escape import unescape

from vlmkit import files
from vlmkit.errors import InputError
from vlmkit.files import Record
from vlmkit.ranks import print0

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
DELIMITERS = ",;\t|"
MAX_BYTES = 50_000_000
MAX_TITLE_ROWS = 20
MAX_HEADER_CHARACTERS = 10_000

Row = tuple[int, list[str]]  # its number in the file, and its cells


class Formatted(str):
    """The value of a workbook cell that shows something else: "0.5" for 50%, or a date for 1/2."""


def read_table(
    path: Path,
    required: Sequence[str],
    encoding: str | None = None,
    synonyms: Mapping[str, str] = {},
    any_size: bool = False,
) -> Iterator[Record]:
    """Each row that is not blank, with its cells under the names that `column_names` gives.

    The header is the first row that has all `required` columns. Cells are text, JSON values stay
    as they are, and a short row lacks its last keys. `encoding` is the value of the command's
    --encoding flag; without one, the file must be UTF-8.
    """
    size = path.stat().st_size
    if size == 0:
        raise InputError(f"{path} is empty")
    if size > MAX_BYTES and not any_size:
        raise InputError(f"{path} is larger than the {MAX_BYTES // 10**6} MB that a sheet may have")

    known = known_names(required, synonyms)
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        for where, fields in files.read_records(path):
            yield where, dict(zip(column_names(where, list(fields), known), fields.values()))
        return
    if suffix == ".xlsx":
        rows = workbook_rows(path, required, known)
    else:
        rows = text_rows(path, required, known, encoding)

    number, header = next(rows)
    while is_blank(header[-1]):  # a spreadsheet pads all rows to the widest
        header.pop()
    names = column_names(f"{path}, row {number}", header, known)
    for number, cells in rows:
        where = f"{path}, row {number}"
        if not all(map(is_blank, cells[len(names) :])):
            question = "does an answer hold the delimiter, unquoted?"
            raise InputError(f"{where}: more cells than the header has; {question}")
        if not all(map(is_blank, cells)):
            yield where, dict(zip(names, cells))


def is_blank(text: str) -> bool:
    """Nothing but white space and invisible marks."""
    return all(char.isspace() or unicodedata.category(char) == "Cf" for char in text)


# ---- The header ----


def bare_title(title: str) -> str:
    """'Question ID' -> questionid, 'Confidence (1-5)' -> confidence."""
    return re.sub(r"\(.*\)|[\W_]", "", unicodedata.normalize("NFKC", title).lower())


def known_names(required: Sequence[str], synonyms: Mapping[str, str]) -> dict[str, str]:
    """The caller's name for each bare title that means something to it."""
    known = {bare_title(title): name for title, name in synonyms.items()}
    for name in *required, *synonyms.values():
        known[bare_title(name)] = name
    return known


def column_names(where: str, titles: Sequence[str], known: Mapping[str, str]) -> list[str]:
    """A known column gets the caller's name. Any other, such as 'L2 Category', gets l2_category."""
    bare_titles = [bare_title(title) for title in titles]
    names: list[str] = []
    for number, (title, bare) in enumerate(zip(titles, bare_titles), start=1):
        name = known.get(bare)
        if name and bare != bare_title(name) and bare_title(name) in bare_titles:
            name = None  # a synonym only stands in for a column that is missing
        if not name:
            name = "_".join(re.findall(r"\w+", title.lower())) or f"column_{number}"
            while name in names or name in known.values():
                name += f"_{number}"
        names.append(name)

    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{where}: {names.count(name)} columns are called '{name}'")
    return names


def find_header(
    path: Path, candidates: Iterable[list[str]], required: Sequence[str], known: Mapping[str, str]
) -> int:
    """The index of the first candidate that names all required columns."""
    fewest_lacking = list(required)
    for index, titles in enumerate(candidates):
        names = {known.get(bare_title(title)) for title in titles}
        lacking = [name for name in required if name not in names]
        if not lacking:
            return index
        fewest_lacking = min(fewest_lacking, lacking, key=len)
    nearest = f"the nearest lacks the column(s) {', '.join(fewest_lacking)}"
    raise InputError(f"{path}: no header in the first {MAX_TITLE_ROWS} rows; {nearest}")


# ---- The rows of each format, from the header on ----


def text_lines(path: Path, encoding: str | None) -> Iterator[str]:
    advice = "save it as CSV UTF-8"
    if encoding:
        advice += ", or name its --encoding, such as utf-16, utf-16-le, cp1252 or cp949"
    encoding = encoding or "utf-8-sig"
    try:
        with open(path, encoding=encoding, newline="") as file:
            for line in file:
                if "\0" in line:  # UTF-16 without its byte-order mark passes for UTF-8
                    raise InputError(f"{path} has NUL characters; {advice}")
                yield line
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} is not {encoding.removesuffix('-sig')} text; {advice}") from error


def text_rows(
    path: Path, required: Sequence[str], known: Mapping[str, str], encoding: str | None
) -> Iterator[Row]:
    """The delimiter is the one under which the header can be read."""
    lines = text_lines(path, encoding)
    first_lines = list(itertools.islice(lines, MAX_TITLE_ROWS))
    candidates = []
    for line, delimiter in itertools.product(first_lines, DELIMITERS):
        candidates.append(next(csv.reader([line[:MAX_HEADER_CHARACTERS]], delimiter=delimiter), []))
    title_rows, choice = divmod(find_header(path, candidates, required, known), len(DELIMITERS))
    delimiter = DELIMITERS[choice]

    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole image
    reader = csv.reader(
        itertools.chain(first_lines[title_rows:], lines),
        delimiter=delimiter,
        skipinitialspace=delimiter != "\t",  # people type a space after a comma
        strict=True,
    )
    number = title_rows + 1
    try:
        for cells in reader:
            yield number, cells
            number = title_rows + reader.line_num + 1
    except csv.Error as error:
        question = "is a quotation mark out of place?"
        raise InputError(f"{path}, row {number}: {error}; {question}") from error


def cell_text(cell: Cell) -> str:
    if cell.value is None:
        return ""
    if isinstance(cell.value, str):
        return unescape(cell.value)  # Excel stores a carriage return as _x000D_
    text = str(cell.value)
    if cell.number_format in ("General", "@"):
        return text
    if cell.number_format == "0" and isinstance(cell.value, int):
        return text
    return Formatted(text)


def workbook_rows(path: Path, required: Sequence[str], known: Mapping[str, str]) -> Iterator[Row]:
    """Of the sheet that was open at saving. A formula gives the value that it had then."""
    try:
        import openpyxl
    except ImportError as error:
        remedy = "pip install openpyxl to read a spreadsheet, or save it as CSV UTF-8"
        raise InputError(f"{path}: {remedy}") from error

    try:
        book = openpyxl.load_workbook(path, data_only=True)
        table = [list(map(cell_text, cells)) for cells in book.active.iter_rows()]
    except Exception as error:  # a damaged file can raise nearly anything in openpyxl
        raise InputError(f"{path} is not an Excel workbook: {error}") from error
    if len(book.worksheets) > 1:
        sheets = f"{path} has {len(book.worksheets)} sheets"
        print0(f"note: {sheets}, and only the one that was open at saving is read")

    title_rows = find_header(path, table[:MAX_TITLE_ROWS], required, known)
    return enumerate(table[title_rows:], start=title_rows + 1)
