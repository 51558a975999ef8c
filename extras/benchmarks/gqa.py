"""GQA: exact answers to compositional questions, after LLaVA's lowercasing."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable

from eval import SHORT, Benchmark, Question, llava_answers, read_answers
from extras.benchmarks import counts
from extras.benchmarks.downloads import find_file, own_images
from score import field, read_json


def normalise(text: str) -> str:
    return text.rstrip(".").lower()


def records(args: Namespace) -> dict[str, tuple[str, dict]]:
    path = find_file(args.data, "testdev_balanced_questions.json", "*_questions.json")
    return {key: (f"{path}, id {key}", row) for key, row in read_json(path).items()}


def questions(args: Namespace) -> list[Question]:
    found = []
    for key, (where, row) in records(args).items():
        if field(where, row, "isBalanced", kind=bool):
            truth = field(where, row, "answer"), field(where, row.get("types"), "structural")
            image = f"{field(where, row, 'imageId')}.jpg"
            found.append(Question(key, image, field(where, row, "question") + SHORT, truth))
    return found


def read(args: Namespace) -> list[tuple]:
    unscored = {key for key, (_, row) in records(args).items() if not row["isBalanced"]}
    given = read_answers(args.answers, ("question_id", "questionId"), ("text", "prediction", "answer"))
    return [row for row in given if str(row[1]) not in unscored]


def write(asked: list[Question], answers: list[str]) -> dict[str, str]:
    rows = [{"questionId": q.id, "prediction": normalise(text)} for q, text in zip(asked, answers)]
    return llava_answers(asked, answers) | {"answers.json": json.dumps(rows)}


def tally(args: Namespace, asked: list[Question], answers: list[str]) -> Iterable[dict]:
    for question, text in zip(asked, map(normalise, answers)):
        label, structural = question.truth
        row = counts.graded(text == label, form="open" if structural == "query" else "binary", structural=structural)
        yield row | (counts.yes_no(text) if label in ("yes", "no") else {})


def metrics(total: Counter) -> dict:
    return counts.accuracies(total, "form", "structural") | counts.yes_no_metrics(total)


BENCHMARK = Benchmark(questions, read, write, tally, metrics, images=own_images("images"))
