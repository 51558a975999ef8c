"""Ask a model about a photo or a folder of them. With --adapter it answers twice: without the adapter, and with it.

python -m extras.ask --images photo.jpg --prompt "Describe this image." --adapter RUN
python -m extras.ask --images DIR --prompt "What is here?" --model M --samples 4 --temperature 1 --out answers.jsonl
"""

import argparse
import contextlib
import math
import os
import shutil
import tempfile
from pathlib import Path

import eval as evaluation
import score
import train
from eval import Query
from score import InputError, say

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm"}


def find_photos(path: Path) -> dict[str, Path]:
    """Each photo by its name under the folder. Hidden files, such as macOS's ._photo.jpg, are left out."""
    if path.is_file():
        return {path.name: path}
    photos = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*")) if file.is_file()}
    photos = {name: file for name, file in photos.items() if file.suffix.lower() in SUFFIXES and "/." not in f"/{name}"}
    if not photos:
        raise InputError(f"{path} is neither a photo nor a folder with photos")
    return photos


def ask(args: argparse.Namespace, queries: list[Query], work: Path) -> list[dict]:
    """A row for each query and each side, on rank 0."""
    # The base model answers first: an adapter may bring a projector of its own, and cannot be taken off again.
    model, encoder, described = evaluation.load_policy(argparse.Namespace(**vars(args) | {"adapter": None}), queries)
    sides = [None] * (not args.adapter_only) + [args.adapter] * bool(args.adapter)
    answers = []
    for adapter in sides:
        if adapter:
            train.load_adapter(model, adapter)
        weights = described, adapter and score.file_hash(adapter / train.ADAPTER)
        folder = work / score.fingerprint(weights, args.max_length, args.temperature, args.seed)
        answers.append(evaluation.answer(model, encoder, queries, folder, args, args.temperature))
    return [
        {"image": query.where, "prompt": query.prompt, "answer": text, "sample": query.sample}
        | {"model": args.model, "adapter": adapter and str(adapter), "temperature": args.temperature}
        for query, *texts in zip(queries, *answers)
        for adapter, text in zip(sides, texts)
    ]


def show(rows: list[dict], samples: int) -> None:
    for previous, row in zip([{}, *rows], rows):
        if (previous.get("image"), previous.get("prompt")) != (row["image"], row["prompt"]):
            say(f"\n{row['image']}: {row['prompt']}")
        label = ("adapter" if row["adapter"] else "base") + f" {row['sample'] + 1}" * (samples > 1)
        say(f"  [{label}] {row['answer']}")


def main(argv: list[str] | None = None) -> None:
    parser = evaluation.model_flags(__doc__)
    add = parser.add_argument
    add("--prompt", action="append", required=True, help="repeat the flag to ask several things")
    add("--samples", type=score.positive, default=1, help="answers to each prompt (%(default)s)")
    add("--temperature", type=float, default=0.0, help="0 is greedy (%(default)s)")
    add("--adapter-only", action="store_true", help="leave out the base model's answers")
    add("--out", type=Path, help="also write JSON Lines here; a stopped run then resumes")
    parser.set_defaults(max_new_tokens=512)
    args = parser.parse_args(argv)
    if not args.images:
        parser.error("--images is required: a photo, or a folder of them")
    if not 0 <= args.temperature < math.inf or (args.samples > 1 and not args.temperature):
        parser.error("--temperature is at least 0, and above 0 for several --samples, which would all be the same")
    if args.adapter_only and not args.adapter:
        parser.error("--adapter-only needs --adapter")
    if score.rank_and_world()[1] > 1 and not args.out:
        parser.error("several ranks need an --out on a disk that they share")
    if args.out and (args.out.is_dir() or (args.out.exists() and not args.overwrite)):
        raise InputError(f"{args.out} exists; choose another file as --out, or --overwrite")

    for prompt in args.prompt:
        score.chat_messages(prompt)  # refuses a second <image> before the model is loaded
    queries = [
        Query(name, os.fspath(photo), prompt, args.max_new_tokens, sample)
        for name, photo in find_photos(Path(args.images)).items()
        for prompt in args.prompt
        for sample in range(args.samples)
    ]
    evaluation.choose_model(args)
    with contextlib.nullcontext(f"{args.out}.unfinished") if args.out else tempfile.TemporaryDirectory() as work:
        rows = ask(args, queries, Path(work))
    if score.rank_and_world()[0] == 0:
        show(rows, args.samples)
        if args.out:
            score.write_whole(args.out, [evaluation.json_lines(rows)])
            shutil.rmtree(work)
            say(f"wrote {args.out}")


if __name__ == "__main__":
    score.run(main)
