"""People's answers: a sheet with a row for each, or the ten that come with a VQAv2 question."""

import csv
import io
import re
import unicodedata
import zipfile
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import score
from extras.benchmarks import mmstar, vqa
from extras.benchmarks.downloads import listed
from extras.blind import questions
from extras.blind.questions import Item
from score import InputError, field, read_json

COLUMNS = "rater", "question_id", "answer", "confidence"
SYNONYMS = {"participant": "rater", "subject": "rater", "raterid": "rater", "questionid": "question_id"}
VQA_CONFIDENCE = {"no": 1, "maybe": 3, "yes": 5}  # the ends and the middle of the study's scale
MAX_BYTES, MAX_ANSWER, MAX_TITLE_ROWS = 50_000_000, 200, 20


class Response(NamedTuple):
    where: str
    rater: str | None  # None for a true answer: VQAv2's people saw the image, and differ from question to question
    question_id: str
    answer: str
    confidence: int  # 1 to 5
    canonical: str = ""  # phi(answer) of Eq. 1


def tidy(value: object) -> str:
    """Full-width letters and no-break spaces become plain ones, and invisible marks go."""
    text = unicodedata.normalize("NFKC", "" if value is None else str(value)).replace("’", "'")
    return " ".join("".join(c for c in text if unicodedata.category(c) != "Cf").split())


def is_foreign(text: str) -> bool:
    """Whether a letter or digit is of another script than Latin."""
    return any(c.isalnum() and not c.isascii() and "LATIN" not in unicodedata.name(c, "") for c in text)


def column_name(title: str) -> str:
    """'Question ID' -> question_id, 'Confidence (1-5)' -> confidence."""
    name = re.sub(r"\(.*\)|[\W_]", "", tidy(title).lower())
    return SYNONYMS.get(name, name)


def find_header(path: Path, readings: Iterable[tuple[Any, list[str]]]) -> Any:
    """The label of the first reading of a row that names all the columns."""
    best: set[str] = set()
    for label, cells in readings:
        best = max(best, set(COLUMNS) & set(map(column_name, cells)), key=len)
        if len(best) == len(COLUMNS):
            return label
    lacking = ", ".join(name for name in COLUMNS if name not in best)
    raise InputError(f"{path}: no header in the first {MAX_TITLE_ROWS} rows; the nearest lacks the column(s) {lacking}")


def text_rows(path: Path, encoding: str) -> list[tuple[int, list[str]]]:
    """(line number, cells) from the header on. The delimiter is the one under which the header can be read."""
    try:
        lines = io.StringIO(path.read_text(encoding)).readlines()
    except (UnicodeError, LookupError) as error:
        advice = "save it as CSV UTF-8, or name its --encoding, such as utf-16, cp1252 or cp949"
        raise InputError(f"{path} is not {encoding.removesuffix('-sig')} text; {advice}") from error
    if "\0" in "".join(lines[:MAX_TITLE_ROWS]):
        raise InputError(f"{path} has NUL characters; save it as CSV UTF-8, or name its --encoding, such as utf-16-le")
    first = enumerate(line[:10_000] for line in lines[:MAX_TITLE_ROWS])
    readings = (((i, d), next(csv.reader([line], delimiter=d), [])) for i, line in first for d in ",;\t|")
    start, delimiter = find_header(path, readings)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], start + 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, row {line}: {error}; is a quotation mark out of place?") from error
    return rows


def workbook_rows(path: Path) -> list[tuple[int, list[str]]]:
    """(row number, cells) of the active sheet, from the header on."""
    try:
        table = mmstar.read_sheet(path)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"{path} is not an Excel workbook: {error}") from error
    with zipfile.ZipFile(path) as book:
        if (count := sum(bool(re.fullmatch(r"xl/worksheets/[^/]+", name)) for name in book.namelist())) > 1:
            score.say(f"note: {path} has {count} sheets, and only the one that was open at saving is read")
    return list(enumerate(table, start=1))[find_header(path, enumerate(table[:MAX_TITLE_ROWS])) :]


