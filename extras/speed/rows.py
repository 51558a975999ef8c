"""What each row of the benchmark sets against what."""

import math
import statistics
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
lazy from transformers import AutoConfig, AutoModelForImageTextToText

from extras.speed import inputs
from extras.speed.runs import Job, Runs, best, fitting, measure, summarize
from vlmkit import files
from vlmkit.errors import InputError

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROWS = (
    *("train", "total", "train-memory", "total-memory", "train-shared", "total-shared"),
    *("train-smolvlm", "train-smolvlm-cached", "total-smolvlm-cached"),
    *("score", "score-shared", "answer", "describe", "describe-greedy"),
)


class Setup(NamedTuple):
    base: Job
    sizes: list[int]  # the micro-batch sizes to try
    shared_batch_size: int  # pairs a step where they share photos
    smolvlm: Job  # the base of the rows with that name
    describer: Job  # the base of the rows that describe


class Contest(NamedTuple):
    ours: list[Job]  # their times add up, and the first computes what theirs does
    theirs: Job
    flops: float = 0  # the least that a pair needs


class Flops(NamedTuple):
    scoring: float
    training: float


def least_flops(job: Job, scored_file: Path) -> Flops:
    """A pair's matrix products on the shared row, at one tile an image.

    Two FLOPs a weight and token going forward, and as many again going back. Attention and LoRA
    itself are left out.
    """
    config = AutoConfig.from_pretrained(job.model)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)

    def weights(part: nn.Module) -> int:
        return sum(layer.weight.numel() for layer in part.modules() if isinstance(layer, nn.Linear))

    pairs = [pair for _, pair in files.read_records(scored_file)]
    prompt_tokens, response_tokens = {}, {}
    for pair in pairs:
        prompt_tokens[pair["image"]] = pair["prompt_tokens"]
        for side in "chosen", "rejected":
            response_tokens[pair["image"], pair[side]] = pair[f"{side}_tokens"]

    layers, head = weights(model.get_decoder()), weights(model.get_output_embeddings())
    prompts, responses = sum(prompt_tokens.values()), sum(response_tokens.values())
    language = 2 * (layers * (prompts + responses) + head * responses) / len(pairs)
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    vision = 2 * weights(model.get_encoder("image")) * patches * len(prompt_tokens) / len(pairs)
    if job.feature_cache:
        return Flops(scoring=vision + language, training=2 * language)
    return Flops(scoring=vision + language, training=vision + 2 * language)


def scoring_job(base: Job, data: str, runs: Runs) -> tuple[Job, Path]:
    """score.py on the pairs, and the folder that its first run wrote."""
    job = base._replace(side="our_score", data=data)
    job = best(job, [8 if torch.cuda.is_available() else 1], runs)
    return job, runs[job][0].out


def training(row: str, setup: Setup, runs: Runs) -> Contest:
    base = setup.smolvlm if "smolvlm" in row else setup.base
    data = inputs.TRAINING_PAIRS
    if row.endswith("shared"):
        base = base._replace(group_by_image=True, batch_size=setup.shared_batch_size)
        data = inputs.SHARED_TRAINING_PAIRS

    # All rows on SmolVLM use one scoring. It fills a cache, which costs it next to nothing.
    feature_cache = "features" if "smolvlm" in row else None
    scoring, folder = scoring_job(base._replace(feature_cache=feature_cache), data, runs)
    scored_file = folder / "scored.jsonl"
    ours = base._replace(side="our_train", data=str(scored_file))
    if row.endswith("cached"):
        ours = ours._replace(feature_cache=str(folder / "features"))

    recomputes = row.endswith("memory")
    theirs = base._replace(side="trl_train", data=data, checkpoint_activations=recomputes)
    theirs = best(theirs, setup.sizes, runs)
    memory = runs[theirs][0].peak_mb if recomputes else math.inf
    if not fitting(ours, setup.sizes, runs, memory) and recomputes:
        ours = ours._replace(checkpoint_activations=True)
    ours = best(ours, setup.sizes, runs, memory)

    flops = least_flops(ours, scored_file)
    if row.startswith("total"):
        return Contest([ours, scoring], theirs, flops.scoring + flops.training)
    return Contest([ours], theirs, flops.training)


