"""Compare DA-DPO with DPO on real photos, by driving the real scripts. Run the same command again to resume.

    python -m extras.experiment --photos objects.jsonl --chair DIR --out runs/experiment

It splits the photos, samples the model's own descriptions of the training part, ranks them by rule, scores the pairs,
chooses one learning rate on the validation part, trains each arm with each seed, and only then opens the test part.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tqdm import tqdm

import eval as evaluation
import score
import train
from extras.experiment import data, report
from extras.plot import __main__ as plot
from score import InputError, say

ARMS = {  # DA-DPO's mean beta_hat is near 1.5, so DPO at 0.3 is as strong on average
    "DPO 0.1": ["--plain-dpo", "--beta", 0.1],
    "DPO 0.3": ["--plain-dpo", "--beta", 0.3],
    "DA-DPO 0.2": ["--beta", 0.2],
}
TUNED = "DPO 0.3"  # a control chooses the learning rate, so that the choice cannot favour the method


def run_script(args: argparse.Namespace, result: Path, script: str, *flags: object) -> None:
    """One of the real scripts, in a process of its own, unless its `result` is there. Its output goes to a log."""
    if result.exists():
        return
    words = [str(flag) for flag in (*flags, "--model", args.model, "--max-tiles", 1, "--dtype", args.dtype)]
    log = args.out / "logs" / f"{'-'.join(result.relative_to(args.out).with_suffix('').parts)}.txt"
    log.parent.mkdir(exist_ok=True)
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // args.jobs))}
    with open(log, "a", encoding="utf-8") as output:
        print(f"$ {script} {shlex.join(words)}", file=output, flush=True)
        command = [sys.executable, "-m", f"{__package__}.cached", args.out / "features", script, *words]
        if subprocess.run(command, stdout=output, stderr=output, env=threads | dict(os.environ)).returncode:
            raise InputError(f"{script} failed; the end of {log}:\n{log.read_text('utf-8')[-2000:]}")


def side_by_side(function: Callable, jobs: Iterable, width: int, name: str) -> list:
    with ThreadPoolExecutor(width) as pool:
        return list(tqdm(pool.map(function, jobs := list(jobs)), total=len(jobs), desc=name, unit="model"))


def evaluate(args: argparse.Namespace, run: Path, part: str, benchmark: str) -> dict:
    out, photos = run / f"{part}-{benchmark}", args.out / part
    flags = ["--data", photos, "--images", photos, "--out", out, "--micro-batch-size", 32]
    flags += ["--adapter", run] * (run != args.out / "base")
    flags += ["--max-new-tokens", 4] if benchmark == "pope" else ["--max-new-tokens", args.tokens]
    flags += ["--count", len(list(photos.glob("*.jpg"))), "--prompt", data.DESCRIBE] * (benchmark == "chair")
    run_script(args, out / "metrics.json", "eval", benchmark, *flags)
    return score.read_json(out / "metrics.json")


def write_pairs(args: argparse.Namespace, photos: list[data.Photo]) -> Path:
    """Sample, rank and score -> the scored file, in a folder of its own for each recipe."""
    images, samples = args.out / "train", args.out / "samples.jsonl"
    sampling = "--samples", args.samples, "--temperature", args.temperature, "--max-new-tokens", args.tokens
    flags = ["--images", images, "--prompt", data.DESCRIBE, *sampling, "--micro-batch-size", 8, "--out", samples]
    run_script(args, samples, "extras.ask", *flags)
    rank = partial(data.description_pairs, mentions=evaluation.chair_rules(args.chair), bonus=args.recall_bonus)
    pairs = data.make_pairs(photos, samples, rank, args.pairs_per_photo, args.yes_no_photos)
    folder = args.out / f"pairs-{score.fingerprint(pairs)[:6]}"
    score.write_whole(folder / "pairs.jsonl", [evaluation.json_lines(pairs)])
    flags = ["--data", folder / "pairs.jsonl", "--images", images, "--clip", args.clip]
    run_script(args, folder / "scored.jsonl", "score", *flags, "--out", folder / "scored.jsonl")
    say(f"{len(pairs)} pairs, {sum(pair['kind'] == 'description' for pair in pairs)} of them descriptions, in {folder}")
    return folder / "scored.jsonl"


def fit(args: argparse.Namespace, scored: Path, arm: str, lr: float, seed: int) -> Path:
    run = scored.parent / f"{arm.lower().replace(' ', '-')}-lr-{lr:g}-epochs-{args.epochs}-seed-{seed}"
    steps = args.epochs * math.ceil((1 - args.hold_out) * sum(1 for _ in score.read_records(scored)) / args.batch_size)
    flags = ["--data", scored, "--images", args.out / "train", "--out", run, *ARMS[arm], "--lr", lr, "--seed", seed]
    flags += ["--epochs", args.epochs, "--batch-size", args.batch_size, "--hold-out", args.hold_out]
    flags += ["--eval-every", math.ceil(1.05 * steps / 5), "--save-every", 20]  # five points, the last at the end
    run_script(args, run / train.ADAPTER, "train", *flags)
    return run


def choose_lr(args: argparse.Namespace, scored: Path) -> float:
    """The lowest CHAIRi on the validation photos among the rates that keep recall within 2 points, if any does."""

    def measure(lr: float | None) -> dict:
        run = fit(args, scored, TUNED, lr, args.seeds[0]) if lr else args.out / "base"
        return evaluate(args, run, "validation", "chair")

    base, *tried = side_by_side(measure, [None, *args.lrs], args.jobs, "validation")
    line = "{:12} CHAIRs {chair_s:5.1f}  CHAIRi {chair_i:5.1f}  recall {recall:5.1f}  words {answer_words:5.1f}"
    for name, metrics in zip(["base", *(f"lr {lr:g}" for lr in args.lrs)], [base, *tried]):
        say(line.format(name, **metrics | {"answer_words": metrics["answer_words"] or 0}))
    costs = [(max(0, base["recall"] - 2 - metrics["recall"]), metrics["chair_i"]) for metrics in tried]
    return min(zip(costs, args.lrs))[1]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--photos", type=Path, required=True, help="JSON Lines of image (a path from this file) and objects")
    add("--chair", type=Path, required=True, help="a folder with CHAIR's synonyms.txt, or one of your own")
    add("--out", type=Path, default="runs/experiment", help="default: %(default)s")
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="default: %(default)s")
    add("--clip", default="ViT-B-32-quickgelu", help="default: %(default)s")
    add("--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="older CPUs are faster in float32")
    add("--tokens", type=score.positive, default=80, help="in a description (%(default)s)")
    add("--samples", type=score.positive, default=8, help="descriptions of a training photo (%(default)s)")
    add("--temperature", type=train.bounded(1e-3, 10), default=0.7, help="for those (%(default)s)")
    add("--pairs-per-photo", type=score.positive, default=3, help="the most pairs of descriptions (%(default)s)")
    add("--recall-bonus", type=train.bounded(0, 10), default=0.1, help="more favours naming objects (%(default)s)")
    add("--yes-no-photos", type=score.positive, default=40, help="photos that get two yes/no pairs (%(default)s)")
    add("--hold-out", type=train.bounded(0.01, 0.9), default=0.2, help="of the photos with pairs (%(default)s)")
    add("--lrs", type=train.bounded(1e-9, 1), nargs="+", default=[4e-5, 7e-5], help="to choose from (%(default)s)")
    add("--epochs", type=score.positive, default=1, help="default: %(default)s")
    add("--batch-size", type=score.positive, default=4, help="default: %(default)s")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3], help="default: %(default)s")
    add("--jobs", type=score.positive, default=2, help="scripts side by side (%(default)s)")
    add("--validation-only", action="store_true", help="to try a recipe: stop before the test photos")
    args = parser.parse_args(argv)
    args.seeds, args.lrs = list(dict.fromkeys(args.seeds)), sorted(set(args.lrs))

    parts = data.split(photos := data.read_photos(args.photos, args.chair))
    # Flags that are not fixed here have their values in the names of the folders.
    fixed = "model", "clip", "dtype", "tokens", "samples", "temperature", "hold_out", "batch_size"
    given = [score.file_hash(args.chair / "synonyms.txt"), *((score.file_hash(p.source), p.objects) for p in photos)]
    settings = {name: getattr(args, name) for name in fixed} | {"photos": score.fingerprint(given)}
    train.claim(args.out, [*parts, "base", "features", "samples.jsonl*", "pairs-*"], settings, False, {})
    for name, part in parts.items():
        data.write_part(args.out / name, part, parts["train"], args.chair)
    scored = write_pairs(args, parts["train"])
    lr = choose_lr(args, scored)
    say(f"every arm trains at lr {lr:g}")
    if args.validation_only:
        return say(f"wrote {scored.parent}")

    def finish(job: tuple[str, int] | None) -> Path:
        run = fit(args, scored, job[0], lr, job[1]) if job else args.out / "base"
        for benchmark in report.MEASURED:
            evaluate(args, run, "test", benchmark)
        return run

    jobs = [(arm, seed) for seed in args.seeds for arm in ARMS]
    base, *runs = side_by_side(finish, [None, *jobs], args.jobs, "test")
    result = report.summarize(base, {arm: [run for job, run in zip(jobs, runs) if job[0] == arm] for arm in ARMS})
    recipe = {"pairs": scored.parent.name, "lr": lr, "epochs": args.epochs, "seeds": args.seeds}
    out = scored.parent / f"result-{score.fingerprint(recipe)[:6]}"
    score.write_whole(out / "result.json", [json.dumps(recipe | result, indent=2) + "\n"])
    score.write_whole(out / "tables.md", [report.markdown(result)])
    plot.main(["rewards", *map(str, runs), "--out", str(out / "rewards.png")])
    say(f"\n{report.markdown(result)}\nwrote {out}")


if __name__ == "__main__":
    score.run(main)
