"""One timed run of one side, in a process of its own: `python -m extras.speed.sides FOLDER`.

It reads FOLDER/job.json and writes FOLDER/result.json.
"""

import contextlib
import functools
import gc
import io
import itertools
import re
import resource
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
lazy from transformers import BatchFeature

import score
import train
from extras.speed import inputs, trl_side
from extras.speed.runs import Job, Timing
from vlmkit import (
    answering,
    batches,
    chat,
    cli,
    files,
    generate,
    images,
    models,
    outputs,
    pairs,
    ranks,
    shared_row,
    tokens,
)
from vlmkit.answering import Query
from vlmkit.models import VLM, ModelChoice
from vlmkit.pairs import Pair
from vlmkit.tokens import Encoder

LEARNING_RATE = 2e-6


def model_choice(job: Job, out: Path) -> ModelChoice:
    cache = out / job.feature_cache if job.feature_cache else None
    return ModelChoice(job.model, dtype=job.dtype, max_tiles=job.max_tiles, feature_cache=cache)


def load(job: Job, out: Path) -> VLM:
    """With the start-up check, which also warms a CPU up."""
    return models.load_vlm(model_choice(job, out), ranks.init(), [f"{job.folder}/0.jpg"])


def read_pairs(job: Job) -> list[Pair]:
    return pairs.read_pair_file(Path(job.folder, job.data)).pairs


def read_queries(job: Job) -> list[Query]:
    queries = []
    for where, question in files.read_records(Path(job.folder, job.data)):
        photo = f"{job.folder}/{question['image']}"
        queries.append(Query(where, photo, question["prompt"], job.max_new_tokens))
    return queries


def needs_warm_up(job: Job) -> bool:
    """A first pass over the data plans and compiles kernels, and counts as start-up."""
    return torch.cuda.is_available() or job.compile


def time_pass(job: Job, work: Callable[[], list], count: int) -> Timing:
    """`work` goes once through `count` pairs or questions, and returns what it computed."""
    if needs_warm_up(job):
        work()
    start = time.perf_counter()
    results = work()
    seconds = time.perf_counter() - start
    return Timing([seconds / count], seconds, results)


# ---- The scripts ----


def script_flags(job: Job, out: Path) -> list[str]:
    flags = [f"--data={Path(job.folder, job.data)}", f"--images={job.folder}"]
    flags += [f"--model={job.model}", f"--dtype={job.dtype}", f"--workers={job.workers}"]
    flags.append(f"--micro-batch-size={job.micro_batch_size}")
    if job.max_tiles:
        flags.append(f"--max-tiles={job.max_tiles}")
    if job.feature_cache:
        flags.append(f"--feature-cache={out / job.feature_cache}")
    if job.compile:
        flags.append("--compile")
    return flags


