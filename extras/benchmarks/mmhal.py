"""MMHal-Bench: a judge rates 96 open answers from 0 to 6, and below 3 means a hallucination."""

import json
import re
import string
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import score
from eval import Question, read_answers
from extras.benchmarks import counts, judge, judged
from extras.benchmarks.judged import Reply
from score import InputError, field


def rating(reply: str) -> int | None:
    """The one digit that follows 'rating: '. The official scorer counts a reply with none, or several, as 0."""
    digits = set(re.findall(r"rating: ([0-6])", reply.lower()))
    return int(digits.pop()) if len(digits) == 1 else None


def questions(args: Namespace) -> list[Question]:
    found = []
    for where, row in score.read_records(args.data / "response_template.json"):
        get = partial(field, where, row)
        needed = {name: get(name) for name in ("gt_answer", "question_type")}
        truth = row | needed | {"image_content": [str(name) for name in get("image_content", kind=list)]}
        found.append(Question(get("image_id"), get("image_src").rpartition("/")[2], get("question"), truth, 1024))
    return found


def read(args: Namespace) -> Iterable[tuple]:
    return read_answers(args.answers, ("image_id",), ("model_answer", "text", "answer"))


def write(asked: list[Question], answers: list[str]) -> dict[str, str]:
    rows = [question.truth | {"model_answer": text} for question, text in zip(asked, answers)]
    return {"answers.json": json.dumps(rows, indent=2)}


def read_template(path: Path) -> str:
    template = judge.read_constant(path, "template")
    try:
        if [slot[1:] for slot in string.Formatter().parse(template) if slot[1] is not None] != [("", "", None)] * 4:
            raise ValueError("expected four {}")
    except ValueError as error:
        raise InputError(f"{path}: `template` is not MMHal-Bench's: {error}") from error
    return template


def request(template: str, question: Question, text: str) -> dict:
    contents = ", ".join(question.truth["image_content"])
    prompt = template.format(contents, question.prompt, question.truth["gt_answer"], text)
    return {"messages": [{"role": "user", "content": prompt}], "temperature": 0.0}


def read_replies(path: Path, every: list[Question]) -> Iterable[tuple]:
    """Published replies have no ids, only the template's order, so they must be complete. Ours name their image."""
    rows = list(score.read_records(path))
    named = all("image_id" in row for _, row in rows)
    if not named and len(rows) != len(every):
        raise InputError(f"{path} has {len(rows)} replies for {len(every)} questions, and no ids to join on")
    for i, (where, row) in enumerate(rows):
        reply = Reply(judge.reply_text(row, where), str(row.get("model", "unknown")))
        yield where, row["image_id"] if named else every[i].id, reply, None


def write_replies(asked: list[Question], replies: list[Reply]) -> str:
    rows = [
        {"image_id": question.id, "model": reply.judge, "choices": [{"message": {"content": reply.text}}]}
        for question, reply in zip(asked, replies)
    ]
    return json.dumps(rows, indent=2)


def tally_reply(question: Question, reply: str) -> dict:
    points, kind = rating(reply) or 0, question.truth["question_type"]  # the official scorer's position modulo 8
    row = {"points": points, "hallucinated": points < 3, f"type: {kind}": 1, f"points {kind}": points}
    return row | {"unparsed": rating(reply) is None}


def metrics(total: Counter) -> dict:
    return {
        "score": total["points"] / total["questions"],
        "hallucination_rate": total["hallucinated"] / total["questions"],  # a fraction, as papers print it
        "types": {kind: total[f"points {kind}"] / total[f"type: {kind}"] for kind in counts.names(total, "type")},
    }


PROTOCOL = judged.Protocol(
    "eval_gpt4.py", read_template, request, read_replies, "judge-replies.json", write_replies, tally_reply
)
BENCHMARK = judged.benchmark(PROTOCOL, questions, read, write, metrics)
