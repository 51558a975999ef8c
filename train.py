"""Train a LoRA adapter with DA-DPO (Eq. 12) on a file that score.py wrote.

    torchrun --nproc-per-node 8 train.py --data scored.jsonl --out RUN

The defaults are the paper's. Run the same command again to resume. Unlike the authors' code we keep the projector
frozen, so "adapters off" stays the reference; extras/projector.py trains it too.

Shapes: N pairs in the data set, B pairs in a micro-batch, R the LoRA rank. Chosen comes first, rejected second.
"""

import argparse
import copy
import itertools
import json
import math
import os
import random
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import dadpo
import score
from score import InputError, say

ADAPTER = "adapter_model.safetensors"
RUN_FILES = ["adapter_*", "model*.safetensors*", "config.json", "log.jsonl", "checkpoint-*[0-9]", "unfinished-*"]
RUN_FILES += ["held-out-*.json"]
WRITTEN_LAST = ADAPTER, "config.json", "metrics.json"  # by training, full fine-tuning and evaluation
# These may change on a resume: they alter the weights by rounding at most.
FREE = {"out", "data", "images", "overwrite", "workers", "micro_batch_size", "live_reference", "compile"}
FREE |= {"checkpoint_activations", "save_every", "eval_every"}
SCORERS = "model", "clip", "clip_pretrained", "clip_weights", "max_tiles", "max_length"  # must agree among the rows

# ---- LoRA ----


class LoRA(nn.Module):
    """y = W x + (alpha / R) B A x, with W frozen. A and B are float32, or bfloat16 would round their updates away."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.base, self.scale, self.enabled = base, alpha / rank, True
        self.lora_A = nn.Linear(base.in_features, rank, bias=False).to(base.weight.device)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False).to(base.weight.device)
        nn.init.zeros_(self.lora_B.weight)  # so the policy starts as the reference

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return self.base(x)
        tokens = x.flatten(0, -2)  # (tokens, in)
        low = F.linear(tokens, self.lora_A.weight.to(x.dtype))  # (tokens, R)
        # addmm_ adds into the base layer's output, which saves three passes over (tokens, out).
        y = self.base(tokens).addmm_(low, self.lora_B.weight.to(x.dtype).T, alpha=self.scale)
        return y.unflatten(0, x.shape[:-1])


class FullCopy(nn.Module):
    """A float32 copy that trains in a frozen module's place, as PEFT's `modules_to_save` does."""

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base, self.trained, self.enabled = base, copy.deepcopy(base).float().requires_grad_(True), True

    def forward(self, x: Tensor) -> Tensor:
        return self.trained(x.float()).to(x.dtype) if self.enabled else self.base(x)


def inject_lora(model: Any, rank: int, alpha: float, copies: Iterable[str] = ()) -> dict:
    """Wrap the language model's linear layers, and the modules named in `copies`. Returns PEFT's adapter config."""
    decoder = set(model.get_decoder().modules())  # not by name: the vision tower has a q_proj too
    targets = [name for name, module in model.named_modules() if module in decoder and type(module) is nn.Linear]
    for name in targets:
        model.set_submodule(name, LoRA(model.get_submodule(name), rank, alpha))
    for name in (copies := list(copies)):
        model.set_submodule(name, FullCopy(model.get_submodule(name)))
    pattern = "|".join(sorted({re.sub(r"\.\d+\\\.", r".\\d+\\.", re.escape(name)) for name in targets}))
    config = {"peft_type": "LORA", "base_model_name_or_path": model.name_or_path, "r": rank, "lora_alpha": alpha}
    return config | {"lora_dropout": 0.0, "target_modules": pattern, "modules_to_save": copies or None}


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    adapters = [module for module in model.modules() if isinstance(module, LoRA | FullCopy)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    """The trainable tensors, under PEFT's names."""
    named = model.named_parameters()
    return {"base_model.model." + name.replace(".trained.", "."): p for name, p in named if p.requires_grad}


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    score.write_whole(path, [safetensors.torch.save(weights, metadata={"format": "pt"})])


@torch.no_grad()
def load_weights(weights: dict[str, Tensor], path: Path) -> None:
    """Fill `weights` from a file. Any difference is an error: a skipped key would pass for a trained model."""
    stored = safetensors.torch.load_file(path)
    if odd := {(name, w.shape) for name, w in weights.items()} ^ {(name, w.shape) for name, w in stored.items()}:
        raise InputError(f"{path} does not fit this model: {len(odd)} tensors differ, such as {min(odd)[0]}")
    for name, weight in weights.items():
        weight.copy_(stored[name])


