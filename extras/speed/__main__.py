"""Time our scripts beside TRL and beside plain transformers loops.

    python -m extras.speed train --out speed.json
    python -m extras.speed all --out speed.json

train           training, with neither side recomputing activations
train-smolvlm   the same on the real SmolVLM-256M, at one tile an image
train-memory    our fastest training within the peak memory of TRL with its default recomputation
total           score.py plus training, against TRL's plain DPO, as in `train`
total-memory    the same, as in `train-memory`
score           VLM log-probs, one pair an image, against a forward pass for each response
score-shared    the same, with six pairs from four answers an image
answer          18 yes/no questions an image, against model.generate

Each run is a process of its own. Both sides try each micro-batch size, then run in turns at their best.
"""

import argparse
import itertools
import json
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import score
from extras.speed import inputs

ROWS = "train", "train-smolvlm", "train-memory", "total", "total-memory", "score", "score-shared", "answer"


def measure(job: dict, runs: dict[str, list[dict]], count: int = 1) -> list[dict]:
    """`count` runs of a job. Those that an earlier row made are used again."""
    done = runs.setdefault(score.fingerprint(job), [])
    while len(done) < count:
        name = Path(job["images"]) / f"{score.fingerprint(job)}-{len(done)}"
        Path(f"{name}.json").write_text(json.dumps({"out": str(name)} | job), "utf-8")
        command, start = [sys.executable, "-m", "extras.speed.sides", f"{name}.json"], time.time()
        process = subprocess.run(command, capture_output=True, text=True)
        label = (
            f"{job['side']}, micro-batch {job['micro_batch_size']}" + ", recomputing" * job["checkpoint_activations"]
        )
        if process.returncode and "out of memory" in process.stderr:
            tqdm.write(f"  {label}: out of memory")
            break
        if process.returncode:
            raise score.InputError(f"{label} failed:\n{process.stderr[-3000:]}")
        result = json.loads(Path(f"{name}.json").read_text("utf-8"))
        done.append(result | {"start_up": time.time() - start - result["timed"]})
        tqdm.write(f"  {label}: {statistics.median(result['seconds']):.4f} s each, {result['peak_mb']:.0f} MB")
    return done


def summarize(job: dict, results: list[dict]) -> dict:
    seconds = [value for result in results for value in result["seconds"]]
    return {key: job[key] for key in ("side", "micro_batch_size", "checkpoint_activations")} | {
        "seconds": statistics.median(seconds),
        "fastest": min(seconds),
        "slowest": max(seconds),
        "peak_mb": max(result["peak_mb"] for result in results),
        "start_up": statistics.median(result["start_up"] for result in results),
    }


def best(jobs: list[dict], runs: dict, memory: float = float("inf")) -> dict:
    """The fastest job within `memory`; of those within 3% of it, which is noise, the one with the least memory."""
    tried = [(job, summarize(job, results[:1])) for job in jobs if (results := measure(job, runs))]
    if not (tried := [(job, summary) for job, summary in tried if summary["peak_mb"] <= memory]):
        raise score.InputError(f"{jobs[0]['side']} does not fit in memory at any of --micro-batch-sizes")
    fastest = min(summary["seconds"] for _, summary in tried)
    return min((pair for pair in tried if pair[1]["seconds"] <= 1.03 * fastest), key=lambda pair: pair[1]["peak_mb"])[0]


def difference(row: str, ours: list, theirs: list, dtype: str) -> float:
    """How far apart the two sides' results are. A speed-up counts only if they computed the same thing."""
    if row == "answer":  # in bfloat16, a random model's nearly tied logits often swap
        apart, limit = statistics.mean(a != b for a, b in zip(ours, theirs, strict=True)), (0.0, 0.5)
    elif row.startswith("score"):
        apart, limit = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)), (1e-5, 0.02)
    else:
        apart, limit = max(abs(a - b) for a, b in zip(ours, theirs, strict=True)), (1e-3, 0.1)
    if not apart <= limit[dtype == "bfloat16"]:
        raise score.InputError(f"{row}: the two sides differ by {apart:.3g}: {ours[:8]} against {theirs[:8]}")
    return float(apart)


