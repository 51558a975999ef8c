"""Train the projector beside LoRA, as the authors' script does. The flags are train.py's.

    torchrun --nproc-per-node 8 -m extras.projector --data scored.jsonl --out RUN

Their code trains the projector in place, so "adapters off" drifts away from the starting model. Here a copy trains and
the original stays, so the reference is fixed, as in Eq. 12, and stored log-probs hold to the last step.
"""

import re
from typing import Any

import score
import train


def projector_names(model: Any) -> list[str]:
    """The modules between the vision tower and the language model."""
    pattern = r"model\.(multi_modal_projector|connector|visual\.merger|visual\.deepstack_merger_list\.\d+)"
    names = [name for name, _ in model.named_modules() if re.fullmatch(pattern, name)]
    if not names:
        raise score.InputError(f"cannot tell which module of {type(model).__name__} is its projector")
    return names


def main(argv: list[str] | None = None) -> None:
    args = train.train_flags(__doc__, trains="lora and projector").parse_args(argv)
    model, examples, held, prepare = train.set_up(args)
    train.fit(args, model, examples, held, prepare, copies=projector_names(model))


if __name__ == "__main__":
    score.run(main)
