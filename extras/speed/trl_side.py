"""TRL's DPOTrainer with PEFT, set up to compute what train.py computes with --plain-dpo."""

import itertools
import time
from pathlib import Path

import torch
lazy from datasets import Dataset, Image
lazy from peft import LoraConfig
lazy from transformers import AutoModelForImageTextToText, TrainerCallback
lazy from trl import DPOConfig, DPOTrainer

import train
from extras.speed.runs import Job, Timing
from vlmkit import adapters, chat, families, models, ranks, steps
from vlmkit.models import ModelChoice
from vlmkit.pairs import Pair
from vlmkit.shared_row import Model
from vlmkit.tokens import Encoder


def make_trainer(
    model: Model, encoder: Encoder, pairs: list[Pair], lora: dict, out: Path, **settings: object
) -> DPOTrainer:
    """`lora` is an adapter's config, and `settings` go to DPOConfig."""
    # TRL takes plain strings as they are, so rendering the template here gives it our token ids.
    processor, tokenizer = encoder.processor, encoder.processor.tokenizer
    end = tokenizer.decode(encoder.end_of_turn)
    adds_bos = tokenizer.encode("A")[:1] == [tokenizer.bos_token_id]
    bos = f"{tokenizer.bos_token} " if adds_bos else ""
    records = []
    for pair in pairs:
        messages = chat.chat_messages(pair.prompt)
        record = {
            "image": pair.image,
            "prompt": bos + processor.apply_chat_template(messages, add_generation_prompt=True),
            "chosen": encoder.response_prefix + pair.chosen + end,
            "rejected": encoder.response_prefix + pair.rejected + end,
        }
        records.append(record)

    config: dict = {"max_length": None, "bf16": False, "use_cpu": model.device.type == "cpu"}
    config |= {"save_strategy": "no", "report_to": "none"} | settings
    lora_keys = "r", "lora_alpha", "lora_dropout", "target_modules"
    return DPOTrainer(
        model,
        args=DPOConfig(str(out), **config),
        train_dataset=Dataset.from_list(records).cast_column("image", Image()),
        processing_class=processor,
        peft_config=LoraConfig(**{key: lora[key] for key in lora_keys}),
    )


def load(choice: ModelChoice, hub_kernels: bool) -> tuple[Model, Encoder]:
    options = {} if hub_kernels else {"use_kernels": False}
    model = AutoModelForImageTextToText.from_pretrained(choice.name, dtype=choice.dtype, **options)
    model.to(ranks.init()).requires_grad_(False)
    encoder = models.load_encoder(choice)
    if choice.max_tiles:
        families.cap_tiles(encoder.processor, model.config, choice.max_tiles)
    return model, encoder


def first_adapter(model: Model, rank: int, alpha: float, seed: int) -> adapters.Adapter:
    """The one that train.py starts from. The model is left as it was."""
    torch.manual_seed(seed)
    train.inject_lora(model, rank, alpha)
    adapter = adapters.in_training(model, rank, alpha)
    for name, module in list(model.named_modules()):
        if isinstance(module, train.LoRA):
            model.set_submodule(name, module.base)
    return adapter


def time_training(job: Job, choice: ModelChoice, pairs: list[Pair], lr: float, out: Path) -> Timing:
    """Our run over again: the same first weights, the same pairs in each step, the same rates."""
    default = train.parse_args([])
    model, encoder = load(choice, job.hub_kernels)
    adapter = first_adapter(model, default.lora_rank, default.lora_alpha, default.seed)
    plan = steps.plan(pairs, job.batch_size, 1, default.seed, group_by_image=job.group_by_image)
    trainer = make_trainer(
        model,
        encoder,
        list(itertools.chain(*plan)),
        adapters.peft_config(adapter, job.model),
        out / "run",
        train_sampling_strategy="sequential",
        per_device_train_batch_size=job.micro_batch_size,
        gradient_accumulation_steps=job.batch_size // job.micro_batch_size,
        activation_checkpointing=job.checkpoint_activations,
        dataloader_num_workers=job.workers,
        bf16=job.dtype == "bfloat16",
        beta=default.beta,
        learning_rate=lr,
        lr_scheduler_type="cosine",
        num_train_epochs=1,
        logging_steps=1,
    )
    for name, weight in trainer.model.named_parameters():
        if weight.requires_grad:
            weight.data.copy_(adapter.tensors.pop(name.replace(".default", "")))
    if job.compile:  # as ours, for any length, so that no timed step is spent on compiling
        models.compile_layers(model)

    step_ends, losses = [], []

    class Clock(TrainerCallback):
        def on_log(self, *args: object, logs: dict, **kwargs: object) -> None:  # type: ignore[override]
            if "loss" in logs:  # reading it has waited for the device
                step_ends.append(time.perf_counter())
                losses.append(float(logs["loss"]))

    trainer.add_callback(Clock())
    trainer.train()
    seconds = [(end - start) / job.batch_size for start, end in itertools.pairwise(step_ends)]
    return Timing(seconds, step_ends[-1] - step_ends[0], losses)
