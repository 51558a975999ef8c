"""LLaVA-Bench in the wild: a judge scores each answer beside GPT-4's, and the result is the ratio of the means."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

import score
from eval import Question, join, json_lines, llava_answers, percent, read_answers
from extras.benchmarks import counts, judged
from extras.benchmarks.judged import Reply
from score import InputError, field, read_json

# The rest of the prompt is in rule.json. This line is in none of the benchmark's data files.
SYSTEM = "You are a helpful and precise assistant for checking the quality of the answer."
UNPARSED = (-1.0, -1.0)  # the official scorer leaves this pair in the means


def two_scores(reply: str) -> tuple[float, float]:
    """(the reference's, the model's). The official rule is strict: even '8, 7' is not read."""
    try:
        reference, model = map(float, reply.partition("\n")[0].replace(",", " ").split(" "))
    except ValueError:
        return UNPARSED
    return (reference, model) if math.isfinite(reference + model) else UNPARSED


def questions(args: Namespace) -> list[Question]:
    captions = {}
    for where, row in score.read_records(args.data / "context.jsonl"):
        caption = field(where, row, "caption", kind=str | list)
        captions[field(where, row, "image")] = caption if isinstance(caption, str) else "\n".join(map(str, caption))
    found = []
    for where, row in score.read_records(args.data / "questions.jsonl"):
        get = partial(field, where, row)
        if get("image") not in captions:
            raise InputError(f"{where}: context.jsonl has no caption for {row['image']}")
        truth = {"caption": captions[row["image"]], "category": get("category")}
        found.append(Question(get("question_id", kind=int), row["image"], get("text"), truth, 1024))
    path = args.data / "answers_gpt4.jsonl"
    references = join(found, read_answers(path, ("question_id",), ("text",)), path, subset=False)
    return [q._replace(truth=q.truth | {"reference": references[str(q.id)]}) for q in found]


def read(args: Namespace) -> Iterable[tuple]:
    return read_answers(args.answers, ("question_id",), ("text", "answer"))


def read_rules(path: Path) -> tuple[Path, dict]:
    return path, read_json(path)


def request(rules: tuple[Path, dict], question: Question, text: str) -> dict:
    rule = partial(field, rules[0], field(*rules, f"llava_bench_{question.truth['category']}", kind=dict))
    sections = [f"[Context]\n{question.truth['caption']}", f"[Question]\n{question.prompt}"]
    for number, answer in (1, question.truth["reference"]), (2, text):
        sections += [f"[{rule('role')} {number}]\n{answer}", f"[End of {rule('role')} {number}]"]
    prompt = "\n\n".join([*sections, f"[System]\n{rule('prompt')}", ""])
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    return {"messages": messages, "temperature": 0.2, "max_tokens": 1024}


def read_reviews(path: Path, every: list[Question]) -> Iterable[tuple]:
    for where, row in score.read_records(path):
        reply = Reply(field(where, row, "content"), str(row.get("judge", "unknown")))
        yield where, field(where, row, "question_id", kind=int | str), reply, None


def write_reviews(asked: list[Question], replies: list[Reply]) -> str:
    return json_lines(
        {"question_id": q.id, "category": f"llava_bench_{q.truth['category']}", "judge": reply.judge}
        | {"content": reply.text, "tuple": two_scores(reply.text)}
        for q, reply in zip(asked, replies)
    )


def tally_reply(question: Question, reply: str) -> dict:
    (reference, model), category = two_scores(reply), question.truth["category"]
    row: dict = {f"category: {category}": 1, "unparsed": (reference, model) == UNPARSED}
    for group in "all", category:
        row |= {f"{group} replies": 1, f"{group} reference": reference, f"{group} model": model}
    return row


def metrics(total: Counter) -> dict:
    def summary(group: str) -> dict:
        means = np.array([total[f"{group} reference"], total[f"{group} model"]]) / total[f"{group} replies"]
        reference, model = means.round(3).tolist()  # as the official summary rounds them, before it divides
        scores = {"score": percent(model, reference), "reference": 10 * reference, "model": 10 * model}
        return {name: round(value, 1) for name, value in scores.items()}

    return summary("all") | {category: summary(category) for category in counts.names(total, "category")}


PROTOCOL = judged.Protocol(
    "rule.json", read_rules, request, read_reviews, "judge-reviews.jsonl", write_reviews, tally_reply
)
BENCHMARK = judged.benchmark(PROTOCOL, questions, read, llava_answers, metrics)