def our_score(job: Job, out: Path) -> Timing:
    """All of score.py, with CLIP, by its own clock."""

    def run_script(folder: Path) -> str:
        flags = [*script_flags(job, folder), f"--clip={job.clip}", f"--out={folder}/scored.jsonl"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            score.main(flags)
        return printed.getvalue()

    if needs_warm_up(job):
        run_script(out / "warm-up")
        gc.collect()  # that run's models
    count, seconds = re.findall(r"(\d+) rows in ([\d.]+) s", run_script(out))[0]
    return Timing([float(seconds) / int(count)], float(seconds), check=[])


def our_train(job: Job, out: Path) -> Timing:
    flags = [*script_flags(job, out), f"--out={out / 'run'}", f"--batch-size={job.batch_size}"]
    flags += [f"--lr={LEARNING_RATE}", "--warmup=0"]
    flags.append("--plain-dpo")  # beta_hat costs nothing, and TRL has none
    if job.checkpoint_activations:
        flags.append("--checkpoint-activations")
    if job.group_by_image:
        flags.append("--group-by-image")
    train.main(flags)

    log = [entry for _, entry in files.read_records(out / "run" / "log.jsonl")]
    timed = log[1:]  # the first step warms up
    return Timing(
        seconds=[entry["seconds"] / entry["pairs"] for entry in timed],
        timed=sum(entry["seconds"] for entry in timed),
        check=[entry["loss"] for entry in log],
    )


def trl_train(job: Job, out: Path) -> Timing:
    return trl_side.time_training(job, model_choice(job, out), read_pairs(job), LEARNING_RATE, out)


# ---- Log-probs ----


def shared_batch(encoder: Encoder, rows: list[list[Pair]]) -> shared_row.Batch:
    groups = []
    for row in rows:
        photo = tokens.encode_photo(encoder, row[0].image)
        turns = []
        for pair in row:
            turns += tokens.encode(encoder, photo, pair.prompt, [pair.chosen, pair.rejected])
        groups.append(turns)
    return shared_row.collate(groups, encoder.max_shared)


@torch.no_grad()
def our_logprobs(job: Job, out: Path) -> Timing:
    """score.py's pass over the data, less CLIP."""
    vlm = load(job, out)
    if job.compile:
        models.compile_layers(vlm.model)
    all_pairs = read_pairs(job)
    rows = batches.group_into_rows(all_pairs)
    prepare = functools.partial(shared_batch, vlm.encoder)

    def work() -> list[float]:
        logp = []
        jobs = batches.chunks(rows, job.micro_batch_size)
        for batch in batches.prefetch(prepare, jobs, job.workers):
            logp += score.response_logprobs(vlm.model, batch).view(-1, 2).tolist()
        logp_of = dict(zip([pair.where for pair in itertools.chain(*rows)], logp))
        return list(itertools.chain(*[logp_of[pair.where] for pair in all_pairs]))

    return time_pass(job, work, len(all_pairs))


class Chat(NamedTuple):
    image: str
    prompt: chat.Prompt
    response: str = ""


def plain_batch(encoder: Encoder, chats: list[Chat]) -> tuple[BatchFeature, list[int]]:
    """Through the processor, padded on the left -> the inputs, and each response's token count."""
    processor = encoder.processor
    end = processor.tokenizer.decode(encoder.end_of_turn)
    photos, texts, lengths = [], [], []
    for image, prompt, response in chats:
        text = processor.apply_chat_template(chat.chat_messages(prompt), add_generation_prompt=True)
        if response:
            text += encoder.response_prefix + response + end
        texts.append(text)
        photos.append([images.load_image(image)[0]])
        lengths.append(len(tokens.encode_response(encoder, response)))
    options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    return processor(images=photos, text=texts, **options), lengths


def plain_loop(job: Job, vlm: VLM, chats: list[Chat], compute: Callable) -> list:
    """The usual loop, with as many data workers as ours has."""
    prepare = functools.partial(plain_batch, vlm.encoder)
    jobs = batches.chunks(chats, job.micro_batch_size)
    results = []
    for batch, lengths in batches.prefetch(prepare, jobs, job.workers):
        results += compute(batch.to(vlm.model.device, vlm.model.dtype), lengths)
    return results


@torch.no_grad()
def plain_logprobs(job: Job, out: Path) -> Timing:
    """A forward pass for each response of each pair."""
    vlm = load(job, out)
    if job.compile:
        models.compile_layers(vlm.model)
    chats = []
    for pair in read_pairs(job):
        chats.append(Chat(pair.image, pair.prompt, pair.chosen))
        chats.append(Chat(pair.image, pair.prompt, pair.rejected))

    def compute(batch: BatchFeature, lengths: list[int]) -> list[float]:
        longest = max(lengths)
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp_min(0)
        options = {"position_ids": positions, "use_cache": False, "logits_to_keep": longest + 1}
        logits = vlm.model(**batch, **options).logits[:, :-1].float()
        logp = logits.log_softmax(-1).gather(2, batch["input_ids"][:, -longest:, None])
        return torch.stack([row[-length:].sum() for row, length in zip(logp, lengths)]).tolist()

    return time_pass(job, lambda: plain_loop(job, vlm, chats, compute), len(chats) // 2)


# ---- Answers ----


def our_answers(job: Job, out: Path) -> Timing:
    """eval.py's pass over the questions."""
    vlm = load(job, out)
    queries = read_queries(job)
    decoding = answering.Decoding(job.micro_batch_size, job.workers, compile=job.compile)
    passes = itertools.count()

    def work() -> list[str]:
        folder = out / f"answers-{next(passes)}"
        with outputs.begin(outputs.Output(folder, "speed", {}, {}, False, "finished")):
            return answering.answer(vlm, queries, folder, decoding)

    return time_pass(job, work, len(queries))


def plain_generate(job: Job, vlm: VLM, batch: Mapping[str, torch.Tensor]) -> list[list[int]]:
    options: dict = {"max_new_tokens": job.max_new_tokens, "do_sample": False}
    if job.temperature:
        options |= {"do_sample": True, "temperature": job.temperature, "top_k": 0, "top_p": 1.0}
    if job.compile:  # with this cache, generate compiles its step on a GPU
        options["cache_implementation"] = "static"
    return vlm.model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :].tolist()


def plain_answers(job: Job, out: Path) -> Timing:
    vlm = load(job, out)
    chats = [Chat(query.image, query.prompt) for query in read_queries(job)]

    def compute(batch: BatchFeature, lengths: list[int]) -> list[str]:
        ids = plain_generate(job, vlm, batch)
        texts = vlm.encoder.processor.batch_decode(ids, skip_special_tokens=True)
        return [text.strip() for text in texts]

    return time_pass(job, lambda: plain_loop(job, vlm, chats, compute), len(chats))


# ---- Descriptions: the photos and their features are at hand, and no answer ends early ----


def encode_for_describing(job: Job, vlm: VLM) -> list[shared_row.Turn]:
    """Also fills the cache of features, unless an earlier run has."""
    turns = []
    for number in range(inputs.DESCRIPTIONS):
        photo = tokens.encode_photo(vlm.encoder, f"{job.folder}/{number}.jpg")
        turns.append(tokens.encode_prompt(vlm.encoder, photo, inputs.DESCRIPTION_PROMPT))
    batch = shared_row.collate([[turn] for turn in turns])
    vlm.model.base_model(**shared_row.model_inputs(vlm.model, batch), use_cache=False)
    return turns


@torch.no_grad()
def our_describe(job: Job, out: Path) -> Timing:
    vlm = load(job, out)
    groups = []
    for number, turn in enumerate(encode_for_describing(job, vlm)):
        groups.append([generate.Request(str(number), turn, job.max_new_tokens, seed=number)])

    def work() -> list[list[int]]:
        answers: dict[str, list[int]] = {}
        settings = job.temperature, job.micro_batch_size, job.compile
        for finished in generate.generate(vlm.model, groups, set(), *settings):
            answers |= finished
        return [answers[request.key] for (request,) in groups]

    return time_pass(job, work, len(groups))


@torch.no_grad()
def plain_describe(job: Job, out: Path) -> Timing:
    vlm = load(job, out)
    vlm.model.generation_config.eos_token_id = None
    # The prompts are equally long, so this batch has no padding.
    turns = encode_for_describing(job, vlm)
    batch = shared_row.collate([[turn] for turn in turns], max_shared=0)

    def work() -> list[list[int]]:
        return plain_generate(job, vlm, shared_row.model_inputs(vlm.model, batch))

    return time_pass(job, work, len(turns))


def peak_megabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, getrusage would also count the parent's memory from before this process began.
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kilobytes) / 2**10


def main() -> None:
    out = Path(sys.argv[1])
    job = Job(**files.read_json(out / "job.json"))
    ours = our_score, our_train, our_logprobs, our_answers, our_describe
    theirs = trl_train, plain_logprobs, plain_answers, plain_describe
    sides = {side.__name__: side for side in ours + theirs}
    timing = sides[job.side](job, out)
    result = {"timing": timing._asdict(), "peak_mb": peak_megabytes()}
    files.write_atomic(out / "result.json", files.json_text(result))


if __name__ == "__main__":
    cli.run(main)