def matmul_rate(dtype: torch.dtype) -> float:
    """FLOP/s of a large matrix product, as `nn.Linear` runs it here."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    x, seconds = torch.randn(size, size, dtype=dtype, device=device), []
    for _ in range(12):
        start = time.perf_counter()
        torch.nn.functional.linear(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def least_flops(model_name: str, scored: str) -> tuple[float, float]:
    """A pair's matrix products on the shared row, at one tile an image -> (to score with the VLM, to train LoRA).

    Two FLOPs a weight and token going forward, and as many again going back. Attention and LoRA itself are left out.
    """
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(model_name)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    layers, tower, head = (
        sum(linear.weight.numel() for linear in part.modules() if isinstance(linear, torch.nn.Linear))
        for part in (model.get_decoder(), model.get_encoder("image"), model.get_output_embeddings())
    )
    rows = [row for _, row in score.read_records(scored)]
    prompts = {row["image"]: row["prompt_tokens"] for row in rows}
    responses = {(row["image"], row[side]): row[f"{side}_tokens"] for row in rows for side in ("chosen", "rejected")}
    language = layers * sum(prompts.values()) + (layers + head) * sum(responses.values())
    vision = tower * len(prompts) * (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    return 2 * (vision + language) / len(rows), 2 * (vision + 2 * language) / len(rows)


def run_row(row: str, base: dict, args: argparse.Namespace, runs: dict, rate: float) -> dict:
    folder = Path(base["images"])
    if row == "train-smolvlm":
        base = base | {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "max_tiles": 1}

    def jobs(side: str, data: str, recompute: tuple[bool, ...] = (False,), sizes: Any = None) -> list[dict]:
        job = base | {"side": side, "data": str(folder / data)}
        choices = itertools.product(recompute, sizes or args.micro_batch_sizes)
        return [job | {"checkpoint_activations": again, "micro_batch_size": size} for again, size in choices]

    def scored(data: str) -> tuple[dict, str]:
        (job,) = jobs("our_score", data, sizes=[8 if torch.cuda.is_available() else 1])
        measure(job, runs)
        return job, str(folder / f"{score.fingerprint(job)}-0")

    flops = 0.0
    if row == "answer":
        sizes = sorted({size * questions for size in args.micro_batch_sizes for questions in (1, 4)})
        theirs, ours = best(jobs("plain_answers", "pope", sizes=sizes), runs), [best(jobs("our_answers", "pope"), runs)]
    elif row.startswith("score"):
        data, sizes = f"{row}.jsonl", [size * 2 for size in args.micro_batch_sizes]  # two responses to a pair
        theirs, ours = best(jobs("plain_logprobs", data, sizes=sizes), runs), [best(jobs("our_logprobs", data), runs)]
        flops = least_flops(base["model"], scored(data)[1])[0]
    else:
        data = scored("train.jsonl")[1]
        theirs = best(jobs("trl_train", data, recompute=(row.endswith("memory"),)), runs)
        memory = summarize(theirs, measure(theirs, runs))["peak_mb"] if row.endswith("memory") else float("inf")
        fits = any(r["peak_mb"] <= memory for job in jobs("our_train", data) for r in measure(job, runs))
        ours = [best(jobs("our_train", data, recompute=(not fits,)), runs, memory)]
        forward, flops = least_flops(base["model"], data)
        if row.startswith("total"):  # on more pairs than training gets, since a pair is scored sooner
            ours, flops = [*ours, scored("score.jsonl")[0]], flops + forward

    for count, job in itertools.product(range(1, args.rounds + 1), [*ours, theirs]):
        measure(job, runs, count)
    parts, other = [summarize(job, measure(job, runs)) for job in ours], summarize(theirs, measure(theirs, runs))
    seconds = sum(part["seconds"] for part in parts)
    checks = (measure(job, runs)[0]["check"] for job in (ours[0], theirs))
    return {
        "speedup": other["seconds"] / seconds,
        "memory_ratio": max(part["peak_mb"] for part in parts) / other["peak_mb"],
        "difference": difference(row, next(checks), next(checks), args.dtype),
        "matmul_share": {"ours": flops / seconds / rate, "theirs": flops / other["seconds"] / rate} if flops else None,
        "hours_for_180k": seconds * 180_000 / 3600,
        "ours": parts,
        "theirs": other,
    }


def report(row: str, result: dict) -> str:
    share = result["matmul_share"]
    lines = [f"{row}: {result['speedup']:.2f}x in {result['memory_ratio']:.2f} of the peak memory"]
    lines[0] += f"; {share['ours']:.0%} against {share['theirs']:.0%} of the matrix-multiply rate" if share else ""
    line = "  {side:15} {seconds:.4f} s ({fastest:.4f} to {slowest:.4f})  micro-batch {micro_batch_size}"
    line += "  {peak_mb:.0f} MB  start-up {start_up:.0f} s"
    return "\n".join(lines + [line.format(**side) for side in (*result["ours"], result["theirs"])])


def main(argv: list[str] | None = None) -> None:
    gpu, parser = torch.cuda.is_available(), argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("rows", nargs="+", choices=[*ROWS, "all"], metavar="ROW")
    add("--out", type=Path, default="speed.json", help="default: %(default)s")
    add("--shape", choices=inputs.SHAPES, default="7b" if gpu else "cpu", help="of the random LLaVA (%(default)s)")
    add("--vocabulary", type=score.positive, help="of the random LLaVA; default: 32,064 at 7b, else 2,000")
    add("--model", help="a real model instead")
    add("--max-tiles", type=score.positive)
    add("--dtype", choices=["float32", "bfloat16"], default="bfloat16" if gpu else "float32")
    add("--lengths", type=score.positive, nargs=2, default=[90, 120], help="tokens in chosen and rejected (90 120)")
    add("--micro-batch-sizes", type=score.positive, nargs="+", default=[4, 8] if gpu else [1, 2, 4])
    add("--batch-size", type=score.positive, default=32 if gpu else 4, help="pairs a step (%(default)s)")
    add("--steps", type=score.positive, default=6 if gpu else 2, help="timed steps a run (%(default)s)")
    add("--rounds", type=score.positive, default=3, help="runs of each side at its best size (%(default)s)")
    add("--compile", action="store_true", help="pass --compile to score.py and train.py")
    args = parser.parse_args(argv)
    if any(args.batch_size % size for size in args.micro_batch_sizes):
        parser.error("TRL needs each of --micro-batch-sizes to divide --batch-size")
    dtype, pairs = getattr(torch, args.dtype), args.batch_size * (args.steps + 1)

    rate = matmul_rate(dtype)
    runs: dict[str, list[dict]] = {}
    results: dict[str, dict] = {}
    machine = torch.cuda.get_device_name() if gpu else f"{platform.machine()}, {torch.get_num_threads()} threads"
    versions = {name: version(name) for name in ("torch", "transformers", "trl", "peft")}
    about = {"machine": machine, "matmul_gflops": rate / 1e9, "versions": versions, "settings": vars(args)}
    with tempfile.TemporaryDirectory() as temporary:
        folder, vocabulary = Path(temporary), args.vocabulary or (32_064 if args.shape == "7b" else 2_000)
        model, clip = inputs.write_models(folder, args.shape, vocabulary, dtype)
        inputs.write_photos(folder, 2 * pairs)
        inputs.write_pairs(folder / "train.jsonl", pairs, 2, args.lengths)
        inputs.write_pairs(folder / "score.jsonl", 2 * pairs, 2, args.lengths)
        inputs.write_pairs(folder / "score-shared.jsonl", max(1, pairs // 3), 4, args.lengths)
        inputs.write_pope(folder / "pope", max(1, pairs // 4))
        base = {"model": args.model or model, "clip": clip, "images": temporary, "workers": 4 * gpu, "lr": 2e-6}
        base |= {name: getattr(args, name) for name in ("max_tiles", "dtype", "batch_size", "compile")}
        base |= {"max_length": None, "max_new_tokens": 128 if args.model else 2}  # a random model never stops
        for row in tqdm(ROWS if "all" in args.rows else args.rows, unit="row"):
            results[row] = run_row(row, base, args, runs, rate)
            tqdm.write(report(row, results[row]))
            written = next(iter(results.values())) | about | {"rows": results}  # the first row is also at the top
            score.write_whole(args.out, [json.dumps(written, indent=2, default=str) + "\n"])
    print(f"\n{machine}, {args.dtype}, {rate / 1e9:.0f} GFLOP/s", *map(report, results, results.values()), sep="\n")
    print(f"wrote {args.out}")


if __name__ == "__main__":
    score.run(main)
