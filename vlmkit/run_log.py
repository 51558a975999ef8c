"""What a run records as it goes: a line a step, the held-out rewards, and TensorBoard's copy.

Shapes: B pairs in a micro-batch, N held-out pairs. Chosen comes first, rejected second.
"""

import json
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import dadpo
from vlmkit import files, outputs, ranks
from vlmkit.errors import InputError
from vlmkit.ranks import print0
from vlmkit.steps import MicroBatch, Step
from vlmkit.training_data import Example

if TYPE_CHECKING:  # not `lazy`, since a NamedTuple imports its fields' types at once
    from torch.utils.tensorboard import SummaryWriter

LOG = "log.jsonl"
PHOTOS = "photos.jsonl"
TENSORBOARD = "tensorboard"
PRINTED = ("step", "loss", "margin", "accuracy", "pairs_per_second")
MAX_REFERENCE_ERROR = 5  # nats a pair; bfloat16's rounding gives about 0.5


class Log(NamedTuple):
    folder: Path
    beta: float
    board: SummaryWriter | None


class Result(NamedTuple):
    """What a micro-batch gave."""

    pair_numbers: list[int]
    is_filler: bool
    ran_reference: bool
    logp: Tensor  # (B, 2)
    ref_logp: Tensor  # (B, 2)
    loss: Tensor  # (B,)


def result(micro: MicroBatch, logp: Tensor, ref_logp: Tensor, loss: Tensor) -> Result:
    """It keeps neither the pixels nor the graph alive."""
    ran_reference = micro.stored_ref_logp is None
    return Result(
        micro.pair_numbers,
        micro.is_filler,
        ran_reference,
        logp.detach(),
        ref_logp,
        loss.detach(),
    )


def print_beta_hat(beta_hat: Tensor, from_file: bool) -> None:
    source = "the file's own, " if from_file else ""
    spread = f"from {beta_hat.min():.3f} to {beta_hat.max():.3f}"
    print0(f"beta_hat: {source}mean {beta_hat.mean():.3f}, {spread}")


# ---- Training steps ----


def step_means(results: list[Result], pairs: int, beta: float) -> dict[str, float]:
    """Means over the step's pairs on all ranks. Rewards are Eq. 2's, without beta_hat."""
    sums = []
    for part in results:
        chosen, rejected = dadpo.rewards(part.logp, part.ref_logp, beta).T  # (B,) each
        margin = chosen - rejected
        by_pair = {
            "loss": part.loss,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            "margin": margin,
            "margin_size": margin.abs(),
            "accuracy": margin > 0,
            "logp_chosen": part.logp[:, 0],
            "logp_rejected": part.logp[:, 1],
            "live_reference": torch.full_like(margin, part.ran_reference),
        }
        total = torch.stack(list(by_pair.values())).sum(dim=1)
        sums.append(torch.zeros_like(total) if part.is_filler else total)
    means = torch.stack(sums).sum(dim=0) / pairs
    if dist.is_initialized():
        dist.all_reduce(means)
    return dict(zip(by_pair, means.tolist()))


def check_stored_reference(means: dict[str, float], beta: float) -> None:
    """At the first step the policy still is the reference, so any margin is an error."""
    error = means["margin_size"] / beta
    print0(f"the stored reference is {error:.2g} nats a pair from this model's own log-probs")
    if error > MAX_REFERENCE_ERROR:
        raise InputError("that is more than rounding; run score.py again, or add --live-reference")


def log_step(log: Log, step: Step, results: list[Result], lr: float, grad_norm: float) -> None:
    pairs = len(step.examples)
    means = step_means(results, pairs, log.beta)
    if step.number == 1 and means["live_reference"] < 0.999:
        check_stored_reference(means, log.beta)
    if ranks.rank() > 0:
        return
    seconds = time.time() - step.start_time
    entry = {"step": step.number, **means, "lr": lr, "grad_norm": grad_norm}
    entry |= {"pairs": pairs, "seconds": seconds, "pairs_per_second": pairs / seconds}
    if step.photos:
        files.append_line(log.folder / PHOTOS, {"step": step.number, "photos": step.photos})
    files.append_line(log.folder / LOG, entry)
    show_on_board(log.board, "train", entry)
    if step.number % 10 == 1:
        print0("  ".join(f"{key} {entry[key]:.4g}" for key in PRINTED))


# ---- Held-out pairs ----


def by_difficulty(gaps: Tensor) -> dict[str, Tensor]:
    """Gaps (2, N) -> each pair's quartile (N,) under each proxy of difficulty in Section 3."""
    fused = dadpo.scorer_accuracy(gaps) @ dadpo.gaussian_normalize(gaps)  # ranks as Eq. 11 does
    proxies = {"clip": gaps[0], "vlm": gaps[1], "fused": fused}
    return {proxy: dadpo.quartiles(ease) for proxy, ease in proxies.items()}


