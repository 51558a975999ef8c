"""Train a LoRA adapter to answer a black image as people do.

The objective is SFT (Eq. 3) or the Jensen-Shannon loss (Eqs. 4-6). The defaults are Appendix E's.
Run the same command again to resume.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

import train
from extras.blind import black, layout, lineage, losses, people, questions, sheet, targets
from extras.blind.layout import Table
from extras.blind.lineage import Alignment
from extras.blind.losses import BlindModel
from extras.blind.questions import Downloads
from extras.blind.targets import Example, Targets
from vlmkit import (
    adapters,
    batches,
    checkpoints,
    cli,
    features,
    files,
    identity,
    models,
    outputs,
    ranks,
    runs,
    steps,
    tokens,
)
from vlmkit.errors import InputError
from vlmkit.ranks import print0

LOG = "log.jsonl"
SPLIT = "split.json"
METRICS = "metrics.json"
BEST = "best.safetensors"  # in a checkpoint, the weights of the best epoch so far


class Recipe(NamedTuple):
    """The flags that decide what is learnt from given examples. None may change on a resume."""

    objective: str
    lora_rank: int
    lora_alpha: int
    lr: float
    warmup: float
    weight_decay: float
    epochs: int
    batch_size: int
    max_grad_norm: float
    seed: int


def main(args: argparse.Namespace) -> None:
    if not (args.people or args.truth):
        raise InputError("give the answers to train on as --people, or ask for the --truth")
    recipe = Recipe(**{name: vars(args)[name] for name in Recipe._fields})

    # The questions, the answers to learn, and what is set aside.
    downloads = Downloads(args.vqav2, args.mmstar, args.pope)
    items = questions.load(downloads)
    if args.people:
        responses = people.load(args.people, items)
        answered = people.by_question(responses)
        items = [item for item in items if item.id in answered]
    items = questions.sample(items, args.count, args.seed)
    if args.truth:
        item_of = {item.id: item for item in items}
        responses = people.normalise(sheet.true_responses(downloads, items), item_of)
    raters = targets.choose_raters(responses, args.raters, args.rater_count, args.seed)
    parts = targets.split(items, args.test, args.validation, args.seed)
    data = targets.make_targets(parts, responses, raters, args.instruction)

    output = check_output(args.out, recipe, data, args.model, vars(args), args.overwrite)
    choice = models.ModelChoice(
        args.model, dtype=args.dtype, max_tiles=args.max_tiles, max_length=args.max_length
    )
    with black.temporary_file() as path:
        vlm = models.load_vlm(choice, ranks.init(), [path])
        blind = BlindModel(vlm.model, vlm.encoder, tokens.encode_photo(vlm.encoder, path))
    features.cache(vlm.model, vlm.id, None)

    torch.manual_seed(args.seed)
    train.inject_lora(vlm.model, args.lora_rank, args.lora_alpha)  # the language model alone
    if args.checkpoint_activations:
        models.checkpoint_activations(vlm.model)
    weights = adapters.trained_weights(vlm.model)
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=args.weight_decay, fused=True)
    trainable = runs.lora_state(vlm, optimizer, args.lora_rank, args.lora_alpha)

    with outputs.begin(outputs.extend(output, models.settings(vlm), models.notes(vlm))) as plan:
        if plan is outputs.Plan.FINISHED:
            checkpoints.remove(args.out)  # a kill may have left one
            print0(f"{args.out} was finished already; its result is in {METRICS}")
            return
        write_split(args.out, data)
        copies = [outputs.SETTINGS, *runs.write_companions(args.out, vlm, trainable)]
        run = Run(args.out, trainable.state, copies, args.save_every, args.micro_batch_size)
        fit(run, recipe, blind, data, weights, optimizer)

        table = held_out_losses(run, recipe, blind, data)
        outputs.write(args.out, METRICS, files.json_text(layout.as_json([table])))
        outputs.write(args.out, adapters.WEIGHTS, adapters.to_bytes(weights))
        checkpoints.remove(args.out)
    print0(f"{layout.render(table)}\nwrote {args.out}")


# ---- Training ----


class Run(NamedTuple):
    folder: Path
    state: checkpoints.State
    copies: list[str]  # the files that make a checkpoint usable by itself
    save_every: int
    micro_batch_size: int


def fit(
    run: Run,
    recipe: Recipe,
    blind: BlindModel,
    data: Targets,
    weights: dict[str, Tensor],
    optimizer: torch.optim.AdamW,
) -> None:
    """Train, and leave in `weights` those of the epoch with the lowest validation loss."""
    plan = steps.plan(data.examples["train"], recipe.batch_size, recipe.epochs, recipe.seed)
    steps_an_epoch = len(plan) // recipe.epochs
    best = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
    state = run.state | {BEST: best}
    done = checkpoints.resume(run.folder, state)
    checkpoints.cut_log(run.folder, LOG, done)

    for step, batch in enumerate(tqdm(plan[done:], total=len(plan), initial=done), start=done + 1):
        mean_loss = 0.0
        for part in batches.chunks(batch, run.micro_batch_size):
            loss = losses.training_losses(blind, part, recipe.objective).sum() / len(batch)
            loss.backward()
            mean_loss += loss.item()

        grad_norm = nn.utils.clip_grad_norm_(weights.values(), recipe.max_grad_norm).item()
        require_finite(grad_norm, batch)
        lr = recipe.lr * train.warmup_cosine(step, len(plan), recipe.warmup)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()

        entry = {"step": step, "loss": mean_loss, "lr": lr, "grad_norm": grad_norm}
        ends_an_epoch = step % steps_an_epoch == 0
        if ends_an_epoch:
            measured = losses.measure(blind, data.examples["validation"], run.micro_batch_size)
            entry["epoch"] = step // steps_an_epoch
            entry["validation_loss"] = measured[recipe.objective].mean().item()
            print0(f"epoch {entry['epoch']}: validation loss {entry['validation_loss']:.4f}")
        files.append_line(run.folder / LOG, entry)

        if ends_an_epoch and best_epoch(run.folder)["step"] == step:
            copy_tensors(source=weights, target=best)
        if step % run.save_every == 0:
            checkpoints.save(run.folder, step, state, run.copies)
    copy_tensors(source=best, target=weights)


def require_finite(grad_norm: float, batch: list[Example]) -> None:
    if not math.isfinite(grad_norm):
        ids = ", ".join(example.question_id for example in batch)
        cause = "the loss or its gradient is not finite; stopped before the update"
        raise InputError(f"{cause}. The step held {ids}")


@torch.no_grad()
def copy_tensors(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    for name, tensor in source.items():
        target[name].copy_(tensor)


def best_epoch(folder: Path) -> dict:
    """Its entry in the log."""
    epochs = [entry for entry in files.read_appended(folder / LOG) if "epoch" in entry]
    return min(epochs, key=lambda entry: entry["validation_loss"])


def held_out_losses(run: Run, recipe: Recipe, blind: BlindModel, data: Targets) -> Table:
    kept = best_epoch(run.folder)["epoch"]
    notes = [f"Epoch {kept} of {recipe.epochs} was kept, by its validation loss."]

    size = run.micro_batch_size
    validation = losses.before_and_after(blind, "validation", data.examples["validation"], size)
    rows = list(validation.values())
    if validation[recipe.objective]["after"] >= validation[recipe.objective]["before"]:
        notes.append("No epoch had a lower validation loss than the model before training.")

    if data.examples["test"]:
        rows += losses.before_and_after(blind, "test", data.examples["test"], size).values()
    single = sum(len(example.human) == 1 for example in data.examples["test"])
    if single:
        notes.append(f"{single} test question(s) have one distinct answer, so their JS loss is 0.")
    return Table("held_out", "Held-out loss in nats a question", rows, notes, digits=4)


# ---- The run's folder ----


def check_output(
    folder: Path, recipe: Recipe, data: Targets, model: str, flags: dict, overwrite: bool
) -> outputs.Output:
    """Refuse what can be refused before the model is loaded."""
    has_a_choice = any(len(example.human) > 1 for example in data.examples["train"])
    if recipe.objective == "js" and not has_a_choice:
        cause = "every question has one distinct answer, where the JS loss is 0"
        raise InputError(f"{cause}; add raters, or use sft")
    if folder.resolve() == Path(model).resolve():
        raise InputError("--out must not be the model's own folder")

    # A report leaves out all that this run sees, and all that its model saw before.
    own = Alignment(recipe.objective, data.raters, data.seen, model)
    earlier = lineage.of_model(model, adapter=None)
    alignment = lineage.combine([own, earlier] if earlier else [own])

    settings = recipe._asdict() | {"data_hash": identity.fingerprint(data.examples)}
    notes = flags | lineage.to_record(alignment)
    other_files = [LOG, SPLIT, METRICS, adapters.CONFIG]
    output = outputs.Output(
        folder, "blind align", settings, notes, overwrite, adapters.WEIGHTS, other_files
    )
    outputs.check(output)
    return output


def write_split(folder: Path, data: Targets) -> None:
    ids = {}
    for part, examples in data.examples.items():
        ids[part] = [example.question_id for example in examples]
    outputs.write(folder, SPLIT, files.json_text(ids))


def add_flags(parser: argparse.ArgumentParser) -> None:
    questions.add_flags(parser)
    add = parser.add_argument
    add("--objective", choices=losses.OBJECTIVES, required=True)
    add("--out", type=Path, required=True, help="the run folder")
    add("--overwrite", action="store_true", help="replace what this command wrote at --out before")

    group = parser.add_argument_group("the questions and their answers")
    add = group.add_argument
    add("--people", type=Path, help="the folder that the people command wrote")
    add("--instruction", default=black.INSTRUCTION, help="what follows the prompt; '' for nothing")
    add("--count", type=cli.positive, help="use a sample of this many questions a benchmark")
    add("--test", type=cli.bounded(0, 0.9), default=0.2, help="the share of questions set aside")
    add("--validation", type=cli.bounded(0.01, 0.9), default=0.2, help="the share of the others")
    add = group.add_mutually_exclusive_group().add_argument
    add("--raters", nargs="+", metavar="NAME", help="train on these raters' answers")
    add("--rater-count", type=cli.positive, help="or on so many; default: three quarters")
    add("--truth", action="store_true", help="the control: the true answers to the same questions")

    add = parser.add_argument_group("training").add_argument
    add("--lora-rank", type=cli.positive, default=32, help="the width between lora_A and lora_B")
    add("--lora-alpha", type=cli.positive, default=64, help="the update's scale times its rank")
    add("--lr", type=cli.bounded(0, 1), default=2e-5, help="the peak learning rate")
    add("--warmup", type=cli.bounded(0, 1), default=0.05, help="the share of steps before the peak")
    add("--weight-decay", type=cli.bounded(0, 10), default=0.1, help="AdamW's")
    add("--epochs", type=cli.positive, default=5, help="the best of them is kept")
    # The paper gives neither a batch size nor a clipping norm.
    add("--batch-size", type=cli.positive, default=8, help="questions a step")
    add("--max-grad-norm", type=cli.bounded(1e-9, math.inf), default=1.0, help="clip at this")
    add("--seed", type=int, default=42, help="for the split, the raters, the shuffle and lora_A")
    add("--save-every", type=cli.positive, default=50, help="steps between checkpoints")

    # Not cli.add_model_flags: there are no photos here, for a folder, a cache or data workers.
    add = parser.add_argument_group("the model").add_argument
    add("--model", type=cli.model_name, default=models.DEFAULT_MODEL, help="a hub name or a folder")
    add("--max-tiles", type=cli.positive, help="the most tiles an image is cut into")
    add("--max-length", type=cli.positive, help="the most tokens in image, prompt and answer")
    add("--dtype", choices=["float32", "bfloat16"], help="default: what suits the device")
    add("--micro-batch-size", type=cli.positive, default=8, help="questions a forward pass")
    add("--checkpoint-activations", action="store_true", help="far less memory, a second forward")