def base_hash(model: Any) -> str:
    """Of a sample of the weights under LoRA. Rounded to bfloat16, they are the same whatever --dtype loaded them."""
    layers = [module for module in model.get_decoder().modules() if type(module) is nn.Linear]
    return score.fingerprint(sorted(layer.weight[0, :1024].bfloat16().tolist() for layer in layers))


def load_adapter(model: Any, folder: Path) -> None:
    """Put a saved adapter on the model, unmerged: in bfloat16, merging would round most of it away."""
    config = score.read_json(path := folder / "adapter_config.json")
    # Some of PEFT's variants save the same tensors as plain LoRA, but compute otherwise or alter the base weights.
    keys = "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication"
    variants = [key for key in keys if config.get(key)]
    start = config.get("init_lora_weights", True)
    if start not in (True, False, "gaussian", "orthogonal", "eva", "mica", "nora"):
        variants.append(f"init_lora_weights {start}")
    if variants:
        raise InputError(f"{folder} uses {variants[0]}, and only plain LoRA is supported")
    trained = score.read_settings(folder)
    if trained.get("base_hash") not in (None, base_hash(model)):
        if trained.get("model") == model.name_or_path:
            raise InputError(f"{model.name_or_path} has changed since {folder} was trained on it; give the old --model")
        say(f"note: {model.name_or_path} has other weights than those that {folder} was trained on")
    rank, alpha = score.field(path, config, "r", kind=int), score.field(path, config, "lora_alpha", kind=int | float)
    inject_lora(model, rank, alpha, config.get("modules_to_save") or ())
    load_weights(adapter_weights(model), folder / ADAPTER)


# ---- Data ----


class Example(NamedTuple):
    where: str
    image: str
    prompt: Any
    chosen: str
    rejected: str
    digest: str | None  # what the two stored log-probs were computed from
    logp_chosen: float
    logp_rejected: float
    clip_gap: float
    mllm_gap: float
    beta_hat: float


def read_scored(args: argparse.Namespace) -> tuple[list[Example], dict]:
    """The checked rows, and how they were scored. A number that a row lacks is NaN."""
    examples: list[Example] = []
    faults: list[str] = []
    beside = os.path.dirname(args.data)
    for where, row in score.read_records(args.data):
        scoring = score.scoring_of(row)
        if not (examples or faults):  # the first row sets the rules for the others
            first, first_scoring, own_beta_hat = where, scoring, "beta_hat" in row
        numbers = {key: row[key] if type(row.get(key)) in (int, float) else math.nan for key in Example._fields[6:]}
        try:
            pair = score.read_pair(where, row, str(args.images or scoring.get("images") or beside))
            if args.plain_dpo:
                pass  # it needs no scores
            elif own_beta_hat or "beta_hat" in row:
                if not (own_beta_hat and 0 <= numbers["beta_hat"] < math.inf):
                    raise InputError(f"{where}: 'beta_hat' must be a number of at least 0 on every row, or be on none")
            elif bad := [key for key in ("clip_gap", "mllm_gap") if not math.isfinite(numbers[key])]:
                raise InputError(f"{where}: not scored: '{bad[0]}' is missing or no number; run score.py first")
            elif odd := [key for key in SCORERS if scoring.get(key) != first_scoring.get(key)]:
                raise InputError(f"{where}: scored with another {odd[0]} than {first}, so the gaps do not compare")
            examples.append(Example._make([*pair, row.get("digest"), *numbers.values()]))
        except InputError as error:
            faults.append(str(error))
    score.refuse_rows(faults)
    if not examples:
        raise InputError(f"{args.data}: no pairs")
    return examples, first_scoring


def set_beta_hat(examples: list[Example], plain_dpo: bool) -> None:
    """Eq. 11, over the rows that are trained on."""
    if not plain_dpo and not math.isnan(examples[0].beta_hat):
        return say("beta_hat: the file's own")
    beta_hat = torch.ones(len(examples))
    if not plain_dpo:
        try:
            beta_hat = dadpo.difficulty_weights(torch.tensor([[e.clip_gap, e.mllm_gap] for e in examples]).T)
        except ValueError as error:
            raise InputError(f"{examples[0].where} and on: {error}") from error
    for i, value in enumerate(beta_hat.tolist()):
        examples[i] = examples[i]._replace(beta_hat=value)
    say(f"beta_hat: mean {beta_hat.mean():.3f}, from {beta_hat.min():.3f} to {beta_hat.max():.3f}")


