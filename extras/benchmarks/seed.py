"""SEED-Bench's image questions, answered by generating a letter as LLaVA does, not by SEED's own ranking of losses."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from functools import partial

from eval import Benchmark, Question, json_lines, llava_answers, read_answers
from extras.benchmarks import counts
from extras.benchmarks.downloads import find_file, listed, own_images
from score import InputError, field, read_json

LETTER = "\nAnswer with the option's letter from the given choices directly."
LETTERS = ("A", "B", "C", "D")


def entries(args: Namespace) -> list[Question]:
    path = find_file(args.data, "SEED-Bench.json", "*answer_key.json")
    content = read_json(path)
    if "questions" not in content:  # a key from id to letter is enough to score answers
        if not args.answers:
            raise InputError(f"{path} has no questions to ask; get SEED-Bench.json, or give --answers")
        return [Question(key, key, "", (field(path, content, key), None)) for key in content]
    dimensions = {number: name for name, number in field(path, content, "question_type", kind=dict).items()}
    found = []
    for where, row in listed(path, content, "questions"):
        get = partial(field, where, row)
        if get("data_type") == "image":
            options = "".join(f"\n{letter}. {get(f'choice_{letter.lower()}')}" for letter in LETTERS)
            truth = get("answer"), dimensions.get(get("question_type_id", kind=int))
            key = str(get("question_id", kind=int | str))
            found.append(Question(key, get("data_id"), get("question") + options + LETTER, truth))
    return found


def questions(args: Namespace) -> list[Question]:
    # LLaVA's answers have 14,233 image rows and SEED's own results 14,232 ids. So allow that the download repeats an
    # id, and keep its last question, as LLaVA's scorer keeps its last answer.
    return list({question.id: question for question in entries(args)}.values())


def read(args: Namespace) -> list[tuple]:
    given = list(read_answers(args.answers, ("question_id",), ("prediction", "text", "answer")))
    repeated = {key for key, n in Counter(question.id for question in entries(args)).items() if n > 1}
    last = {str(row[1]): row for row in given}
    given = [row for row in given if str(row[1]) not in repeated or row is last[str(row[1])]]
    return [row for row in given if not re.fullmatch(r"v\d+", str(row[1]))]  # those are the video questions


def write(asked: list[Question], answers: list[str]) -> dict[str, str]:
    """LLaVA's scorer looks numeric ids up as integers, and SEED's leaderboard takes them as strings."""
    upload = json_lines({"question_id": q.id, "prediction": text} for q, text in zip(asked, answers))
    numbered = [q._replace(id=int(q.id)) if q.id.isdecimal() else q for q in asked]
    return llava_answers(numbered, answers) | {"answers.upload.jsonl": upload}


def tally(args: Namespace, asked: list[Question], answers: list[str]) -> Iterable[dict]:
    for question, text in zip(asked, answers):
        label, dimension = question.truth
        groups = {"dimension": dimension} if dimension else {}
        yield counts.graded(text == label, **groups) | {"unparsed": text not in LETTERS}  # even "A." is wrong


def metrics(total: Counter) -> dict:
    return counts.accuracies(total, "dimension") | {"unparsed": total["unparsed"]}


BENCHMARK = Benchmark(questions, read, write, tally, metrics, images=own_images("SEED-Bench-image"))
