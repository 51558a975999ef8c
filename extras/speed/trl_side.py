"""TRL's DPOTrainer with PEFT, set up to compute what train.py computes with --plain-dpo."""

from pathlib import Path
from typing import Any

import score


def make_trainer(
    model: Any, encoder: score.Encoder, pairs: list[score.Pair], lora: dict, out: Path, **settings: Any
) -> Any:
    """`lora` is an adapter config, and `settings` go to DPOConfig.

    TRL takes plain strings as they are, so rendering the template here gives it our token ids, BOS and end of turn too.
    """
    from datasets import Dataset, Image
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    processor, tokenizer = encoder.processor, encoder.processor.tokenizer
    end = tokenizer.decode(encoder.end_of_turn)
    bos = f"{tokenizer.bos_token} " if tokenizer.encode("A")[:1] == [tokenizer.bos_token_id] else ""

    def row(pair: score.Pair) -> dict:
        prompt = processor.apply_chat_template(score.chat_messages(pair.prompt), add_generation_prompt=True)
        responses = {side: encoder.lead + getattr(pair, side) + end for side in ("chosen", "rejected")}
        return {"image": pair.image, "prompt": bos + prompt} | responses

    config = {
        "max_length": None,
        "bf16": False,
        "use_cpu": model.device.type == "cpu",
        "save_strategy": "no",
    } | settings
    return DPOTrainer(
        model,
        args=DPOConfig(str(out), report_to="none", **config),
        train_dataset=Dataset.from_list([row(pair) for pair in pairs]).cast_column("image", Image()),
        processing_class=processor,
        peft_config=LoraConfig(**{key: lora[key] for key in ("r", "lora_alpha", "lora_dropout", "target_modules")}),
    )