def hold_out(examples: list[Example], share: float | None) -> tuple[list[Example], list[Example]]:
    """(pairs to train on, pairs to hold out), split by image. No seed moves the split, so runs compare."""
    if not share:
        return examples, []
    images = list(dict.fromkeys(example.image for example in examples))
    unseen = set(random.Random(0).sample(images, round(share * len(images))))
    kept, held = [e for e in examples if e.image not in unseen], [e for e in examples if e.image in unseen]
    if len(held) < 4 or not kept:
        raise InputError(f"--hold-out {share} leaves {len(kept)} pairs and holds out {len(held)}; quartiles need 4")
    score.refuse_rows([f"{e.where}: not scored" for e in held if not math.isfinite(e.clip_gap + e.mllm_gap)])
    say(f"holding out {len(held)} pairs on {len(unseen)} images")
    return kept, sorted(held, key=lambda example: example.image)


class MicroBatch(NamedTuple):
    where: list[str]
    batch: score.Batch
    ref_logp: Tensor | None  # (B, 2) as score.py stored them, if they hold for this model and these pairs
    beta_hat: Tensor  # (B,)
    weight: float  # each pair's part in the step's mean loss


def plan_steps(items: list, batch_size: int, epochs: int, seed: int) -> list[list]:
    """The pairs of each optimizer step. They depend on the seed alone, never on the number of ranks."""
    orders = [random.Random(f"{seed} {epoch}").sample(items, len(items)) for epoch in range(epochs)]
    return [order[start : start + batch_size] for order in orders for start in range(0, len(order), batch_size)]


def each_step(steps: list, done: int, prepare: Callable, workers: int) -> Iterator[tuple[int, list, float]]:
    """(step number, its micro-batches, when the last step ended) for the steps after `done`, with a progress bar."""
    start, quiet = time.time(), score.rank_and_world()[0] > 0
    # Not forked: forked workers would share the pairs at first, and end up with a copy of them page by page.
    prepared = score.prefetch(prepare, steps[done:], workers, start="spawn")
    for step, micro_batches in enumerate(tqdm(prepared, total=len(steps), initial=done, disable=quiet), done + 1):
        yield step, micro_batches, start
        start = time.time()


def split_step(items: list, micro_batch_size: int) -> list[tuple[list, float]]:
    """This rank's micro-batches of a step, and their weights. Rows are dealt out by length, so ranks get even work."""
    rank, world = score.rank_and_world()
    rows = score.group_by_image(items)
    # Two ranks take turns as 0, 1, 1, 0, ...: the one that got the longer row gets the shorter one next.
    mine = [row for i, row in enumerate(rows) if i % (2 * world) in (rank, 2 * world - 1 - rank)]
    starts = range(0, math.ceil(len(rows) / world), micro_batch_size)
    parts = [sum(mine[start : start + micro_batch_size], []) for start in starts]
    # Every rank must take part in every exchange of gradients: one with nothing left runs a pair at weight 0.
    return [(part, 1 / len(items)) if part else (rows[-1][:1], 0.0) for part in parts]


def prepare_step(encoder: score.Encoder, described: dict | None, size: int, step: list[Example]) -> list[MicroBatch]:
    micro_batches = []
    for examples, weight in split_step(step, size):
        turns, stored = [], described is not None
        for example, both in zip(examples, score.encode_items(encoder, examples)[0]):
            if isinstance(both, InputError):
                raise InputError(f"{example.where}: {both}")
            turns += both
            stored = stored and example.digest == score.pair_digest(described or {}, *both)
        ref_logp = torch.tensor([[e.logp_chosen, e.logp_rejected] for e in examples], dtype=torch.float32)
        stored = stored and bool(ref_logp.isfinite().all())
        batch, beta_hat = score.collate(turns, encoder.max_shared), torch.tensor([float(e.beta_hat) for e in examples])
        micro_batches.append(
            MicroBatch([e.where for e in examples], batch, ref_logp if stored else None, beta_hat, weight)
        )
    return micro_batches


