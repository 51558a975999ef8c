"""Make preference pairs from a folder of photos, with no labels.

    python -m extras.pairs --images photos --model M --out pairs.jsonl

The model describes each photo several times. Frozen, it is then asked whether each object that it
named is there. A pair rejects a sentence with a doubted object, and chooses one from another
description whose objects are confirmed. So the pairs are model-made and model-labelled.

The thresholds and --recall-bonus have other defaults with --objects; see docs/photos.md.
It also runs under torchrun. Run the same command again to resume.
"""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

from extras.common import claims, describing, sentence_pairs
from extras.common.describing import Descriptions, Task, Thresholds
from extras.common.sentence_pairs import Verdicts
from vlmkit import cli, files, next_steps, outputs, ranks
from vlmkit.answering import Decoding
from vlmkit.errors import InputError

CLIP = "ViT-B-32-quickgelu"  # small enough for a CPU


class Recipe(NamedTuple):
    thresholds: Thresholds
    recall_bonus: float


# Chosen on validation photos; see docs/photos.md. A list has few objects, and with the stricter
# recipe the model learnt to see the commonest of them everywhere.
FOR_ANY_NOUN = Recipe(Thresholds(doubt_below=3.0, confirm_above=4.0), recall_bonus=0.3)
FOR_A_LIST = Recipe(describing.THRESHOLDS, recall_bonus=0.1)


def make_pairs(
    task: Task,
    descriptions: Descriptions,
    verdicts: dict[str, Verdicts],
    recall_bonus: float,
    pairs_per_photo: int,
) -> list[dict]:
    mentions = functools.partial(claims.names, task.finder)
    records = []
    for name, texts in descriptions.items():
        ranked = sentence_pairs.build(texts, mentions, verdicts[name], recall_bonus)
        for pair in ranked[:pairs_per_photo]:
            record = {
                "image": name,
                "prompt": task.prompt,
                "chosen": pair.chosen,
                "rejected": pair.rejected,
                "unfinished": True,  # they are openings, so no end-of-turn token follows them
                "doubted": sorted(verdicts[name].absent.intersection(mentions(pair.rejected))),
                "labelled_by": task.verifier.name,
            }
            records.append(record)
    return records


def why_no_pairs(task: Task, descriptions: Descriptions, verdicts: dict[str, Verdicts]) -> str:
    whole, with_objects, doubtful = 0, 0, 0
    for name, texts in descriptions.items():
        for text in texts:
            for sentence in claims.sentences(text):
                named = claims.names(task.finder, sentence)
                whole += 1
                with_objects += len(named) > 0
                doubtful += not verdicts[name].absent.isdisjoint(named)

    if not whole:
        return "no description has a whole sentence; raise --max-new-tokens, or change --prompt"
    if not with_objects:
        return f"none of {whole} sentences names an object; check --prompt and --objects"
    if not doubtful:
        remedy = "add photos, raise --doubt-below, or try a stronger --verifier"
        return f"the verifier doubts none of the {with_objects} sentences with objects; {remedy}"
    remedy = "raise --samples, or lower --confirm-above"
    return f"no confirmed sentence can stand in for any of the {doubtful} doubtful ones; {remedy}"


def print_outcome(records: list[dict], verdicts: dict[str, Verdicts], out: Path) -> None:
    confirmed = sum(len(photo.present) for photo in verdicts.values())
    doubted = sum(len(photo.absent) for photo in verdicts.values())
    photos = {record["image"] for record in records}
    print(f"the verifier confirmed {confirmed} objects, and doubted {doubted}")
    print(f"{len(records)} model-labelled pairs, on {len(photos)} of {len(verdicts)} photos")
    print(f"wrote {out}")


def print_next(
    task: Task, images: str, out: Path, records: list[dict], audit_flags: dict[str, object]
) -> None:
    scored = out.with_name(f"{out.stem}-scored.jsonl")
    model = task.describer
    scoring = {"data": out, "images": images, "model": model.name, "adapter": model.adapter}
    scoring |= {"max_tiles": model.max_tiles, "max_length": model.max_length, "dtype": model.dtype}
    scoring |= {"clip": CLIP, "feature_cache": model.feature_cache, "out": scored}

    print(f"next: {next_steps.command('score.py', scoring)}")
    print(f"then: {next_steps.train(scored, records, model)}")
    print(f"then: {next_steps.audit(next_steps.run_folder(scored), audit_flags)}")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(FOR_ANY_NOUN)
    if parser.parse_args(argv).objects:
        parser = make_parser(FOR_A_LIST)
    args = describing.parse(parser, argv)
    images = Path(args.images)
    if images.is_file():
        raise InputError(f"--images {images} must be a folder of photos")
    task = describing.make_task(
        images,
        args.prompt,
        args.max_new_tokens,
        args.objects,
        cli.model_choice(args),
        args.verifier,
    )
    decoding = Decoding(args.micro_batch_size, args.workers, args.temperature, args.seed)
    thresholds = Thresholds(args.doubt_below, args.confirm_above)

    inputs = [*task.photos.values(), *filter(None, [args.objects])]
    outputs.check_file(args.out, inputs, args.overwrite)
    with outputs.begin_work(args.out, "pairs", args.overwrite) as folder:
        descriptions = describing.describe(task, args.samples, decoding, folder)
        beliefs = describing.verify(task, descriptions, decoding, folder)
        if ranks.rank() > 0:
            return

        verdicts = {name: describing.judge(beliefs[name], thresholds) for name in beliefs}
        records = make_pairs(task, descriptions, verdicts, args.recall_bonus, args.pairs_per_photo)
        if not records:
            cause = why_no_pairs(task, descriptions, verdicts)
            raise InputError(f"no pairs: {cause}. The work so far is kept in {folder}")
        outputs.check_file(args.out, [], args.overwrite)  # one may have appeared meanwhile
        files.write_atomic(args.out, files.json_lines(records))
        outputs.remove_all(folder)

    print_outcome(records, verdicts, args.out)
    print_next(task, args.images, args.out, records, describing.changed_flags(parser, args))


def make_parser(recipe: Recipe) -> argparse.ArgumentParser:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--out", type=Path, default="pairs.jsonl", help="the pair file")
    add("--samples", type=cli.positive, default=8, help="descriptions of each photo")
    add("--temperature", type=cli.bounded(1e-3, 10), default=0.7, help="for those")
    add("--seed", type=int, default=0, help="for those")
    add("--pairs-per-photo", type=cli.positive, default=2, help="the most that a photo gives")
    bonus = recipe.recall_bonus
    add(
        "--recall-bonus", type=cli.bounded(0, 10), default=bonus, help="more favours naming objects"
    )
    describing.add_flags(parser, recipe.thresholds, micro_batch_size=16)
    return parser


if __name__ == "__main__":
    cli.run(main)
