"""What the two judged benchmarks share: their flags, and where their replies come from."""

from argparse import Action, ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import score
from eval import Benchmark, Question, join, refuse_ids
from extras.benchmarks import counts, judge
from extras.benchmarks.downloads import own_images
from score import InputError


class Reply(NamedTuple):
    text: str
    judge: str


class Protocol(NamedTuple):
    """How a benchmark talks to its judge."""

    prompt_file: str  # in --data
    read_prompt: Callable[[Path], Any]
    request: Callable[[Any, Question, str], dict]  # (what read_prompt gave, question, answer) -> all but the model
    read_replies: Callable[[Path, list[Question]], Iterable[tuple]]  # -> (where, id, Reply, None)
    replies_file: str  # in --out
    write_replies: Callable[[list[Question], list[Reply]], str]  # as the official summary script reads them
    tally_reply: Callable[[Question, str], dict]


class Replies(Action):
    """Replies can be scored without the answers that they judge. They then stand in for --answers."""

    def __call__(self, parser: ArgumentParser, args: Namespace, path: Any, flag: str | None = None) -> None:
        args.replies, args.answers = path, args.answers or path


def flags(protocol: Protocol, parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--judge-url", help="an OpenAI-compatible endpoint, such as https://api.openai.com/v1; default: send nothing")
    add("--judge-model", help="the model to ask there; the published numbers used gpt-4-0314")
    add("--judge-key-env", metavar="NAME", help="the environment variable with its key; default: send no key")
    add("--judge-prompt", type=Path, help=f"the benchmark's {protocol.prompt_file}, if it is not in --data")
    add("--judge-store", type=Path, help="the folder that keeps every reply; runs can share one (OUT/judge)")
    add("--judge-threads", type=score.positive, default=4, help="requests at a time (%(default)s)")
    add("--replies", type=Path, action=Replies, help="score these replies, in the official scorer's format")


def requests(protocol: Protocol, args: Namespace, asked: list[Question], answers: list[str]) -> list[dict]:
    if not (path := args.judge_prompt or args.data / protocol.prompt_file).is_file():
        raise InputError(
            f"{path} is missing; the judge's prompt is read from the benchmark's own {protocol.prompt_file}"
        )
    prompt = protocol.read_prompt(path)
    return [protocol.request(prompt, question, text) for question, text in zip(asked, answers)]


def given_replies(protocol: Protocol, args: Namespace, every: list[Question]) -> dict[str, Reply]:
    return join(every, protocol.read_replies(args.replies, every), args.replies, args.subset)


def judge_replies(protocol: Protocol, args: Namespace, asked: list[Question], answers: list[str]) -> list[Reply]:
    """From the store or the judge. A model's fresh answers may wait for one, and then get none."""
    store = args.judge_store or args.out / "judge"
    stored = sorted({entry["request"]["model"] for entry in judge.stored_replies(store).values()})
    if not (args.judge_url or stored):
        advice = "name a judge with --judge-url and --judge-model, or give its --replies"
        if args.answers:
            raise InputError(f"{store} has no replies to score; {advice}")
        score.say(f"Nothing was sent, so the answers have no score yet; {advice}.")
        return []
    if not args.judge_model and len(stored) > 1:
        raise InputError(f"{store} has replies from {' and '.join(stored)}; choose one with --judge-model")
    model = args.judge_model or stored[0]
    client = judge.connect(args.judge_url, args.judge_key_env) if args.judge_url else None
    bodies = [{"model": model} | body for body in requests(protocol, args, asked, answers)]
    return [
        Reply(judge.reply_text(reply), model) for reply in judge.complete(bodies, store, client, args.judge_threads)
    ]


def benchmark(protocol: Protocol, questions: Callable, read: Callable, write: Callable, metrics: Callable) -> Benchmark:
    """The last four are as in `Benchmark`, and need know nothing of the judge."""

    def checked_questions(args: Namespace) -> list[Question]:
        every = questions(args)
        if args.judge_url:  # fail now, not after the model has answered
            if args.replies or not args.judge_model:
                raise InputError("--judge-url needs --judge-model, and does not go with --replies")
            judge.connect(args.judge_url, args.judge_key_env)
            requests(protocol, args, every, [""] * len(every))
        return every

    def read_given(args: Namespace) -> Iterable[tuple]:
        replies = given_replies(protocol, args, questions(args)) if args.replies else {}
        return [("", key, "", None) for key in replies] if args.answers == args.replies else read(args)

    def write_given(asked: list[Question], answers: list[str]) -> dict[str, str]:
        return write(asked, answers) if any(answers) else {}  # replies alone come with none

    def tally(args: Namespace, asked: list[Question], answers: list[str]) -> list[dict]:
        if args.replies:
            given = given_replies(protocol, args, questions(args))
            refuse_ids(args.replies, {"missing ids": [q.id for q in asked if str(q.id) not in given]})
            replies = [given[str(question.id)] for question in asked]
        elif not (replies := judge_replies(protocol, args, asked, answers)):
            (args.out / protocol.replies_file).unlink(missing_ok=True)  # those would be about other answers
            return [{"unjudged": 1}] * len(asked)
        score.write_whole(args.out / protocol.replies_file, [protocol.write_replies(asked, replies)])
        return [protocol.tally_reply(q, reply.text) | {f"judge: {reply.judge}": 1} for q, reply in zip(asked, replies)]

    def judged_metrics(total: Counter) -> dict:
        if total["unjudged"]:
            return {"unjudged": total["unjudged"]}
        return metrics(total) | {"unparsed": total["unparsed"], "judge": ", ".join(counts.names(total, "judge"))}

    parts = checked_questions, read_given, write_given, tally, judged_metrics
    return Benchmark(*parts, partial(flags, protocol), own_images("images"))
