"""Train a LoRA adapter to answer a black image as people do: SFT (Eq. 3) or the Jensen-Shannon loss (Eqs. 4-6).

The defaults are Appendix E's. Run the same command again to resume.

Shapes: Q questions in a micro-batch, K answers to one of them. All their answers are branches of one row.
"""

import argparse
import json
import math
import random
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import eval as evaluation
import score
import train
from extras.blind import black, equations, people, questions, sheet, tables
from extras.blind.questions import Item
from extras.blind.sheet import Response
from score import InputError, say

FILES = [*train.RUN_FILES, "split.json", "metrics.json"]
# These may change on a resume: they are paths, or alter the result by rounding at most.
FREE = "out overwrite vqav2 mmstar pope people images workers micro_batch_size checkpoint_activations save_every"


class Example(NamedTuple):
    where: str
    prompt: str
    human: dict[str, float]  # H of Eq. 2, the representative answer first


def flags() -> argparse.ArgumentParser:
    parser = score.shared_flags(None, micro_batch_size=8)
    parser.set_defaults(model=score.DEFAULT_MODEL)
    questions.flags(parser)
    add, raters = parser.add_argument, parser.add_mutually_exclusive_group()
    add("--people", type=Path, help="the folder that the people command wrote")
    raters.add_argument("--raters", nargs="+", metavar="NAME", help="train on these raters' answers")
    raters.add_argument("--rater-count", type=score.positive, help="or on so many, seeded (three quarters of them)")
    raters.add_argument("--truth", action="store_true", help="the control: the true answers to the same questions")
    add("--objective", choices=["sft", "js"], required=True)
    add("--instruction", default=black.INSTRUCTION, help="what follows the prompt; '' for nothing")
    add("--count", type=score.positive, help="use a seeded sample of this many questions a benchmark")
    add("--test", type=train.bounded(0, 0.9), default=0.2, help="the share of questions set aside (%(default)s)")
    add(
        "--validation", type=train.bounded(0.01, 0.9), default=0.2, help="of the others, to pick an epoch (%(default)s)"
    )
    add("--lora-rank", type=score.positive, default=32, help="default: %(default)s")
    add("--lora-alpha", type=score.positive, default=64, help="default: %(default)s")
    add("--lr", type=train.bounded(0, 1), default=2e-5, help="peak learning rate (%(default)s)")
    add("--warmup", type=train.bounded(0, 1), default=0.05, help="the share of steps before the peak (%(default)s)")
    add("--weight-decay", type=train.bounded(0, 10), default=0.1, help="default: %(default)s")
    add("--epochs", type=score.positive, default=5, help="the best of them is kept (%(default)s)")
    # The paper gives neither a batch size nor a clipping norm.
    add("--batch-size", type=score.positive, default=8, help="questions a step (%(default)s)")
    add("--max-grad-norm", type=train.bounded(1e-9, math.inf), default=1.0, help="clip at this (%(default)s)")
    add("--seed", type=int, default=42, help="for the split, the raters, the shuffle and LoRA's A (%(default)s)")
    add("--checkpoint-activations", action="store_true", help="far less memory, for a second forward pass")
    add("--save-every", type=score.positive, default=50, help="steps between checkpoints (%(default)s)")
    add("--out", type=Path, required=True, help="the run folder")
    return parser


# ---- Who and what is trained on ----


def split(items: list[Item], test: float, validation: float, seed: int) -> dict[str, list[Item]]:
    """By wording. The paper has no test part, but validation picks the checkpoint, so it cannot also judge it."""
    wordings = sorted({questions.wording(item) for item in items})
    random.Random(seed).shuffle(wordings)
    tested = math.ceil(round(test * len(wordings), 6))
    checked = math.ceil(round(validation * (len(wordings) - tested), 6))
    if tested + checked >= len(wordings):
        raise InputError(f"{len(wordings)} distinct question(s) leave none to train on, after --test and --validation")
    part = dict(zip(wordings, ["test"] * tested + ["validation"] * checked + ["train"] * len(wordings)))
    return {name: [i for i in items if part[questions.wording(i)] == name] for name in ("train", "validation", "test")}