def log_held_out(log: Log, step: int, examples: list[Example], results: list[Result]) -> None:
    own: dict[int, tuple] = {}
    for part in results:
        if not part.is_filler:
            values = zip(part.logp.tolist(), part.ref_logp.tolist(), part.loss.tolist())
            own.update(zip(part.pair_numbers, values))
    by_number = {}
    for of_one_rank in ranks.gather(own):
        by_number.update(of_one_rank)
    if ranks.rank() > 0:
        return

    in_order = [by_number[example.number] for example in examples]
    logp, ref_logp, loss = map(torch.tensor, zip(*in_order))  # (N, 2), (N, 2), (N,)
    chosen, rejected = dadpo.rewards(logp, ref_logp, log.beta).T
    margin = chosen - rejected
    entry: dict = {
        "step": step,
        "beta": log.beta,
        "loss": loss.mean().item(),
        "accuracy": (margin > 0).float().mean().item(),
        "logp_chosen": logp[:, 0].mean().item(),
        "logp_rejected": logp[:, 1].mean().item(),
    }
    images = [example.image for example in examples]
    pairs = {"image": images, "logp": logp.tolist(), "ref_logp": ref_logp.tolist()}
    gaps = [example.gaps for example in examples]
    if len(gaps) >= 4 and None not in gaps:
        for proxy, quartile in by_difficulty(torch.tensor(gaps).T).items():
            pairs[proxy] = quartile.tolist()
            entry[proxy] = {  # the paper does not say which of the two it plots
                "reward_chosen": dadpo.quartile_means(chosen, quartile).tolist(),
                "margin": dadpo.quartile_means(margin, quartile).tolist(),
            }
    outputs.write(log.folder, f"held-out-{step}.json", json.dumps(entry | {"pairs": pairs}) + "\n")
    show_on_board(log.board, "held_out", entry)
    figures = f"loss {entry['loss']:.4f}  accuracy {entry['accuracy']:.3f}"
    print0(f"step {step}  held-out {figures}  margin {margin.mean():.4g}")


def held_out_files(folder: Path) -> dict[int, str]:
    by_step = {}
    for name in outputs.owned(folder):
        match = re.fullmatch(r"held-out-(\d+)\.json", name)
        if match:
            by_step[int(match[1])] = name
    return dict(sorted(by_step.items()))


# ---- TensorBoard ----


def require_tensorboard() -> type[SummaryWriter]:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs its library: pip install tensorboard") from error
    return SummaryWriter


def show_on_board(board: SummaryWriter | None, section: str, entry: dict) -> None:
    if board is None:
        return
    for key, value in entry.items():
        if key not in ("step", "beta") and files.is_number(value):
            board.add_scalar(f"{section}/{key}", value, entry["step"])
    board.flush()


def open_board(folder: Path) -> SummaryWriter:
    """One event file that holds the whole run: a resumed run writes its past again."""
    earlier = [name for name in outputs.owned(folder) if name.startswith(f"{TENSORBOARD}/")]
    outputs.remove(folder, earlier)
    others = set(folder.glob(f"{TENSORBOARD}/*"))
    board = require_tensorboard()(str(folder / TENSORBOARD))
    ours = set(folder.glob(f"{TENSORBOARD}/*")) - others  # the library chooses the name
    names = [path.relative_to(folder).as_posix() for path in ours]
    outputs.record_owned(folder, [*outputs.listed(folder), *names])

    for entry in files.read_appended(folder / LOG):
        show_on_board(board, "train", entry)
    for name in held_out_files(folder).values():
        show_on_board(board, "held_out", files.read_json(folder / name))
    return board


# ---- The run's last lines ----


def print_summary(folder: Path, kept_steps: list[int]) -> None:
    entries = list(files.read_appended(folder / LOG))
    pairs = sum(entry["pairs"] for entry in entries)
    seconds = sum(entry["seconds"] for entry in entries)
    live = sum(entry["live_reference"] * entry["pairs"] for entry in entries)
    speed = f"{len(entries)} steps, {pairs} pairs, {pairs / seconds:.2f} a second"
    print0(f"{speed}; the reference ran live for {live:.0f}")
    first, last = entries[0]["loss"], entries[-1]["loss"]
    print0(f"loss {first:.4f} at the first step, {last:.4f} at the last")

    adapters = {step: folder / f"checkpoint-{step}" for step in kept_steps}
    adapters[len(entries)] = folder
    candidates = []
    for step, name in held_out_files(folder).items():
        entry = files.read_json(folder / name)
        if step in adapters and "loss" in entry:
            candidates.append((entry["loss"], step))
    if kept_steps and candidates:
        loss, step = min(candidates)
        print0(f"best by held-out loss: {adapters[step]}, with {loss:.4f} after step {step}")
    elif kept_steps:
        print0(f"kept {len(kept_steps)} checkpoint(s); with --hold-out the best one is named")
    print0(f"wrote {folder}")