def logprobs(row: str, setup: Setup, runs: Runs) -> Contest:
    if row == "score-shared":
        data, alike = inputs.SHARED_SCORING_PAIRS, inputs.SHARED_TRAINING_PAIRS
        base = setup.base._replace(group_by_image=True, batch_size=setup.shared_batch_size)
    else:
        data, alike = inputs.SCORING_PAIRS, inputs.TRAINING_PAIRS
        base = setup.base
    responses_at_once = [2 * size for size in setup.sizes]
    theirs = best(base._replace(side="plain_logprobs", data=data), responses_at_once, runs)
    ours = best(base._replace(side="our_logprobs", data=data), setup.sizes, runs)

    # The training pairs are drawn alike and are scored anyway, so their token counts serve.
    _, folder = scoring_job(base, alike, runs)
    return Contest([ours], theirs, least_flops(base, folder / "scored.jsonl").scoring)


def answering(setup: Setup, runs: Runs) -> Contest:
    base = setup.base._replace(data=inputs.QUESTIONS)
    questions_at_once = sorted({*setup.sizes, *(4 * size for size in setup.sizes)})
    theirs = best(base._replace(side="plain_answers"), questions_at_once, runs)
    return Contest([best(base._replace(side="our_answers"), setup.sizes, runs)], theirs)


def describing(row: str, setup: Setup, runs: Runs) -> Contest:
    base = setup.describer._replace(
        max_new_tokens=inputs.DESCRIPTION_TOKENS,
        temperature=0.0 if row == "describe-greedy" else 1.0,
        feature_cache=str(Path(setup.base.folder, "features")),
    )
    theirs = best(base._replace(side="plain_describe"), [inputs.DESCRIPTIONS], runs)
    return Contest([best(base._replace(side="our_describe"), [inputs.DESCRIPTIONS], runs)], theirs)


def difference(row: str, ours: list, theirs: list, dtype: str) -> float:
    """How far apart the two sides' results are. A speed-up counts only if they agree."""
    both = list(zip(ours, theirs, strict=True))
    exact = dtype == "float32"
    if row == "describe":  # samples cannot be equal, but they must be as long
        apart = float(max(abs(len(a) - len(b)) for a, b in both))
        limit = 0.0
    elif row == "describe-greedy":  # one near tie that swaps changes all the tokens after it
        compared = inputs.DESCRIPTION_TOKENS if exact else 2
        apart = statistics.fmean(a[:compared] != b[:compared] for a, b in both)
        limit = 1 / inputs.DESCRIPTIONS if exact else 0.5
    elif row == "answer":  # in bfloat16, a random model's nearly tied logits often swap
        apart = statistics.fmean(a != b for a, b in both)
        limit = 0.0 if exact else 0.5
    elif row.startswith("score"):
        apart = max(abs(a / b - 1) for a, b in both)
        limit = 1e-5 if exact else 0.02
    else:
        apart = max(abs(a - b) for a, b in both)
        limit = 1e-3 if exact else 0.1
    if not apart <= limit:
        examples = f"{ours!s:.300} against {theirs!s:.300}"
        raise InputError(f"{row}: the two sides differ by {apart:.3g}: {examples}")
    return apart


def run_row(row: str, setup: Setup, rounds: int, runs: Runs, matmul_rate: float) -> dict:
    if row == "answer":
        contest = answering(setup, runs)
    elif row.startswith("describe"):
        contest = describing(row, setup, runs)
    elif row.startswith("score"):
        contest = logprobs(row, setup, runs)
    else:
        contest = training(row, setup, runs)

    for count in range(1, rounds + 1):  # in turns, so that a slow spell hits both sides
        for job in *contest.ours, contest.theirs:
            measure(job, runs, count)
    ours = [summarize(job, runs[job]) for job in contest.ours]
    theirs = summarize(contest.theirs, runs[contest.theirs])
    seconds = sum(part.seconds for part in ours)

    share = None
    if contest.flops:
        least_seconds = contest.flops / matmul_rate
        share = {"ours": least_seconds / seconds, "theirs": least_seconds / theirs.seconds}
    our_results = runs[contest.ours[0]][0].timing.check
    their_results = runs[contest.theirs][0].timing.check
    return {
        "speedup": theirs.seconds / seconds,
        "memory_ratio": max(part.peak_mb for part in ours) / theirs.peak_mb,
        "difference": difference(row, our_results, their_results, setup.base.dtype),
        "matmul_share": share,
        "hours_for_180k": seconds * 180_000 / 3600,
        "flops_for_180k": contest.flops * 180_000 or None,
        "ours": [part._asdict() for part in ours],
        "theirs": theirs._asdict(),
    }