# ---- One step ----


class Policy(nn.Module):
    """DDP averages gradients only for what runs inside its forward, so that must be the whole way to the log-probs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: score.Batch) -> Tensor:
        return score.response_logprobs(self.model, batch)


@torch.no_grad()
def reference_logprobs(model: Any, micro: MicroBatch) -> Tensor:
    """(B, 2) under the frozen reference, which costs no second model: it is this one with its adapters off."""
    if micro.ref_logp is not None:  # Eqs. 7-8 scored with the reference, so this pass is already paid for
        return micro.ref_logp.to(model.device, non_blocking=True)
    with lora_disabled(model):
        return score.response_logprobs(model, micro.batch).view(-1, 2)


def accumulate(policy: Any, reference: Any, micro_batches: list[MicroBatch], beta: float) -> dict[str, Tensor]:
    """Leave the gradient of the step's mean loss in the weights. Returns this rank's part of the step's means."""
    world, sums = score.rank_and_world()[1], []
    for micro in micro_batches:
        ref_logp = reference_logprobs(reference, micro)  # (B, 2)
        # Ranks exchange gradients once a step. no_sync must cover the forward pass too.
        with policy.no_sync() if isinstance(policy, DDP) and micro is not micro_batches[-1] else nullcontext():
            logp = policy(micro.batch).view(-1, 2)  # (B, 2)
            loss = dadpo.dadpo_loss(logp, ref_logp, micro.beta_hat.to(logp.device, non_blocking=True), beta)  # (B,)
            (loss.sum() * micro.weight * world).backward()  # times world, because the exchange takes a mean
        chosen, rejected = dadpo.rewards(logp.detach(), ref_logp, beta).T  # logged without beta_hat
        margin, live = chosen - rejected, torch.full_like(chosen, micro.ref_logp is None)
        values = [loss.detach(), chosen, rejected, margin, margin.abs(), margin > 0, live]
        sums.append(torch.stack(values).sum(dim=1) * micro.weight)
    names = "loss", "reward_chosen", "reward_rejected", "margin", "margin_size", "accuracy", "live_reference"
    return dict(zip(names, torch.stack(sums).sum(dim=0)))


def warmup_cosine(step: int, steps: int, warmup: float) -> float:
    """The share of the peak learning rate at `step`, counted from 1. No step gets 0, so none is wasted."""
    rising = math.ceil(warmup * steps)
    return step / rising if step <= rising else (1 + math.cos(math.pi * (step - 1 - rising) / (steps - rising))) / 2


def optimizer_step(optimizer: torch.optim.Optimizer, lr: float, max_grad_norm: float, step: list) -> float:
    """Clip, and update unless a gradient is not finite. Returns the gradient's norm."""
    (group,) = optimizer.param_groups
    norm = nn.utils.clip_grad_norm_(group["params"], max_grad_norm).item()  # where the host waits for the device
    if not math.isfinite(norm):
        rows = "\n".join(item.where for item in step)
        raise InputError(f"the loss or its gradient is not finite; stopped before the update. The step held:\n{rows}")
    group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
    return norm


@torch.no_grad()
def held_out_logprobs(policy: Any, reference: Any, held: list[Example], micro_batches: Iterable[MicroBatch]) -> Tensor:
    """(policy and reference, N, 2), gathered from all ranks."""
    found: dict[str, list] = {}
    for micro in micro_batches:
        both = policy(micro.batch).view(-1, 2), reference_logprobs(reference, micro)
        if micro.weight:  # not a filler
            found.update(zip(micro.where, torch.stack(both, dim=1).tolist()))
    if dist.is_initialized():
        dist.all_gather_object(parts := [found] * dist.get_world_size(), found)
        found = {where: values for part in parts for where, values in part.items()}
    return torch.tensor([found[example.where] for example in held]).transpose(0, 1)


