"""The questions of VQAv2, MMStar and POPE in one form, and what an answer to one of them scores."""

import random
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import eval as evaluation
import score
from extras.benchmarks import mmstar, vqa
from score import InputError, say

BENCHMARKS = {"vqav2": vqa.BENCHMARK, "mmstar": mmstar.BENCHMARK, "pope": evaluation.BENCHMARKS["pope"]}


class Item(NamedTuple):
    id: str  # "vqav2:25006": the benchmarks' own ids overlap
    benchmark: str
    group: str  # VQAv2's answer type, MMStar's category or POPE's split
    image: str
    prompt: str
    truth: Any  # VQAv2's ten answers, MMStar's letter, or POPE's "yes" or "no"


def flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--vqav2", type=Path, action="append", help="its folder, or an annotation file; repeat for several files")
    add("--mmstar", type=Path, action="append", help="MMStar.tsv, or its folder")
    add("--pope", type=Path, action="append", help="POPE's folder of question files, or one of them")


def downloads(args: Namespace, benchmark: str) -> list[Namespace]:
    """The flags as a benchmark's own loader takes them, once for each path."""
    paths = getattr(args, benchmark) or []
    return [Namespace(**vars(args), data=path, split=None, source=None) for path in paths]


def as_item(benchmark: str, question: evaluation.Question) -> Item:
    if benchmark == "vqav2":
        truth, group = question.truth
    elif benchmark == "mmstar":
        truth, group = question.truth["answer"].upper(), question.truth["category"]
    else:
        truth, group = "yes" if question.truth[1] else "no", question.truth[0]
    return Item(f"{benchmark}:{question.id}", benchmark, group, question.image, question.prompt, truth)


def load(args: Namespace) -> list[Item]:
    items = [
        as_item(name, question)
        for name, benchmark in BENCHMARKS.items()
        for download in downloads(args, name)
        for question in benchmark.questions(download)
    ]
    if not items:
        raise InputError("no questions; give a download that has some as --vqav2, --mmstar or --pope")
    repeated = [key for key, n in Counter(item.id for item in items).items() if n > 1]
    evaluation.refuse_ids("the list of questions", {"duplicate ids": repeated})
    return items


def by_benchmark(items: Iterable[Item]) -> dict[str, list[Item]]:
    parts: dict[str, list[Item]] = {}
    for item in items:
        parts.setdefault(item.benchmark, []).append(item)
    return parts


def by_group(items: list[Item]) -> dict[str, list[Item]]:
    return {group: [item for item in items if item.group == group] for group in sorted({item.group for item in items})}


def narrow(items: list[Item], ids: Iterable[str]) -> list[Item]:
    """The questions that `ids` names. A benchmark of which it names none stays whole."""
    named = set(ids)
    covered = {item.benchmark for item in items if item.id in named}
    return [item for item in items if item.id in named or item.benchmark not in covered]


def sample(items: list[Item], count: int | None, seed: int) -> list[Item]:
    """At most `count` questions of each benchmark."""
    parts = [part for part in by_benchmark(items).values() if count and len(part) > count]
    for part in parts:
        say(f"note: --count takes {count} of {len(part)} {part[0].benchmark} questions")
    return narrow(items, (item.id for part in parts for item in random.Random(seed).sample(part, count or 0)))


def wording(item: Item) -> str:
    """Without the image, two questions in the same words are one question, whatever their ids."""
    return score.fingerprint(re.findall(r"\w+", item.prompt.lower()))


def option_letter(text: str) -> str | None:
    """MMStar's matcher, held to a letter that stands alone. By itself it reads 'Answer: B' as A and 'Dog' as D."""
    text = re.sub(r"(?i)^\W*((the|correct|answer|option|is)\b\W*)*", "", text)
    return mmstar.chosen_letter(text) if re.match(r"(?i)[a-d]\b", text) and not re.match(r"[Aa] [a-z]", text) else None


def reduce(item: Item, text: str) -> str | None:
    """What the benchmark's scorer sees of an answer; None if that is nothing."""
    if item.benchmark == "mmstar":
        return option_letter(text)
    if item.benchmark == "pope":
        return "yes" if evaluation.pope_says_yes(text) else "no"
    return vqa.preprocess(text) or None


def grade(item: Item, text: str) -> float:
    """In [0, 1]. Only VQAv2 gives partial credit."""
    short = reduce(item, text)
    return vqa.accuracy(short or "", item.truth) if item.benchmark == "vqav2" else float(short == item.truth)


def is_readable(item: Item, text: str) -> bool:
    """Whether the answer is of the kind that was asked for. A low score may come of the form, not of the guess."""
    short = reduce(item, text) or ""
    if item.benchmark == "pope":
        return evaluation.first_word(text) == short.title()
    return {"yes/no": short in ("yes", "no"), "number": short.isdecimal()}.get(item.group, bool(short))