def choose_raters(args: argparse.Namespace, responses: list[Response]) -> list[str]:
    """By default three quarters, as the paper takes 15 of 20. With one seed, a smaller count is part of a larger."""
    everyone = sorted({response.rater for response in responses if response.rater})
    named = {sheet.tidy(name).lower() for name in args.raters or ()}
    if unknown := sorted(named - set(everyone)):
        raise InputError(f"{args.people} has no rater {unknown[0]}; it has {', '.join(everyone) or 'none'}")
    if (args.rater_count or 0) > len(everyone):
        raise InputError(f"--rater-count is {args.rater_count}, but {args.people} has {len(everyone)} raters")
    random.Random(args.seed).shuffle(everyone)
    return sorted(named or everyone[: args.rater_count or max(1, len(everyone) * 3 // 4)])


def make_examples(items: list[Item], responses: list[Response], instruction: str) -> list[Example]:
    """One for each question that has a response."""
    human, examples = people.distributions(responses), []
    for item in (item for item in items if item.id in human):
        # Options that nobody chose get weight 0. Without them a true label would be K = 1, where JS learns nothing.
        options = {"mmstar": "ABCD", "pope": ("yes", "no")}.get(item.benchmark, ())
        weights = human[item.id] | {option: 0.0 for option in options if option not in human[item.id]}
        examples.append(Example(item.id, black.instructed(item.prompt, instruction), weights))
    return examples


def read_data(args: argparse.Namespace) -> tuple[dict[str, list[Example]], dict]:
    """(the examples of each part, what a report must know in order to leave out all that training saw)."""
    if not (args.people or args.truth):
        raise InputError("give the answers to train on as --people, or ask for the --truth")
    items = questions.load(args)
    if args.people:
        responses = people.load(args.people, items)
        answered = {response.question_id for response in responses}
        items = [item for item in items if item.id in answered]
    items = questions.sample(items, args.count, args.seed)
    if args.truth:
        responses = people.normalise(sheet.true_responses(args, items), {item.id: item for item in items})
    raters, parts = choose_raters(args, responses), split(items, args.test, args.validation, args.seed)
    seen = [r for r in responses if r.rater in raters or not raters]
    unseen = [r for r in responses if r.rater and r.rater not in raters]
    sources = {"train": seen, "validation": seen, "test": unseen or seen}
    examples = {name: make_examples(parts[name], sources[name], args.instruction) for name in parts}
    for name, part in parts.items():
        skipped = len(part) - len(examples[name])
        say(f"{name}: {len(examples[name])} questions" + f"; its raters skipped {skipped} more" * bool(skipped))
    if not (examples["train"] and examples["validation"]):
        raise InputError("the chosen raters answered no question of the training or the validation part")
    if args.objective == "js" and all(len(example.human) == 1 for example in examples["train"]):
        raise InputError("every question has one distinct answer, where the JS loss is 0; add raters, or use sft")
    others = sorted({str(response.rater) for response in unseen})
    if raters:
        say(f"trains on {', '.join(raters)}; tests on {', '.join(others) or 'the same raters, as none is left'}")
    else:
        say("trains and tests on the true answers; VQAv2's are by people who saw the image")
    wordings = sorted({questions.wording(item) for item in parts["train"] + parts["validation"]})
    return examples, {"objective": args.objective, "raters": raters, "test_raters": others, "seen": wordings}


# ---- The losses of a list of examples ----


def answer_logprobs(
    model: Any, encoder: score.Encoder, image: tuple[str, dict], part: list[Example]
) -> tuple[Tensor, ...]:
    """Q tensors (K,): the l_j of Eq. 4. The end-of-turn token counts, or 'red' would include 'red and white'."""
    turns = []
    for example in part:
        try:
            turns += (own := score.encode(encoder, *image, example.prompt, list(example.human)))
            if any(turn.response[-1] != encoder.end_of_turn for turn in own):
                raise InputError(f"an answer does not fit into {encoder.max_length} tokens; raise --max-length")
        except InputError as error:
            raise InputError(f"{example.where}: {error}") from error
    logp = score.response_logprobs(model, score.collate(turns, encoder.max_shared))
    return logp.split([len(example.human) for example in part])


def losses(logprobs: Callable, part: list[Example], objective: str) -> Tensor:
    """(Q,)"""
    if objective == "sft":  # the other answers play no part, so they get no branch
        part = [example._replace(human={next(iter(example.human)): 1.0}) for example in part]
        return torch.stack([equations.sft_loss(logp) for logp in logprobs(part)])
    return torch.stack([equations.js_loss(logp, weights(e, logp)) for e, logp in zip(part, logprobs(part))])


def weights(example: Example, logp: Tensor) -> Tensor:
    return torch.tensor(list(example.human.values()), dtype=torch.float64, device=logp.device)


def chunks(examples: list[Example], size: int) -> list[list[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


@torch.no_grad()
def measure(logprobs: Callable, examples: list[Example], size: int) -> dict[str, Tensor]:
    """Both losses of each example, whichever is trained."""
    logps = [logp for part in tqdm(chunks(examples, size), "measuring", leave=False) for logp in logprobs(part)]
    js = [equations.js_loss(logp, weights(example, logp)) for example, logp in zip(examples, logps)]
    return {"js": torch.stack(js).cpu(), "sft": torch.stack([equations.sft_loss(logp) for logp in logps]).cpu()}


# ---- The run ----


def validations(out: Path) -> list[dict]:
    """The log's entries that end an epoch, best first."""
    entries = [entry for _, entry in score.read_records(out / "log.jsonl") if "validation_loss" in entry]
    return sorted(entries, key=lambda entry: entry["validation_loss"])


def fit(args: argparse.Namespace, trained: dict[str, Tensor], logprobs: Callable, examples: dict) -> None:
    """Train, and leave the weights of the epoch with the lowest validation loss in `trained`."""
    optimizer, moments = train.make_optimizer(trained, args.weight_decay)
    best = {name: weight.detach().to("cpu", copy=True) for name, weight in trained.items()}
    files = {train.ADAPTER: trained, "optimizer.safetensors": moments, "best.safetensors": best}
    steps = train.plan_steps(examples["train"], args.batch_size, args.epochs, args.seed)
    done, per_epoch = train.resume(args.out, files), len(steps) // args.epochs

    for step, batch in enumerate(tqdm(steps[done:], total=len(steps), initial=done), done + 1):
        total = 0.0
        for part in chunks(batch, args.micro_batch_size):
            loss = losses(logprobs, part, args.objective).sum() / len(batch)
            loss.backward()
            total += loss.item()
        lr = args.lr * train.warmup_cosine(step, len(steps), args.warmup)
        norm = train.optimizer_step(optimizer, lr, args.max_grad_norm, batch)
        entry = {"step": step, "loss": total, "lr": lr, "grad_norm": norm}
        if step % per_epoch == 0:
            measured = measure(logprobs, examples["validation"], args.micro_batch_size)[args.objective].mean().item()
            entry |= {"epoch": step // per_epoch, "validation_loss": measured}
            say(f"epoch {step // per_epoch}: validation loss {measured:.4f}")
        with open(args.out / "log.jsonl", "a", encoding="utf-8") as log:
            print(json.dumps(entry), file=log)
        if step % per_epoch == 0 and validations(args.out)[0]["step"] == step:
            for name, weight in trained.items():
                best[name].copy_(weight.detach())
        if step % args.save_every == 0:
            train.save_checkpoint(args.out, step, files)
    for name, weight in trained.items():
        weight.detach().copy_(best[name])


def before_and_after(args: argparse.Namespace, model: Any, logprobs: Callable, examples: dict) -> tables.Table:
    rows = []
    for name in (name for name in ("validation", "test") if examples[name]):
        after = measure(logprobs, examples[name], args.micro_batch_size)
        with train.lora_disabled(model):
            before = measure(logprobs, examples[name], args.micro_batch_size)
        for loss in "js", "sft":
            row: dict = {"part": name, "questions": len(examples[name]), "loss": loss}
            row |= {"before": before[loss].mean().item(), "after": after[loss].mean().item()}
            change = (after[loss] - before[loss]).numpy()
            rows.append(row | {"change": tables.paired(change, [example.prompt for example in examples[name]])})
    single = sum(len(example.human) == 1 for example in examples["test"])
    notes = [f"Epoch {validations(args.out)[0]['epoch']} of {args.epochs} was kept, by its validation loss."]
    if any(row["after"] >= row["before"] for row in rows[:2] if row["loss"] == args.objective):
        notes.append("No epoch had a lower validation loss than the model before training.")
    notes += [f"{single} test question(s) have one distinct answer, so their divergence is always 0."] * bool(single)
    return tables.Table("held_out", "Held-out loss in nats a question", rows, notes, digits=4)


def main(args: argparse.Namespace) -> None:
    if args.out.resolve() == Path(args.model).resolve():
        raise InputError("--out must not be the model's own folder")
    if args.images:
        raise InputError("alignment sees the black image only, so leave out --images")
    examples, alignment = read_data(args)
    settings = {key: value for key, value in vars(args).items() if key not in FREE.split()}
    settings["data_hash"] = score.fingerprint(examples)
    train.check_folder(args.out, FILES, settings, args.overwrite)
    if (args.out / train.ADAPTER).exists() and not args.overwrite:
        return say(f"{args.out} was finished already; its result is in metrics.json")

    args.out.mkdir(parents=True, exist_ok=True)
    path = black.write_image(args.out)
    model, encoder = score.load_model(args, score.start_ranks())
    settings |= score.describe_model(model, encoder)
    notes = {"alignment": alignment, "base_hash": train.base_hash(model)}
    train.claim(args.out, FILES, settings, args.overwrite, vars(args) | notes)
    ids = {name: [example.where for example in part] for name, part in examples.items()}
    score.write_whole(args.out / "split.json", [json.dumps(ids) + "\n"])
    with black.encoded_once(model):
        encoder = score.check_model(model, encoder, [evaluation.Query("the black image", path, "", 1)])
        image, digest = score.load_image(path)
        logprobs = partial(answer_logprobs, model, encoder, (digest, score.encode_image(encoder, image)))
        torch.manual_seed(args.seed)
        config = train.inject_lora(model, args.lora_rank, args.lora_alpha)  # the language model alone
        score.write_whole(args.out / "adapter_config.json", [json.dumps(config, indent=2) + "\n"])
        train.tune_layers(model, args.checkpoint_activations, False)
        fit(args, train.adapter_weights(model), logprobs, examples)
        table = before_and_after(args, model, logprobs, examples)

    score.write_whole(args.out / "metrics.json", [json.dumps(tables.as_json([table]), indent=2) + "\n"])
    train.save_weights(train.adapter_weights(model), args.out / train.ADAPTER)  # last: it marks the run as finished
    for folder in train.checkpoints(args.out).values():
        shutil.rmtree(folder)
    say(f"{tables.render(table)}\nwrote {args.out}")
