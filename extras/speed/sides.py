"""One timed run of one side, in a process of its own: `python -m extras.speed.sides JOB.json`.

A side returns `seconds` (for each pair or question, once for each timed stretch), `timed` (all its time after start-up)
and `check` (what it computed, which the other side must match).
"""

import json
import resource
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import eval as evaluation
import score
import train
from extras.speed.trl_side import trl_train


def flags(job: Namespace, *names: str) -> list[str]:
    shared = "model", "images", "max_tiles", "dtype", "micro_batch_size", "workers", "data", "out"
    values = {f"--{name.replace('_', '-')}": getattr(job, name) for name in (*shared, *names)}
    return [flag if value is True else f"{flag}={value}" for flag, value in values.items() if value]


def time_script(main: Any, argv: list[str]) -> dict:
    """Time a script's pass over its data, from the first image read to the last result written.

    On a GPU the pass runs twice, and the first, which plans and compiles kernels, counts as start-up.
    """
    result: dict = {}
    work_through = score.work_through

    def timed(items: list, prepare: Any, compute: Any, folder: Path, args: Namespace) -> list:
        if torch.cuda.is_available():
            work_through(items, prepare, compute, folder / "warm-up", args)
        start, results = time.time(), work_through(items, prepare, compute, folder, args)
        result.update(timed=time.time() - start, seconds=[(time.time() - start) / len(items)], results=results)
        return results

    with patch.object(score, "work_through", timed):
        main(argv)
    return result


def load(job: Namespace) -> tuple[Any, score.Encoder]:
    return score.load_model(job, score.start_ranks())


def read_pairs(job: Namespace) -> list[score.Pair]:
    return [score.read_pair(where, row, job.images) for where, row in score.read_records(job.data)]


def our_train(job: Namespace) -> dict:
    recipe = flags(job, "batch_size", "lr", "checkpoint_activations", "compile")
    train.main([*recipe, "--plain-dpo", "--warmup=0"])  # beta_hat costs nothing, and TRL has none
    log = [entry for _, entry in score.read_records(Path(job.out) / "log.jsonl")]
    return {
        "seconds": [entry["seconds"] / entry["pairs"] for entry in log[1:]],  # the first step warms up
        "timed": sum(entry["seconds"] for entry in log[1:]),
        "check": [entry["loss"] for entry in log],
    }


def our_score(job: Namespace) -> dict:
    """All of score.py, with CLIP."""
    return time_script(score.main, flags(job, "clip", "compile")) | {"results": None}


def collate_pairs(encoder: score.Encoder, pairs: list[score.Pair]) -> score.Batch:
    turns: list = score.encode_items(encoder, pairs)[0]
    return score.collate(sum(turns, []), encoder.max_shared)


@torch.no_grad()
def our_logprobs(job: Namespace) -> dict:
    """score.py's pass over the data, less CLIP."""
    (model, encoder), pairs = load(job), read_pairs(job)
    encoder = score.check_model(model, encoder, pairs)
    if job.compile:
        score.compile_layers(model)

    def compute(batch: score.Batch) -> list[dict]:
        return [{"logp": logp} for logp in score.response_logprobs(model, batch).view(-1, 2).tolist()]

    prepare = partial(collate_pairs, encoder)
    result = time_script(lambda _: score.work_through(pairs, prepare, compute, Path(job.out), job), [])
    return result | {"check": [logp for pair in result.pop("results") for logp in pair["logp"]]}


def our_answers(job: Namespace) -> dict:
    result = time_script(evaluation.main, ["pope", *flags(job, "max_new_tokens")])
    return result | {"check": [answer["text"] for answer in result.pop("results")]}


def plain_batch(encoder: score.Encoder, items: list[tuple[str, Any, str | None]]) -> tuple[Any, list[int]]:
    """(image, prompt, response) through the processor, left-padded -> (the inputs, each response's token count)."""
    processor = encoder.processor
    end = processor.tokenizer.decode(encoder.end_of_turn)
    texts = [
        processor.apply_chat_template(score.chat_messages(prompt), add_generation_prompt=True)
        + (encoder.lead + response + end if response else "")
        for _, prompt, response in items
    ]
    images = [[score.load_image(image)[0]] for image, _, _ in items]
    inputs = processor(images=images, text=texts, padding=True, padding_side="left", return_tensors="pt")
    return inputs, [len(score.encode_response(encoder, response or "")) for *_, response in items]


def time_plain_loop(job: Namespace, model: Any, encoder: score.Encoder, items: list, compute: Any) -> dict:
    """The usual loop, with the same workers and the same warm-up as ours."""
    batches = [items[i : i + job.micro_batch_size] for i in range(0, len(items), job.micro_batch_size)]
    warm_up = batches if torch.cuda.is_available() else [items[:1]]  # on a CPU, ours has only its start-up check
    for inputs, lengths in score.prefetch(partial(plain_batch, encoder), warm_up, job.workers):
        compute(inputs.to(model.device, model.dtype), lengths)
    start, check = time.time(), []
    for inputs, lengths in score.prefetch(partial(plain_batch, encoder), batches, job.workers):
        check += compute(inputs.to(model.device, model.dtype), lengths)
    return {"timed": time.time() - start, "check": check}


@torch.no_grad()
def plain_logprobs(job: Namespace) -> dict:
    """A forward pass for each response of each pair."""
    (model, encoder), pairs = load(job), read_pairs(job)

    def compute(inputs: Any, lengths: list[int]) -> list[float]:
        positions = (inputs["attention_mask"].cumsum(1) - 1).clamp_min(0)
        logits = model(**inputs, position_ids=positions, use_cache=False, logits_to_keep=max(lengths) + 1).logits
        logp = logits[:, :-1].float().log_softmax(-1).gather(2, inputs["input_ids"][:, -max(lengths) :, None])
        return torch.stack([row[-length:].sum() for row, length in zip(logp, lengths)]).tolist()

    items = [(pair.image, pair.prompt, response) for pair in pairs for response in (pair.chosen, pair.rejected)]
    result = time_plain_loop(job, model, encoder, items, compute)
    return result | {"seconds": [result["timed"] / len(pairs)]}


def plain_answers(job: Namespace) -> dict:
    """model.generate on each question."""
    model, encoder = load(job)
    questions = evaluation.BENCHMARKS["pope"].questions(Namespace(data=Path(job.data), source=None))

    def compute(inputs: Any, _: list[int]) -> list[str]:
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=job.max_new_tokens)
        new = ids[:, inputs["input_ids"].shape[1] :]
        return [text.strip() for text in encoder.processor.batch_decode(new, skip_special_tokens=True)]

    items = [(f"{job.images}/{question.image}", question.prompt, None) for question in questions]
    result = time_plain_loop(job, model, encoder, items, compute)
    return result | {"seconds": [result["timed"] / len(items)]}


def peak_megabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, getrusage would also count the parent's memory from before this process began.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def main(path: str) -> None:
    job = Namespace(**json.loads(Path(path).read_text("utf-8")))
    sides = our_train, our_score, our_logprobs, our_answers, plain_logprobs, plain_answers
    by_name: dict[str, Any] = {side.__name__: side for side in sides}
    by_name["trl_train"] = lambda job: trl_train(job, *load(job), read_pairs(job))
    result = by_name[job.side](job)
    result["peak_mb"] = peak_megabytes()
    Path(path).write_text(json.dumps(result), "utf-8")


if __name__ == "__main__":
    score.run(partial(main, sys.argv[1]))
