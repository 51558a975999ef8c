"""Saving and restoring a run's tensors, in a folder that `outputs.begin` holds."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from vlmkit import adapters, files, outputs, ranks
from vlmkit.errors import InputError

OPTIMIZER = "optimizer.safetensors"

State = dict[str, dict[str, Tensor]]  # by file name, the live tensors that a resumed run needs


def optimizer_state(optimizer: torch.optim.AdamW, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make AdamW's state now, and not at its first step, so that a checkpoint can fill it."""
    named = {}
    for name, weight in weights.items():
        optimizer.state[weight] = {
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
            "step": torch.zeros((), device=weight.device),
        }
        for key, value in optimizer.state[weight].items():
            named[f"{name}.{key}"] = value
    return named


def by_step(names: list[str]) -> dict[int, list[str]]:
    """Those of a run's files that belong to a checkpoint."""
    grouped: dict[int, list[str]] = {}
    for name in names:
        match = re.match(r"checkpoint-(\d+)/", name)
        if match:
            grouped.setdefault(int(match[1]), []).append(name)
    return grouped


def saved_files(folder: Path) -> dict[int, list[str]]:
    """Our checkpoints' files, by step. A copy that the user made is not among them."""
    return by_step(outputs.owned(folder))


def save(folder: Path, step: int, state: State, copies: Sequence[str], keep: bool = False) -> None:
    """All ranks call this, each with its own files, if any. `copies` come from the run's folder.

    Older checkpoints go only when this one is whole. With `keep`, their adapters stay.
    """
    if ranks.rank() == 0:
        outputs.stage(folder)
    ranks.barrier()
    for name, tensors in state.items():
        files.write_atomic(folder / outputs.STAGING / name, adapters.to_bytes(tensors))
    ranks.barrier()
    if ranks.rank() == 0:
        for name in copies:
            shutil.copy(folder / name, folder / outputs.STAGING)
        outputs.publish(folder, f"checkpoint-{step}", last=adapters.WEIGHTS)
        remove(folder, keep, except_step=step)
    ranks.barrier()


def is_for_resuming(name: str) -> bool:
    return name.endswith(".safetensors") and not name.endswith(adapters.WEIGHTS)


def remove(folder: Path, keep: bool = False, except_step: int | None = None) -> None:
    """With `keep`, remove only the tensors that are for resuming.

    A checkpoint without such tensors was kept on purpose, so it stays whatever `keep` is now.
    """
    unwanted = []
    for step, names in by_step(outputs.listed(folder)).items():
        for_resuming = [name for name in names if is_for_resuming(name)]
        if for_resuming and step != except_step:
            unwanted += for_resuming if keep else names
    outputs.remove(folder, unwanted)


@torch.no_grad()
def load(tensors: dict[str, Tensor], path: Path) -> None:
    """Fill the tensors. Any difference is an error: a skipped one would pass for trained."""
    stored = safetensors.torch.load_file(path)
    expected = {(name, tensor.shape) for name, tensor in tensors.items()}
    found = {(name, tensor.shape) for name, tensor in stored.items()}
    differing = expected ^ found
    if differing:
        cause = f"{len(differing)} tensors differ, such as {min(differing)[0]}"
        raise InputError(f"{path} does not fit this model: {cause}")
    for name, tensor in tensors.items():
        tensor.copy_(stored[name])


def resume(folder: Path, state: State) -> int:
    """Fill the state from the newest checkpoint that is whole. Returns its step, or 0."""
    present = set(outputs.owned(folder))
    whole = set()
    for step, names in by_step(outputs.listed(folder)).items():
        to_load = [f"checkpoint-{step}/{name}" for name in state]
        # `save` moves the adapter into place last. On top of an earlier one, it is not in `state`.
        written_last = [name for name in names if name.endswith(adapters.WEIGHTS)]
        if present.issuperset(to_load + written_last):
            whole.add(step)
    step = max(set.intersection(*ranks.gather(whole)), default=0)
    if step:
        ranks.print0(f"resuming after step {step}")
        for name, tensors in state.items():
            load(tensors, folder / f"checkpoint-{step}" / name)
    return step


def cut_log(folder: Path, name: str, step: int) -> None:
    """Forget the lines after the step from which a run goes on. At step 0, start a new log."""
    if ranks.rank() == 0:
        outputs.refuse_foreign(folder, [name])
        kept = [entry for entry in files.read_appended(folder / name) if entry["step"] <= step]
        outputs.write(folder, name, files.json_lines(kept))
