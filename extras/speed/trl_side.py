"""TRL's DPOTrainer with PEFT, set up to compute what train.py computes with --plain-dpo."""

import itertools
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

import score
import train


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


def trl_train(job: Namespace, model: Any, encoder: score.Encoder, pairs: list[score.Pair]) -> dict:
    """The run that `our_train` makes: the same first weights, the same pairs in each step, the same schedule."""
    from transformers import TrainerCallback

    default = train.train_flags(None).get_default
    torch.manual_seed(default("seed"))
    lora, start = train.inject_lora(model, default("lora_rank"), default("lora_alpha")), train.adapter_weights(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, train.LoRA):
            model.set_submodule(name, module.base)
    steps = train.plan_steps(pairs, job.batch_size, epochs=1, seed=default("seed"))
    trainer = make_trainer(
        model,
        encoder,
        sum(steps, []),
        lora,
        Path(job.out),
        train_sampling_strategy="sequential",
        per_device_train_batch_size=job.micro_batch_size,
        gradient_accumulation_steps=job.batch_size // job.micro_batch_size,
        activation_checkpointing=job.checkpoint_activations,
        dataloader_num_workers=job.workers,
        bf16=job.dtype == "bfloat16",
        beta=default("beta"),
        learning_rate=job.lr,
        lr_scheduler_type="cosine",
        num_train_epochs=1,
        logging_steps=1,
    )
    for name, weight in trainer.model.named_parameters():
        if weight.requires_grad:
            weight.data.copy_(start.pop(name.replace(".default", "")))
    ends, losses = [], []

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, logs: dict, **__: Any) -> None:  # reading the loss has waited for the device
            if "loss" in logs:
                ends.append(time.time())
                losses.append(float(logs["loss"]))

    trainer.add_callback(Clock())
    trainer.train()
    seconds = [(end - begin) / job.batch_size for begin, end in itertools.pairwise(ends)]
    return {"seconds": seconds, "timed": ends[-1] - ends[0], "check": losses}