def validate(args: argparse.Namespace, step: int, policy: Any, reference: Any, held: list, prepare: Callable) -> None:
    """Section 3: write the held-out pairs' rewards, and their means by quartile under each proxy of difficulty."""
    chunks = [held[i : i + args.batch_size] for i in range(0, len(held), args.batch_size)]
    prepared = score.prefetch(prepare, chunks, args.workers, start="spawn")
    logp, ref_logp = held_out_logprobs(policy, reference, held, itertools.chain.from_iterable(prepared))  # (N, 2) each
    chosen, rejected = dadpo.rewards(logp, ref_logp, args.beta).T
    rewards = {"reward_chosen": chosen, "margin": chosen - rejected}  # the paper does not say which one it plots
    gaps = torch.tensor([[e.clip_gap, e.mllm_gap] for e in held]).T
    fused = dadpo.scorer_accuracy(gaps) @ dadpo.gaussian_normalize(gaps)  # Eq. 11's order among these pairs
    entry: dict = {"step": step, "beta": args.beta, "accuracy": (chosen > rejected).float().mean().item()}
    pairs = {"image": [e.image for e in held], "logp": logp.tolist(), "ref_logp": ref_logp.tolist()}
    for proxy, ease in {"clip": gaps[0], "vlm": gaps[1], "fused": fused}.items():
        pairs[proxy] = (quartile := dadpo.quartiles(ease)).tolist()
        entry[proxy] = {name: dadpo.quartile_means(x, quartile).tolist() for name, x in rewards.items()}
    if score.rank_and_world()[0] == 0:
        score.write_whole(args.out / f"held-out-{step}.json", [json.dumps(entry | {"pairs": pairs}) + "\n"])
    say(f"step {step}  held-out accuracy {entry['accuracy']:.3f}  margin {rewards['margin'].mean():.4g}")


def log_step(args: argparse.Namespace, step: int, means: dict[str, Tensor], **more: float) -> None:
    totals = torch.stack(list(means.values()))
    if dist.is_initialized():
        dist.all_reduce(totals)
    entry = {"step": step} | dict(zip(means, totals.tolist())) | more
    entry["pairs_per_second"] = more["pairs"] / more["seconds"]
    if step == 1 and entry["live_reference"] < 0.999:  # the policy still is the reference, so any margin is an error
        gap = entry["margin_size"] / args.beta
        say(f"the stored reference is {gap:.2g} nats a pair from this model's own log-probs")
        if gap > 5:  # bfloat16's rounding gives about 0.5
            raise InputError("that is more than rounding; run score.py again, or add --live-reference")
    if score.rank_and_world()[0] == 0:
        with open(args.out / "log.jsonl", "a", encoding="utf-8") as log:
            print(json.dumps(entry), file=log)
    if step % 10 == 1:
        say("  ".join(f"{key} {entry[key]:.4g}" for key in ("step", "loss", "margin", "accuracy", "pairs_per_second")))


# ---- Checkpoints ----


def check_folder(folder: Path, outputs: list[str], settings: dict, overwrite: bool) -> tuple[list[Path], dict]:
    """Refuse a folder in which `outputs` came from other settings -> (what matches them, the settings behind it)."""
    found, stored = [path for pattern in outputs for path in folder.glob(pattern)], score.read_settings(folder)
    foreign = stored and not stored.keys() >= settings.keys()  # another command's folder
    left = [name for name in (*WRITTEN_LAST, "log.jsonl") if (folder / name).exists() and folder / name not in found]
    if foreign and left:  # even --overwrite would only take their settings.json away
        raise InputError(f"{folder} holds another command's {left[0]}; choose another --out")
    if (found or foreign) and not overwrite:
        score.check_same_run(folder, stored, settings)
    return found, stored


def claim(folder: Path, outputs: list[str], settings: dict, overwrite: bool, notes: dict) -> None:
    """Check the folder, empty it if told to, and record the settings with the `notes`."""
    found, stored = check_folder(folder, outputs, settings, overwrite)
    versions = {name: version(name) for name in ("torch", "transformers", "safetensors", "pillow")}
    recorded = {"format": 1} | notes | settings | {"versions": versions | {"scripts": score.code_hash()}}
    text, record = json.dumps(recorded, indent=2, default=str) + "\n", folder / "settings.json"
    # A job that has --overwrite in its command, and was interrupted, resumes like any other.
    same = all(stored.get(key) == new for key, new in json.loads(text).items() if key not in FREE)
    interrupted = same and stored.get("overwrite") and not any(path.name in WRITTEN_LAST for path in found)
    score.barrier()
    if score.rank_and_world()[0] == 0 and ((overwrite and not interrupted) or not found):
        record.unlink(missing_ok=True)  # first, so that a half-emptied folder passes for no one's run
        for path in set(found) - {record}:
            (shutil.rmtree if path.is_dir() else os.remove)(path)
        score.write_whole(record, [text])
    score.barrier()


