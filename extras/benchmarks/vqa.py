"""VQAv2: agreement with ten human answers. `normalise`, `preprocess` and `accuracy` need nothing else."""

import json
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from eval import SHORT, Benchmark, Question, percent, read_answers
from extras.benchmarks import counts
from extras.benchmarks.downloads import listed
from score import InputError, field, read_json

MARKS = ';/[]"{}()=+\\_-><@`,?!'
NUMBERS = "zero one two three four five six seven eight nine ten"
ENDINGS = {  # the contractions whose apostrophe is restored. "its", "were" and "im" are not among them.
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}


@cache
def replacements() -> dict[str, str]:
    """A word -> what stands for it in a normalised answer."""
    full = [stem + ending for ending, stems in ENDINGS.items() for stem in stems.split()]
    words = {word[:i] + word[i + 1 :]: word for word in full for i, letter in enumerate(word) if letter == "'"}
    words["somebody'd"] = "somebodyd"  # the official table has this one backwards
    return words | {word: str(n) for n, word in enumerate(NUMBERS.split())} | {"none": "0"}


def clean(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ").strip()


@cache  # the validation set has two million human answers, and few distinct ones
def normalise(text: str) -> str:
    """The official scorer's treatment of punctuation, numbers, articles and contractions."""
    thousands = re.search(r"\d,\d", text)
    table = {mark: "" if thousands or f"{mark} " in text or f" {mark}" in text else " " for mark in MARKS}
    # The official call passes re.UNICODE, which is 32, where the count belongs.
    words = re.sub(r"\.(?!\d)", "", text.translate(str.maketrans(table)), count=32).lower().split()
    return " ".join(replacements().get(word, word) for word in words if word not in ("a", "an", "the"))


def preprocess(text: str) -> str:
    """What LLaVA does to a prediction before scoring it. Without it, 'Yes' scores 0 against ten 'yes'."""
    return normalise(clean(text.lower().replace(",", "").replace("?", "").replace("'s", " 's")))


def accuracy(prediction: str, humans: Sequence[str]) -> float:
    """The official score in [0, 1]: min(1, matches / 3), averaged over leaving each human out."""
    prediction, humans = clean(prediction), [clean(human) for human in humans]
    if len(set(humans)) > 1:
        prediction, humans = normalise(prediction), [normalise(human) for human in humans]
    matches = humans.count(prediction)
    return sum(min(3, matches - (human == prediction)) for human in humans) / (3 * len(humans))


def annotation_file(args: Namespace) -> Path:
    paths = [args.data] if args.data.is_file() else sorted(args.data.glob("*annotations.json"))
    if args.split or len(paths) > 1:
        paths = [path for path in paths if (args.split or "val") in path.name]
    if len(paths) != 1:
        raise InputError(f"{args.data}: expected one *annotations.json for the split, found {len(paths)}; see --split")
    return paths[0]


def questions(args: Namespace) -> list[Question]:
    labels = annotation_file(args)
    path = labels.with_name(labels.name.replace("annotations", "questions").replace("mscoco", "OpenEnded_mscoco"))
    rows = listed(path, read_json(path), "questions")
    texts = {field(where, row, "question_id", kind=int): field(where, row, "question") for where, row in rows}
    split = "train2014" if "train" in labels.name else "val2014"
    found = []
    for where, row in listed(labels, read_json(labels), "annotations"):
        key, image = field(where, row, "question_id", kind=int), field(where, row, "image_id", kind=int | str)
        humans = [field(where, human, "answer") for human in field(where, row, "answers", kind=list)]
        if key not in texts or not humans:
            raise InputError(f"{where}: " + (f"{path.name} has no id {key}" if humans else "'answers' is empty"))
        name = f"COCO_{split}_{image:012}.jpg" if isinstance(image, int) else f"{image}.jpg"  # as TextVQA names them
        found.append(Question(key, name, texts[key] + SHORT, (humans, field(where, row, "answer_type"))))
    return found


def read(args: Namespace) -> Iterable[tuple]:
    return read_answers(args.answers, ("question_id",), ("text", "answer"))  # the raw text first, where a file has both


def write(asked: list[Question], answers: list[str]) -> dict[str, str]:
    rows = [{"question_id": q.id, "answer": preprocess(text), "text": text} for q, text in zip(asked, answers)]
    return {"answers.json": json.dumps(rows)}


def tally(args: Namespace, asked: list[Question], answers: list[str]) -> Iterable[dict]:
    for question, text in zip(asked, answers):
        (humans, kind), short = question.truth, preprocess(text)
        row = counts.graded(accuracy(short, humans), answer_type=kind) | {"right as is": accuracy(text, humans)}
        yield row | (counts.yes_no(short) if kind == "yes/no" else {})


def metrics(total: Counter) -> dict:
    as_is = {"accuracy_as_is": percent(total["right as is"], total["questions"])}
    return counts.accuracies(total, "answer_type") | as_is | counts.yes_no_metrics(total)


def flags(parser: ArgumentParser) -> None:
    parser.add_argument("--split", help="part of the annotation file's name, where --data has several (val)")


BENCHMARK = Benchmark(questions, read, write, tally, metrics, flags)
