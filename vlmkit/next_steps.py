"""The command that a finished one suggests, as it is typed into a shell."""

import shlex
from pathlib import Path

from vlmkit.models import ModelChoice

# train.py's own defaults are the paper's, for 180,000 pairs. Few pairs need larger steps, and more
# of them. docs/experiment.md and docs/photos.md have what these gave on SmolVLM-256M.
FEW_PAIRS = 2000
FOR_FEW_PAIRS = {"lr": 2e-5, "batch_size": 4, "anchor": 1}
# The weak anchor keeps the length of descriptions.
FOR_PHOTO_PAIRS = {"lr": 4e-5, "batch_size": 4, "anchor": 0.02, "group_by_image": True}
FOR_A_FURTHER_ROUND = FOR_PHOTO_PAIRS | {"lr": 3e-5, "anchor": 0.05}


def command(start: str, flags: dict[str, object]) -> str:
    """A flag that is None or False is left out."""
    words = []
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return f"python {start} {shlex.join(words)}"


def run_folder(scored_file: Path) -> Path:
    return scored_file.parent / "runs" / scored_file.stem


def train(scored_file: Path, pairs: list[dict], model: ModelChoice) -> str:
    flags: dict[str, object] = {"data": scored_file}
    if all("doubted" in pair for pair in pairs):  # extras.pairs made them
        flags |= FOR_A_FURTHER_ROUND if model.adapter else FOR_PHOTO_PAIRS
    elif len(pairs) < FEW_PAIRS:
        flags |= FOR_FEW_PAIRS
    flags |= {"feature_cache": model.feature_cache, "out": run_folder(scored_file)}
    return command("train.py", flags)


def audit(run: Path, flags: dict[str, object]) -> str:
    inputs = {"images": "OTHER_PHOTOS", "adapter": run}
    return command("-m extras.audit", inputs | flags | {"out": run / "audit"})