def make_optimizer(weights: dict[str, Tensor], weight_decay: float = 0.0) -> tuple[torch.optim.AdamW, dict]:
    """AdamW and its state by name. The state is made now, not at the first step, so that a checkpoint can fill it."""
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=weight_decay, fused=True)
    state: dict[str, Tensor] = {}
    for name, p in weights.items():
        moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        optimizer.state[p] = moments | {"step": torch.zeros((), device=p.device)}
        state |= {f"{name}.{key}": value for key, value in optimizer.state[p].items()}
    return optimizer, state


def checkpoints(out: Path) -> dict[int, Path]:
    """By step. A copy that a user made under another name is not ours to resume from or to delete."""
    return {int(match[1]): path for path in out.iterdir() if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))}


def save_checkpoint(out: Path, step: int, files: dict[str, dict]) -> None:
    """The folder gets its name only when every rank has written its files, and only then does the last one go."""
    for name, tensors in files.items():
        save_weights(tensors, out / "unfinished-checkpoint" / name)
    score.barrier()
    if score.rank_and_world()[0] == 0:
        older = checkpoints(out).values()
        for path in [*out.glob("adapter_config.json"), out / "settings.json"]:  # so that eval.py can take it
            shutil.copy(path, out / "unfinished-checkpoint")
        (out / "unfinished-checkpoint").rename(out / f"checkpoint-{step}")
        for folder in older:
            shutil.rmtree(folder)
    score.barrier()


def resume(out: Path, files: dict[str, dict]) -> int:
    """Fill the tensors from the newest checkpoint, forget what was logged after it, and return its step (or 0)."""
    step = max(checkpoints(out), default=0)
    if step:
        say(f"resuming after step {step}")
        for name, tensors in files.items():
            load_weights(tensors, out / f"checkpoint-{step}" / name)
    if score.rank_and_world()[0] == 0 and (log := out / "log.jsonl").exists():
        score.write_whole(log, log.read_text("utf-8").splitlines(keepends=True)[:step])
    return step


def finish(out: Path) -> None:
    for folder in checkpoints(out).values():
        shutil.rmtree(folder)
    log = [entry for _, entry in score.read_records(out / "log.jsonl")]
    pairs, seconds = (sum(entry[key] for entry in log) for key in ("pairs", "seconds"))
    live = sum(entry["live_reference"] * entry["pairs"] for entry in log)
    say(f"{len(log)} steps, {pairs} pairs, {pairs / seconds:.2f} a second; the reference ran live for {live:.0f}")
    say(f"loss {log[0]['loss']:.4f} at the first step, {log[-1]['loss']:.4f} at the last\nwrote {out}")


# ---- The run ----


def bounded(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:g} to {high:g}")
        return float(text)

    return number


def train_flags(description: str | None, trains: str = "lora") -> argparse.ArgumentParser:
    parser = score.shared_flags(description, micro_batch_size=4)
    parser.set_defaults(trains=trains)
    add = parser.add_argument
    add("--data", default="scored.jsonl", help="a scored file; it names the default model, images and image settings")
    add("--out", type=Path, default="runs/dadpo", help="the run folder (%(default)s)")
    # The authors' script has 0.1; we follow the paper.
    add("--beta", type=bounded(1e-9, 1e3), default=0.2, help="Eq. 2's temperature (%(default)s)")
    add("--plain-dpo", action="store_true", help="set every beta_hat to 1")
    add("--lr", type=bounded(0, 1), default=2e-6, help="peak learning rate (%(default)s)")
    add("--warmup", type=bounded(0, 1), default=0.03, help="the share of steps before the peak (%(default)s)")
    add("--batch-size", type=score.positive, default=32, help="pairs a step, over all ranks (%(default)s)")
    add("--epochs", type=score.positive, default=1, help="default: %(default)s")
    add("--max-grad-norm", type=bounded(1e-9, math.inf), default=1.0, help="clip at this (%(default)s)")
    if "lora" in trains:
        add("--lora-rank", type=score.positive, default=32, help="default: %(default)s")
        add("--lora-alpha", type=score.positive, default=256, help="default: %(default)s")
    add("--seed", type=int, default=42, help="for the shuffle and LoRA's A (%(default)s)")
    add("--live-reference", action="store_true", help="run the reference even where stored log-probs hold")
    add("--checkpoint-activations", action="store_true", help="far less memory, for a second forward pass")
    add("--compile", action="store_true", help="torch.compile the language model's layers")
    add("--save-every", type=score.positive, default=200, help="steps between checkpoints (%(default)s)")
    add("--hold-out", type=bounded(0, 1), help="the share of images to keep out of training; the paper's is 0.1")
    add("--eval-every", type=score.positive, default=200, help="steps between passes over those (%(default)s)")
    return parser


