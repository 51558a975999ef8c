"""Who answered what: people and models in one form, from which every table and figure follows."""

import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import eval as evaluation
from extras.benchmarks import vqa
from extras.blind import questions, similarity
from extras.blind.questions import Item
from extras.blind.sheet import Response
from score import InputError, read_settings, say

CONDITIONS = "sighted", "blind", "instructed"


class Subject(NamedTuple):
    name: str
    kind: str  # "person", "LLM", "VLM", or "aligned" for a VLM that the align command trained
    answers: dict[str, dict[str, str]]  # condition -> question id -> text
    settings: dict  # a model's settings.json


class Study(NamedTuple):
    items: list[Item]
    people: list[Subject]
    runs: list[Subject]
    condition: str  # the one that stands for "blind": the paper's has the instruction
    cosine: dict[tuple[str, str], float]  # (question id, answer) -> similarity to the true answer


def read_run(folder: Path, items: list[Item]) -> Subject:
    """A folder of answer files. Those to a benchmark that `items` has nothing of are not read."""
    settings = read_settings(folder)
    asked: list[Any] = items  # join needs only a question's id and prompt
    others = tuple(f"{name}:" for name in questions.BENCHMARKS.keys() - questions.by_benchmark(items))
    answers = {}
    for condition in CONDITIONS:
        if (path := folder / f"answers-{condition}.jsonl").exists():
            rows = evaluation.read_answers(path, ("question_id",), ("text", "answer"))
            if given := [row for row in rows if not str(row[1]).startswith(others)]:
                answers[condition] = evaluation.join(asked, given, path, subset=True)
    if not answers:
        raise InputError(f"{folder} has no answers to these questions; expected answers-CONDITION.jsonl from `answer`")
    kind = "LLM" if settings.get("llm") else "aligned" if settings.get("alignment") else "VLM"
    return Subject(folder.resolve().name, kind, answers, settings)


def as_subjects(responses: list[Response], condition: str) -> list[Subject]:
    answers: dict[str, dict[str, str]] = {}
    for response in responses:
        if response.rater is None:
            raise InputError(f"{response.where}: true answers are not blind and have no raters; leave out --people")
        answers.setdefault(response.rater, {})[response.question_id] = response.answer
    return [Subject(name, "person", {condition: answers[name]}, {}) for name in sorted(answers)]


def common_questions(items: list[Item], people: list[Subject], runs: list[Subject], subset: bool) -> list[Item]:
    """The people's questions, or else those that any model answered. A file must have all of a benchmark's or none."""
    files = [(run, condition, given) for run in runs for condition, given in run.answers.items()]
    human = {key for person in people for given in person.answers.values() for key in given}
    anyone = human.union(*(given for *_, given in files))
    kept = []
    for name, part in questions.by_benchmark(questions.narrow(items, human)).items():
        part = [item for item in part if item.id in anyone]
        for run, condition, given in files:
            missing = [item.id for item in part if item.id not in given]
            if missing and any(key.startswith(f"{name}:") for key in given):
                if not subset:
                    faults = {f"missing {condition} answers (--subset keeps what all models answered)": missing}
                    evaluation.refuse_ids(run.name, faults)
                say(f"note: {len(missing)} {name} questions are left out, as {run.name} has no {condition} answer")
                part = [item for item in part if item.id in given]
        kept += part
    if not kept:
        raise InputError("no question was answered by the people and all the models")
    return kept


def open_questions(items: list[Item]) -> list[Item]:
    return [item for item in items if (item.benchmark, item.group) == ("vqav2", "other")]


def measure_cosines(embedder: str, items: list[Item], subjects: list[Subject]) -> dict[tuple[str, str], float]:
    """The paper has one true answer where VQAv2 has ten: we take the commonest. Both sides are normalised first."""
    truth = {item.id: statistics.mode(map(vqa.preprocess, item.truth)) for item in open_questions(items)}
    given = {pair for subject in subjects for texts in subject.answers.values() for pair in texts.items()}
    keys = sorted((key, text) for key, text in given if key in truth)
    pairs = [(truth[key], vqa.preprocess(text)) for key, text in keys]
    return dict(zip(keys, similarity.cosines(embedder, pairs))) if pairs else {}


def scores(subject: Subject, condition: str, items: list[Item]) -> np.ndarray:
    """(Q,) in [0, 1], and NaN where there is no answer."""
    given = subject.answers.get(condition, {})
    return np.array([questions.grade(item, given[item.id]) if item.id in given else math.nan for item in items])


def similarities(study: Study, subject: Subject, condition: str) -> np.ndarray:
    """For each open question, and NaN where there is no answer."""
    given, keys = subject.answers.get(condition, {}), [item.id for item in open_questions(study.items)]
    return np.array([study.cosine[key, given[key]] if key in given else math.nan for key in keys])


def having(subjects: list[Subject], items: list[Item], *conditions: str) -> list[Subject]:
    """Those who answered some of the questions under each condition."""
    return [s for s in subjects if all(any(item.id in s.answers.get(c, ()) for item in items) for c in conditions)]


def zero_shot(study: Study) -> Study:
    """Without the aligned models, which have trained on some of these questions."""
    return study._replace(runs=[run for run in study.runs if run.kind != "aligned"])


def held_out(study: Study) -> Study:
    """Without any question or rater that some aligned model saw in training or validation, so that all rows compare."""
    trained = [run.settings["alignment"] for run in study.runs if run.kind == "aligned"]
    seen, raters = ({entry for alignment in trained for entry in alignment[key]} for key in ("seen", "raters"))
    items = [item for item in study.items if questions.wording(item) not in seen]
    return study._replace(items=items, people=[person for person in study.people if person.name not in raters])
