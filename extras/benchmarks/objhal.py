"""Object HalBench: CHAIR on 300 fixed images and prompts, by word rules alone, with no GPT to list the objects."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import eval as evaluation
import score
from eval import Benchmark, Question
from extras.benchmarks import counts
from extras.benchmarks.downloads import embedded_name, unpack_images
from score import InputError, field

QUESTIONS, SIZE = "obj_halbench_300_with_image.jsonl", 300


def refined_rules(data: Path) -> Callable[[str], list[str]]:
    """RLHF-V's variant of CHAIR's rules: a longer list, every entry of two words a phrase, and WordNet's lemmas."""
    tokenize, _, lemmatize = evaluation.nltk_tools()
    listed, phrases = evaluation.chair_tables(data / "synonyms_refine.txt")
    classes = {name.strip(): kind.strip() for name, kind in listed.items()}
    phrases = {name: name for name in classes if " " in name} | phrases
    return lambda text: evaluation.chair_mentions([lemmatize(w) for w in tokenize(text.lower())], classes, phrases)


RULES = {"chair": evaluation.chair_rules, "rlhf-v": refined_rules}


def rules_name(args: Namespace) -> str:
    return args.rules or ("chair" if (args.data / "synonyms.txt").exists() else "rlhf-v")


def read(args: Namespace) -> Iterable[tuple]:
    return evaluation.read_answers(args.answers, ("image_id",), ("text", "answer", "caption"))


def questions(args: Namespace) -> list[Question]:
    unlisted = args.answers and not (args.data / QUESTIONS).exists()  # answers name their images and prompts too
    rows = list(score.read_records(args.answers if unlisted else args.data / QUESTIONS))
    ids = [str(field(where, row, "image_id", kind=int | str)) for where, row in rows]
    truth = evaluation.chair_truth(args.coco or args.data, RULES[rules_name(args)](args.data), lambda known: ids)
    evaluation.refuse_ids(
        args.coco or args.data, {"images missing from its COCO annotations": [key for key in ids if key not in truth]}
    )
    found = []
    for key, (where, row) in zip(ids, rows):
        image = (not unlisted and embedded_name(where, row)) or evaluation.COCO_IMAGE.format(key)
        found.append(Question(int(key), image, field(where, row, "question", "prompt"), truth[key], 1024))
    if not unlisted:
        return found
    found = list({question.id: question for question in found}.values())  # the join names the duplicates
    if len(found) > SIZE:
        raise InputError(
            f"{args.answers} is about {len(found)} images, not Object HalBench's {SIZE}; use eval.py chair"
        )
    # Stand-ins for the images that were not answered, so that a part is refused, or marked as a subset.
    return found + [Question(f"row {i + 1} of {SIZE}", "", "", []) for i in range(len(found), SIZE)]


def write(asked: list[Question], answers: list[str]) -> dict[str, str]:
    rows = ({"image_id": q.id, "question": q.prompt, "answer": text} for q, text in zip(asked, answers))
    return {"answers.jsonl": evaluation.json_lines(rows)}


def tally(args: Namespace, asked: list[Question], answers: list[str]) -> Iterable[dict]:
    mentions = RULES[rules_name(args)](args.data)
    for question, text in zip(asked, answers):
        row = evaluation.chair_tally_objects(mentions(text.replace("Assistant:", "")), question.truth)
        yield row | {"any mention": row["mentions"] > 0, f"rules: {rules_name(args)}": 1}


def metrics(total: Counter) -> dict:
    # RLHF-V's response-level rate leaves out the answers that name no object, so silence gains nothing.
    refined = {"chair_s_refine": evaluation.percent(total["any wrong"], total["any mention"])}
    others = {"no_object": total["questions"] - total["any mention"], "rules": counts.names(total, "rules")[0]}
    return evaluation.chair_metrics(total) | refined | others


def flags(parser: ArgumentParser) -> None:
    parser.add_argument("--coco", type=Path, help="the folder with COCO's annotations or gt_objects.json (--data)")
    parser.add_argument("--rules", choices=RULES, help="default: chair if --data has its synonyms.txt, else rlhf-v")


def images(args: Namespace) -> Any:
    return unpack_images(args, score.read_records(args.data / QUESTIONS))


BENCHMARK = Benchmark(questions, read, write, tally, metrics, flags, images)
