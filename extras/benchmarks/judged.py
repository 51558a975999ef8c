"""What the two judged benchmarks share: where the replies come from, and what counts as one."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from extras.common.judge import complete, connect, is_usable, reply_text, stored_replies
from vlmkit import benchmark_files
from vlmkit.benchmark_files import Benchmark, Given, Question
from vlmkit.errors import InputError, refuse_ids
from vlmkit.evaluation import Answer, Counts
from vlmkit.word_rules import without_form

if TYPE_CHECKING:  # not `lazy`, since a NamedTuple imports its fields' types at once
    from openai import OpenAI

HOW_TO_JUDGE = "name a judge with --judge-url and --judge-model, or give its --replies"

MakeRequest = Callable[[Question, str], dict]  # a question and its answer -> all but the model


class Reply(NamedTuple):
    where: str
    id: int | str  # of the question
    text: str
    judge: str


class Protocol(NamedTuple):
    """How a benchmark talks to its judge."""

    load: Callable[[Path, Path | None], Benchmark]  # from --data and --answers
    write_answers: Callable[[list[Answer], Path], None]
    prompt_file: str  # in --data
    read_prompt: Callable[[Path], MakeRequest]
    read_replies: Callable[[Path, list[Question]], list[Reply]]
    write_replies: Callable[[list[Question], list[Reply], Path], None]  # in the official format
    reply_counts: Callable[[Question, str], dict[str, float]]


class JudgeChoice(NamedTuple):
    """What the flags ask for."""

    url: str | None
    model: str | None
    key_env: str | None
    prompt_file: Path
    store: Path
    threads: int


class Judge(NamedTuple):
    model: str
    client: OpenAI | None  # without one, stored replies must do
    make_request: MakeRequest
    store: Path
    threads: int


# ---- Replies from a judge, or from its store ----


def find_judge(
    protocol: Protocol, choice: JudgeChoice, benchmark: Benchmark, required: bool
) -> Judge | None:
    """Any fault shows here, before a model has answered. Its answers may wait for a judge."""
    stored = sorted({entry["request"]["model"] for entry in stored_replies(choice.store).values()})
    if not (choice.url or stored):
        if required:
            raise InputError(f"{choice.store} has no replies to score; {HOW_TO_JUDGE}")
        return None
    if not choice.model and len(stored) > 1:
        cause = f"has replies from {' and '.join(stored)}"
        raise InputError(f"{choice.store} {cause}; choose one with --judge-model")
    client = connect(choice.url, choice.key_env) if choice.url else None

    if not choice.prompt_file.is_file():
        source = f"the judge's prompt is read from the benchmark's own {protocol.prompt_file}"
        raise InputError(f"{choice.prompt_file} is missing; {source}")
    make_request = protocol.read_prompt(choice.prompt_file)
    for question in benchmark.questions:
        make_request(question, "")
    return Judge(choice.model or stored[0], client, make_request, choice.store, choice.threads)


def score_with_judge(
    protocol: Protocol, judge: Judge | None, answers: list[Answer], out: Path
) -> list[Counts]:
    protocol.write_answers(answers, out)
    if judge is None:
        print(f"Nothing was sent, so the answers have no score yet; {HOW_TO_JUDGE}.")
        return [{"unjudged": 1}] * len(answers)

    request_of = {}
    for answer in answers:
        if not answer.never_given:
            request = judge.make_request(answer.question, answer.text)
            request_of[answer.question.id] = {"model": judge.model} | request
    completions = complete(list(request_of.values()), judge.store, judge.client, judge.threads)
    text_of = dict(zip(request_of, map(reply_text, completions)))
    failed = sum(not is_usable(text) for text in text_of.values())
    if failed:
        print(
            f"{failed} replies are empty or cut off. A rerun with --judge-url asks for them again."
        )

    replies = []
    for answer in answers:
        key = answer.question.id
        replies.append(Reply(str(judge.store), key, text_of.get(key, ""), judge.model))
    return count_replies(protocol, answers, replies, out, has_answers=True)


# ---- Replies from a file ----


def read_replies(
    protocol: Protocol, path: Path, benchmark: Benchmark, subset: bool
) -> dict[str, Reply]:
    replies = protocol.read_replies(path, benchmark.questions)
    as_given = [Given(reply.where, reply.id, reply.text) for reply in replies]
    benchmark_files.join(benchmark.questions, as_given, path, subset)  # for its checks of the ids
    by_id = {str(reply.id): reply for reply in replies}

    known = {str(question.id) for question in benchmark.questions}
    answered = known.intersection(str(answer.id) for answer in benchmark.given)
    refuse_ids(path, {"missing ids": sorted(answered - by_id.keys())})
    return by_id


def blank_answers(replies: dict[str, Reply]) -> list[Given]:
    return [Given(reply.where, reply.id, "") for reply in replies.values()]


def score_replies(
    protocol: Protocol,
    replies: dict[str, Reply],
    has_answers: bool,
    answers: list[Answer],
    out: Path,
) -> list[Counts]:
    if has_answers:
        protocol.write_answers(answers, out)
    in_order = [replies[str(answer.question.id)] for answer in answers]
    return count_replies(protocol, answers, in_order, out, has_answers)


# ---- Counting ----


def count_replies(
    protocol: Protocol, answers: list[Answer], replies: list[Reply], out: Path, has_answers: bool
) -> list[Counts]:
    """A reply that the official rule cannot read counts as it does there.

    A question without an answer or a reply has no rating, and is left out of the means.
    """
    protocol.write_replies([answer.question for answer in answers], replies, out)
    all_counts: list[Counts] = []
    for answer, reply in zip(answers, replies):
        counts: dict[str, float] = {f"judge: {reply.judge}": 1}
        if answer.never_given or not is_usable(reply.text):
            counts |= {"left out": 1, "unreadable": 1}
        else:
            counts |= protocol.reply_counts(answer.question, without_form(reply.text))
            is_empty = has_answers and not answer.text.strip()
            counts["unreadable"] = counts["unparsed"] or is_empty
        all_counts.append(counts)
    return all_counts