def records(path: Path, encoding: str) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    """(file and row, each cell under its title) for the rows that are not empty."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES // 10**6} MB that an answer sheet may have")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    if (suffix := path.suffix.lower()) in (".jsonl", ".json", ".ndjson"):
        yield from ((where, list(row.items())) for where, row in score.read_records(path))
        return
    (_, header), *rows = workbook_rows(path) if suffix == ".xlsx" else text_rows(path, encoding)
    while not tidy(header[-1]):  # a spreadsheet pads all rows to the widest
        header.pop()
    for number, cells in rows:
        where = f"{path}, row {number}"
        if any(map(tidy, cells[len(header) :])):
            raise InputError(f"{where}: more cells than the header has; does an answer hold the delimiter, unquoted?")
        if any(map(tidy, cells)):
            yield where, list(zip(header, cells))


def find_item(key: str, items: dict[str, Item]) -> Item:
    key = re.sub(r"\.0+$", "", key)  # as a table of floats writes whole numbers
    found = [items[name] for name in (key.lower(), *(f"{b}:{key}" for b in questions.BENCHMARKS)) if name in items]
    if len(found) > 1:
        raise InputError(f"question id {key} is ambiguous; write {' or '.join(item.id for item in found)}")
    if not found:
        raise InputError(f"unknown question id {key!r:.40}; is its benchmark given as --vqav2, --mmstar or --pope?")
    return found[0]


def read_row(where: str, cells: list[tuple[str, Any]], items: dict[str, Item]) -> Response:
    values = []
    for name in *COLUMNS, "canonical":
        found = [value for title, value in cells if column_name(title) == name]
        if len(found) > 1:
            raise InputError(f"{len(found)} columns are called '{name}'")
        if found and isinstance(found[0], bool | list | dict):
            raise InputError(f"'{name}' must be a text or a number, not {found[0]!r:.40}")
        values.append(tidy(found[0]) if found else "")
        if name in COLUMNS and not values[-1]:
            raise InputError(f"'{name}' is empty or missing")
    rater, key, answer, confidence, canonical = values
    if not re.fullmatch(r"[1-5]([.,]0+)?([Ee]\+?0+)?", confidence):
        raise InputError(f"confidence must be a whole number from 1 to 5, not {confidence!r:.40}")
    if max(len(answer), len(canonical)) > MAX_ANSWER:
        raise InputError(f"the answer is longer than {MAX_ANSWER} characters")
    if re.search("[\ud800-\udfff\ufffd]", rater + answer + canonical) or re.fullmatch(r"\?{2,}[? ]*", answer):
        raise InputError(f"{answer!a} or its rater has characters that were lost in saving; save the sheet as UTF-8")
    if re.fullmatch(r"=\w.*|#(NAME\?|VALUE!|REF!|N/A)|\d{4}-\d\d-\d\d 00:00:00", answer):
        raise InputError(
            f"the spreadsheet made a formula, an error or a date of the answer {answer!r}; type it as text"
        )
    return Response(where, rater.lower(), find_item(key, items).id, answer, int(confidence[0]), canonical)


def read_sheet(path: Path, items: list[Item], encoding: str = "utf-8-sig") -> list[Response]:
    """Every row, checked. Raters' names ignore letter case."""
    by_id, faults = {item.id: item for item in items}, []
    responses: dict[tuple, Response] = {}
    for where, cells in records(path, encoding):
        try:
            response = read_row(where, cells, by_id)
            if (first := responses.setdefault(response[1:3], response)) is not response:
                raise InputError(f"duplicate: {first.rater} answered {first.question_id} already at {first.where}")
        except InputError as error:
            faults.append(f"{where}: {error}")
    score.refuse_rows(faults)
    if not responses:
        raise InputError(f"{path} has no answers")
    return [responses[key] for key in sorted(responses)]  # so that no result depends on the order of the rows


def true_responses(args: Namespace, items: list[Item]) -> list[Response]:
    """VQAv2's answers with their confidence, and the label of any other question."""
    wanted = {item.id for item in items}
    responses = [Response(item.id, None, item.id, item.truth, 5) for item in items if item.benchmark != "vqav2"]
    for path in map(vqa.annotation_file, questions.downloads(args, "vqav2")):
        for where, row in listed(path, read_json(path), "annotations"):
            if (key := f"vqav2:{row['question_id']}") not in wanted:
                continue
            for human in row["answers"]:
                if (sure := field(where, human, "answer_confidence").strip().lower()) not in VQA_CONFIDENCE:
                    raise InputError(f"{where}: 'answer_confidence' must be yes, maybe or no, not {sure!r:.40}")
                if not (answer := tidy(human["answer"])):
                    raise InputError(f"{where}: an answer is empty")
                responses.append(Response(where, None, key, answer, VQA_CONFIDENCE[sure]))
    return responses
