"""Let a model answer with the photo, with a black image, and with a black image and the instruction to guess.

It prints accuracy, multimodal gain and the instruction's effect (Table 2). Run the same command again to resume.
"""

import argparse
import json
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import eval as evaluation
import score
import train
from eval import Query
from extras.benchmarks import mmstar
from extras.blind import black, llm, people, questions, study, tables
from extras.blind.questions import Item
from score import InputError, say

FILES = ["answers-*.jsonl", "journal-*", "metrics.json"]


def flags() -> argparse.ArgumentParser:
    parser = evaluation.model_flags(None)
    parser.set_defaults(max_new_tokens=32)
    questions.flags(parser)
    add = parser.add_argument
    add("--llm", help="a text-only chat model, in place of --model")
    add("--conditions", nargs="+", choices=study.CONDITIONS, help="default: all that the model can do")
    add("--instruction", default=black.INSTRUCTION, help="what follows the prompt in the instructed condition")
    add("--people", type=Path, help="ask only the questions that these people answered")
    add("--count", type=score.positive, help="ask a seeded sample of this many questions a benchmark")
    add("--subset", action="store_true", help="ask only the questions whose photo is there, in every condition")
    add("--out", type=Path, required=True, help="the folder for the answers; its name stands for the model in a report")
    return parser


def find_photos(args: argparse.Namespace, items: list[Item]) -> dict[str, str]:
    """The photo of each question, by id. With --subset, of each that has one."""
    folders = dict.fromkeys(questions.BENCHMARKS, args.images)
    for download in questions.downloads(args, "mmstar"):
        folders["mmstar"] = mmstar.images(download)
    if lacking := [name for name in questions.by_benchmark(items) if not folders[name]]:
        raise InputError(f"{lacking[0]} needs --images; without photos, ask for --conditions blind instructed")
    paths = {item.id: evaluation.find_image(os.fspath(folders[item.benchmark]), item.image) for item in items}
    missing = [item for item in items if not paths[item.id]]
    if not args.subset or len(missing) == len(items):
        names = list(dict.fromkeys(item.image for item in missing))
        evaluation.refuse_ids(args.images, {"missing images (--subset goes on without)": names})
    if missing:
        say(f"note: {len(missing)} of {len(items)} questions have no photo, and are left out")
    return {key: path for key, path in paths.items() if path}


def choose_questions(args: argparse.Namespace) -> tuple[list[Item], dict[str, str]]:
    items = questions.load(args)
    if args.people:
        items = questions.narrow(items, (response.question_id for response in people.load(args.people, items)))
    photos = find_photos(args, items) if "sighted" in args.conditions or args.subset else {}
    items = questions.sample([item for item in items if item.id in photos or not photos], args.count, args.seed)
    for item in items:
        if black.instructed(item.prompt, args.instruction).count("<image>") > 1:
            raise InputError(f"{item.id}: the question and --instruction mark more than one <image>")
    return items, photos


def load(args: argparse.Namespace, probes: list[Query], settings: dict) -> tuple[Any, score.Encoder]:
    """Load the model, and record with the settings what a report needs to know of it."""
    model, encoder, described = (*llm.load(args), {}) if args.llm else evaluation.load_policy(args, probes)
    notes = {"parameters": sum(p.numel() for p in model.parameters() if not p.requires_grad)}
    notes["alignment"] = score.read_settings(args.adapter).get("alignment") if args.adapter else None
    train.claim(args.out, FILES, settings | described, args.overwrite, vars(args) | notes)
    return model, encoder


def answer_blind(args: argparse.Namespace, model: Any, encoder: score.Encoder, queries: list[Query]) -> list[str]:
    """As eval.answer, but a forward pass is one row of --micro-batch-size questions.

    All questions have one image, so eval.answer would fill rows with hundreds, and attention costs a row's square.
    """

    def compute(prepared: SimpleNamespace) -> list[dict]:
        size, results = args.micro_batch_size, []
        for part in (slice(start, start + size) for start in range(0, len(prepared.queries), size)):
            row = SimpleNamespace(queries=prepared.queries[part], encoded=prepared.encoded[part])
            results += evaluation.answer_batch(model, encoder, 0.0, args.seed, row)
        return results

    prepare = partial(llm.encode_queries if args.llm else evaluation.encode_queries, encoder)
    jobs = argparse.Namespace(micro_batch_size=1, workers=args.workers)
    results = score.work_through(queries, prepare, compute, args.out, jobs)
    score.refuse_rows([f"{q.where}: {result['error']}" for q, result in zip(queries, results) if "error" in result])
    return [result["text"] for result in results]


def ask(args: argparse.Namespace, model: Any, encoder: score.Encoder, condition: str, shown: list[tuple]) -> None:
    """Write the answers to each (question, image) under one condition."""
    say(f"{condition}: {len(shown)} questions")
    instruction, limit = args.instruction * (condition == "instructed"), args.max_new_tokens
    queries = [Query(item.id, image, black.instructed(item.prompt, instruction), limit) for item, image in shown]
    if condition == "sighted":
        texts = evaluation.answer(model, encoder, queries, args.out, args)
    else:
        texts = answer_blind(args, model, encoder, queries)
    if score.rank_and_world()[0] == 0:
        rows = ({"question_id": q.where, "prompt": q.prompt, "text": text} for q, text in zip(queries, texts))
        score.write_whole(args.out / f"answers-{condition}.jsonl", [evaluation.json_lines(rows)])


def main(args: argparse.Namespace) -> None:
    possible = study.CONDITIONS[bool(args.llm) :]
    if args.llm and (args.model or args.adapter or "sighted" in (args.conditions or ())):
        raise InputError("--llm takes no image, and goes with neither --model, --adapter nor the sighted condition")
    if args.adapter and args.adapter.resolve() == args.out.resolve():
        raise InputError("--out must not be the adapter's own folder")
    args.conditions = [condition for condition in possible if condition in (args.conditions or possible)]
    score.start_ranks()
    items, photos = choose_questions(args)
    settings = {key: getattr(args, key) for key in ("llm", "dtype", "max_length", "max_new_tokens", "instruction")}
    settings |= {"questions": score.fingerprint(items)} | ({} if args.llm else evaluation.choose_model(args))
    train.check_folder(args.out, FILES, settings, args.overwrite)

    args.out.mkdir(parents=True, exist_ok=True)
    image = black.write_image(args.out)
    model, encoder = load(args, [Query("the black image", image, "", 1)], settings)
    if "sighted" in args.conditions:
        ask(args, model, encoder, "sighted", [(item, photos[item.id]) for item in items])
    with nullcontext() if args.llm else black.encoded_once(model):
        for condition in [name for name in args.conditions if name != "sighted"]:
            ask(args, model, encoder, condition, [(item, image) for item in items])
    if score.rank_and_world()[0] == 0:
        table = tables.conditions([study.read_run(args.out, items)], items, groups=True)
        score.write_whole(args.out / "metrics.json", [json.dumps(tables.as_json([table]), indent=2) + "\n"])
        say(f"{tables.render(table)}\nwrote {args.out}")