def set_up(args: argparse.Namespace) -> tuple[Any, list[Example], list[Example], partial]:
    """Check data and run folder, only then load -> (frozen model, pairs, held-out pairs, pairs -> micro-batches)."""
    examples, scoring = read_scored(args)
    examples, held = hold_out(examples, args.hold_out)
    set_beta_hat(examples, args.plain_dpo)
    args.model = args.model or scoring.get("model") or score.DEFAULT_MODEL
    if args.model == scoring.get("model"):  # another model's tiles and tokens are not this one's
        args.max_tiles = args.max_tiles or scoring.get("max_tiles")
        args.max_length = args.max_length or scoring.get("max_length")
    if args.out.resolve() == Path(args.model).resolve():
        raise InputError("--out must not be the model's own folder")
    settings = {key: value for key, value in vars(args).items() if key not in FREE}
    settings["data_hash"] = score.file_hash(args.data)
    check_folder(args.out, RUN_FILES, settings, args.overwrite)

    model, encoder = score.load_model(args, score.start_ranks())
    encoder = score.check_model(model, encoder, examples)
    described = score.describe_model(model, encoder)
    claim(args.out, RUN_FILES, settings | described, args.overwrite, vars(args) | {"base_hash": base_hash(model)})
    changed = [key for key, value in described.items() if scoring.get(key) != value]
    why = "--live-reference" if args.live_reference else changed and f"scored with other {', '.join(changed)}"
    say(f"reference: live ({why})" if why else "reference: stored, but live for a pair whose text or image has changed")
    return model, examples, held, partial(prepare_step, encoder, None if why else described, args.micro_batch_size)


def tune_layers(model: Any, checkpoint_activations: bool, compiled: bool) -> None:
    if checkpoint_activations:  # transformers' own switch does nothing in eval mode
        # Not the last: the backward pass starts with it, and would run it again without score.skip_unread_mlp.
        for layer in model.get_decoder().layers[:-1]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    if compiled:
        score.compile_layers(model)


def fit(args: Any, model: Any, examples: list, held: list, prepare: Callable, copies: Iterable[str] = ()) -> None:
    rank, world = score.rank_and_world()
    if (args.out / ADAPTER).exists():
        return say(f"{args.out} was finished already")
    torch.manual_seed(args.seed)  # the same A on every rank
    config = inject_lora(model, args.lora_rank, args.lora_alpha, copies)
    if rank == 0:
        score.write_whole(args.out / "adapter_config.json", [json.dumps(config, indent=2) + "\n"])
    tune_layers(model, args.checkpoint_activations, args.compile)
    policy = DDP(Policy(model), init_sync=False) if world > 1 else Policy(model)
    weights = adapter_weights(model)
    optimizer, moments = make_optimizer(weights)
    files = {ADAPTER: weights, "optimizer.safetensors": moments}
    steps = plan_steps(examples, args.batch_size, args.epochs, args.seed)
    done = resume(args.out, files)

    for step, micro_batches, start in each_step(steps, done, prepare, args.workers):
        means = accumulate(policy, model, micro_batches, args.beta)
        lr = args.lr * warmup_cosine(step, len(steps), args.warmup)
        norm = optimizer_step(optimizer, lr, args.max_grad_norm, steps[step - 1])
        log_step(args, step, means, lr=lr, grad_norm=norm, pairs=len(steps[step - 1]), seconds=time.time() - start)
        if held and (step % args.eval_every == 0 or step == len(steps)):
            validate(args, step, policy, model, held, prepare)
        if step % args.save_every == 0:
            save_checkpoint(args.out, step, files if rank == 0 else {})

    if rank == 0:
        save_weights(weights, args.out / ADAPTER)
        finish(args.out)


def main(argv: list[str] | None = None) -> None:
    args = train_flags(__doc__).parse_args(argv)
    fit(args, *set_up(args))


if __name__ == "__main__":
    score.run(main)
