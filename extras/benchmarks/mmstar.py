"""MMStar: multiple choice with the options inside the question. `chosen_letter` is the official matcher."""

import csv
import io
import re
import zipfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import score
from eval import Benchmark, Question
from extras.benchmarks import counts
from extras.benchmarks.downloads import embedded_name, find_file, unpack_images
from score import InputError, field

DIRECTLY = "\nAnswer the question directly."  # the official run's suffix for a table without option columns


def chosen_letter(prediction: str) -> str | None:
    """A to D, or None. The official rule has no word boundary: 'Answer: B' is A, and 'The answer is (D)' nothing."""
    match = re.match(r"(?:\(|option |the answer is )?([a-d])", prediction.lower().strip().replace("\n", " "))
    return match[1].upper() if match else None


def read_sheet(path: Path) -> list[list[str]]:
    try:
        import openpyxl
    except ImportError as error:
        raise InputError(f"{path}: pip install openpyxl to read a spreadsheet, or save it as .tsv") from error
    return [["" if cell is None else str(cell) for cell in row] for row in openpyxl.load_workbook(path).active.values]


def read_table(path: Path) -> Iterator[tuple[str, dict]]:
    """The download is a TSV and official results are spreadsheets; JSON Lines with the same keys serve too."""
    if (suffix := path.suffix.lower()) not in (".tsv", ".xlsx"):
        yield from score.read_records(path)
        return
    csv.field_size_limit(2**31 - 1)  # a cell holds a whole image
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            table = list(csv.reader(file, "excel-tab", strict=True)) if suffix == ".tsv" else read_sheet(path)
    except (UnicodeError, csv.Error, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: expected a spreadsheet or tab-separated UTF-8 text: {error}") from error
    for i, cells in enumerate(table[1:], start=2):
        if any(map(str.strip, cells)):
            if len(cells) != len(table[0]):
                raise InputError(f"{path}, row {i}: {len(cells)} cells under a first row of {len(table[0])}")
            yield f"{path}, row {i}", {name.strip().lower(): cell for name, cell in zip(table[0], cells)}


def rows(args: Namespace) -> Iterator[tuple[str, dict]]:
    # A table of results repeats the questions and labels, which is enough for scoring.
    return read_table(find_file(args.data, "MMStar.tsv", "*.tsv", "*.xlsx", "*.jsonl"))


def questions(args: Namespace) -> list[Question]:
    found = []
    for where, row in rows(args):
        get = partial(field, where, row)
        if get("answer").upper() not in ("A", "B", "C", "D"):
            raise InputError(f"{where}: 'answer' must be a letter from A to D, not {row['answer']!r:.40}")
        key, truth = str(get("index", kind=int | str)), {n: get(n) for n in ("answer", "category", "l2_category")}
        found.append(Question(key, embedded_name(where, row) or f"{key}.jpg", get("question") + DIRECTLY, truth, 32))
    return found


def read(args: Namespace) -> Iterable[tuple]:
    for where, row in read_table(args.answers):
        key = field(where, row, "index", "question_id", kind=int | str)
        text = field(where, row, "prediction", "text", kind=str | int | float | None)  # as a spreadsheet's cells come
        yield where, key, "" if text is None else str(text), row.get("question")


def write(asked: list[Question], answers: list[str]) -> dict[str, str]:
    table = io.StringIO()
    writer = csv.writer(table, "excel-tab")
    writer.writerow(["index", "question", *asked[0].truth, "prediction"])
    writer.writerows([q.id, q.prompt.removesuffix(DIRECTLY), *q.truth.values(), a] for q, a in zip(asked, answers))
    return {"answers.tsv": table.getvalue()}


def tally(args: Namespace, asked: list[Question], answers: list[str]) -> Iterable[dict]:
    for question, letter in zip(asked, map(chosen_letter, answers)):
        label, category, finer = question.truth.values()
        row = counts.graded(letter == label.upper(), category=category, subcategory=f"{category}({finer})")
        yield row | {"unparsed": letter is None}


def metrics(total: Counter) -> dict:
    """The official scorer divides by a fixed 1500 and 250, which is the same on the whole set and wrong on a part."""
    return counts.accuracies(total, "category", "subcategory") | {"unparsed": total["unparsed"]}


def images(args: Namespace) -> Any:
    return unpack_images(args, rows(args))


BENCHMARK = Benchmark(questions, read, write, tally, metrics, images=images)
