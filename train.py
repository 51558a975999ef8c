"""Train a LoRA adapter with DA-DPO (Eq. 12) on a file that score.py wrote.

    torchrun --nproc-per-node 8 train.py --data scored.jsonl --out RUN

Beta, the learning rate, LoRA's size and the one epoch are the paper's for LLaVA-1.5 (Section 5.1).
The batch size and the schedule are from its authors' script. Run the same command again to resume.

DPO compares the model that trains, the policy, with the model that it started as, the reference.
Here one model in memory is both: the policy with its LoRA layers on, the reference with them off.

torchrun starts one process, a "rank", for each GPU. Each has the whole model and a share of every
step's pairs, which it works through in micro-batches.

Shapes: N pairs to train on, B pairs in a micro-batch. Chosen comes first, rejected second.
"""

import argparse
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
lazy from transformers import PreTrainedModel

import dadpo
import score
from vlmkit import adapters, cli, families, models, ranks, run_log, runs, steps, training_data
from vlmkit.shared_row import Batch

# ---- LoRA ----


class LoRA(nn.Module):
    """y = W x + (alpha / rank) * lora_B(lora_A(x)), where W is frozen.

    The two small matrices stay in float32, since bfloat16 would round their updates away.
    """

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.base = base
        self.scale = alpha / rank
        self.switched_on = True
        self.lora_A = nn.Linear(base.in_features, rank, bias=False).to(base.weight.device)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False).to(base.weight.device)
        nn.init.zeros_(self.lora_B.weight)  # so the policy starts as the reference

    def forward(self, x: Tensor) -> Tensor:
        if not self.switched_on:
            return self.base(x)
        # This is base(x) + scale * lora_B(lora_A(x)). addmm_ does the last product, the scaling
        # and the sum at once, which saves three passes over y. It wants 2-D tensors.
        tokens = x.flatten(0, -2)  # (tokens, in)
        low_rank = F.linear(tokens, self.lora_A.weight.to(x.dtype))  # (tokens, rank)
        y = self.base(tokens)  # (tokens, out)
        y.addmm_(low_rank, self.lora_B.weight.to(x.dtype).T, alpha=self.scale)
        return y.unflatten(0, x.shape[:-1])


def inject_lora(model: PreTrainedModel, rank: int, alpha: float) -> None:
    """Wrap every linear layer of the language model, and none of the vision tower."""
    language_model = model.get_decoder()
    for name, module in list(language_model.named_modules()):
        if isinstance(module, nn.Linear):
            language_model.set_submodule(name, LoRA(module, rank, alpha))


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    """Within this block, the model is the reference."""
    switchable: list = [module for module in model.modules() if hasattr(module, "switched_on")]
    for module in switchable:
        module.switched_on = False
    try:
        yield
    finally:
        for module in switchable:
            module.switched_on = True


# ---- Training ----


class Policy(nn.Module):
    """A batch -> the log-probs (B, 2) of its chosen and rejected responses.

    It is a module because DDP averages gradients only for what runs inside its module's forward.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> Tensor:
        logp = score.response_logprobs(self.model, batch).view(-1, 2)
        return logp.clone()  # FSDP, in extras/finetune.py, warns if a module returns a view


@torch.no_grad()
def reference_logprobs(model: PreTrainedModel, micro: steps.MicroBatch) -> Tensor:
    """The same log-probs (B, 2) under the reference.

    Eqs. 7-8 are these very numbers. So if score.py ran this model on this text and image, as
    hashes in the scored file show, the micro-batch brings them along, and nothing has to run.
    """
    if micro.stored_ref_logp is not None:
        return micro.stored_ref_logp
    with lora_disabled(model):
        return score.response_logprobs(model, micro.batch).view(-1, 2)


def warmup_cosine(step: int, total_steps: int, warmup: float) -> float:
    """The share of the peak learning rate at `step`, counted from 1. No step gets 0."""
    warmup_steps = math.ceil(warmup * total_steps)
    if step <= warmup_steps:
        return step / warmup_steps
    progress = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    return (1 + math.cos(math.pi * progress)) / 2


def main(argv: list[str] | None = None, train_projector: bool = False) -> None:
    args = parse_args(argv)
    device = ranks.init()
    world_size = ranks.world_size()  # the number of ranks
    run_folder = runs.check_output(vars(args), "lora and projector" if train_projector else "lora")

    # 1. How easy each pair is. This is computed once, over all the pairs that are trained on.
    data = training_data.read(args.data, args.images, uses_scores=not args.plain_dpo)
    data = training_data.hold_out(data, args.hold_out, run_folder)
    if args.plain_dpo:
        beta_hat = torch.ones(len(data.examples))
    elif data.has_beta_hat:  # the file has such a column, from an ablation or from the user
        beta_hat = data.beta_hat_column()
    else:
        gaps = data.gaps()  # (2, N): score.py's clip_gap and mllm_gap
        beta_hat = dadpo.difficulty_weights(gaps)  # (N,)  Eqs. 6, 10, 11
    run_log.print_beta_hat(beta_hat, data.has_beta_hat)
    beta_hat = beta_hat.to(device)

    # 2. The model, with all its weights frozen and dropout off. What we add to it will train.
    vlm = runs.load_frozen_model(cli.model_choice(args), data, run_folder, device)
    model = vlm.model
    torch.manual_seed(args.seed)  # so that every rank draws the same lora_A
    inject_lora(model, args.lora_rank, args.lora_alpha)
    if train_projector:  # for extras/projector.py, which trains it as the authors' script does
        adapters.add_copies(model, families.projector_names(model))
    if args.checkpoint_activations:
        models.checkpoint_activations(model)
    if args.compile:
        models.compile_layers(model)
    policy = DDP(Policy(model), init_sync=False) if world_size > 1 else Policy(model)
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.0, fused=True)

    # 3. The loop. If --out holds a stopped run, runs.begin restores LoRA and the optimizer.
    pairs_of_steps = steps.plan(  # shuffled, and cut into batches
        data.examples, args.batch_size, args.epochs, args.seed, args.max_steps, args.group_by_image
    )
    schedule = runs.make_schedule(pairs_of_steps, run_folder, vlm)  # when to save and to evaluate
    loader = steps.make_loader(vlm, data, args.micro_batch_size, args.workers, args.live_reference)
    to_save = runs.lora_state(vlm, optimizer, args.lora_rank, args.lora_alpha)
    with runs.begin(run_folder, vlm, data, schedule, to_save) as run:
        for step in steps.each_step(loader, pairs_of_steps, run.steps_done, device):
            results = []
            for micro in step.micro_batches:  # this rank's share of the step, B pairs at a time
                pair_beta_hat = beta_hat[micro.pair_numbers]  # (B,)
                ref_logp = reference_logprobs(model, micro)  # (B, 2)

                # In backward, DDP averages the gradients over the ranks. Only a step's last
                # micro-batch needs that. For the others, no_sync must cover forward and backward.
                is_last = micro is step.micro_batches[-1]
                with policy.no_sync() if isinstance(policy, DDP) and not is_last else nullcontext():
                    logp = policy(micro.batch)  # (B, 2)
                    loss = dadpo.dadpo_loss(logp, ref_logp, pair_beta_hat, args.beta)  # Eq. 12
                    if args.anchor:  # not the paper's, and off by default
                        loss = loss + args.anchor * dadpo.anchor_loss(logp, ref_logp, args.beta)

                    # The parts from all micro-batches on all ranks add up to the step's mean loss.
                    pairs_on_all_ranks = len(step.examples)
                    part_of_mean = loss.sum() / pairs_on_all_ranks
                    if micro.is_filler:  # a rank without pairs runs a dummy, or DDP would hang
                        part_of_mean = 0 * part_of_mean
                    (part_of_mean * world_size).backward()  # DDP will divide by world_size
                results.append(run_log.result(micro, logp, ref_logp, loss))

            grad_norm = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm).item()
            runs.require_finite(grad_norm, step)
            lr = args.lr * warmup_cosine(step.number, len(pairs_of_steps), args.warmup)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()

            run_log.log_step(run.log, step, results, lr, grad_norm)
            if schedule.evaluates_after(step.number):
                held_out = steps.each_held_out(loader, data.held_out, device)
                plain_policy = Policy(model)  # without DDP, as there are no gradients to average
                results = evaluate(plain_policy, model, held_out, args.beta)
                run_log.log_held_out(run.log, step.number, data.held_out, results)
            if schedule.saves_after(step.number):
                runs.save_checkpoint(run, step.number)
        runs.save_result(run)


@torch.no_grad()
def evaluate(
    policy: Policy,
    reference: PreTrainedModel,
    micro_batches: Iterable[steps.MicroBatch],
    beta: float,
) -> list[run_log.Result]:
    """One pass over held-out pairs. They have no beta_hat, so their loss is plain DPO's, Eq. 3.

    `reference` may be the policy's own model, since reference_logprobs switches its LoRA off.
    """
    results = []
    for micro in micro_batches:
        ref_logp = reference_logprobs(reference, micro)  # (B, 2)
        logp = policy(micro.batch)  # (B, 2)
        ones = logp.new_ones(len(logp))
        loss = dadpo.dadpo_loss(logp, ref_logp, ones, beta)  # (B,)
        results.append(run_log.result(micro, logp, ref_logp, loss))
    return results


# ---- Flags ----


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that do not depend on which weights train."""
    parser = cli.parser(description)
    add = parser.add_argument
    add("--data", type=Path, default="scored.jsonl", help="score.py's output")
    add("--out", type=Path, default="runs/dadpo", help="the run folder")

    add = parser.add_argument_group("the loss").add_argument
    # The authors' script has 0.1. We follow the paper.
    add("--beta", type=cli.bounded(1e-9, 1e3), default=0.2, help="Eq. 2's temperature")
    add("--plain-dpo", action="store_true", help="set every beta_hat to 1")
    add("--anchor", type=cli.bounded(0, 1e3), default=0.0, help="the weight of mDPO's anchor")

    group = parser.add_argument_group("the optimizer")
    add = group.add_argument
    add("--lr", type=cli.bounded(0, 1), default=2e-6, help="the peak learning rate")
    add("--warmup", type=cli.bounded(0, 1), default=0.03, help="the share of steps before the peak")
    add("--batch-size", type=cli.positive, default=32, help="pairs a step, over all ranks")
    add("--max-grad-norm", type=cli.bounded(1e-9, math.inf), default=1.0, help="clip at this")
    add("--seed", type=int, default=42, help="for the shuffle and for lora_A")
    add("--group-by-image", action="store_true", help="shuffle images, not pairs; often faster")
    add = group.add_mutually_exclusive_group().add_argument
    add("--epochs", type=cli.positive, default=1, help="passes over the pairs")
    add("--max-steps", type=cli.positive, help="train for so many steps, whatever the epochs")

    add = parser.add_argument_group("watching the run").add_argument
    add("--hold-out", type=cli.bounded(0, 1), help="the share of images to hold out of training")
    add("--eval-every", type=cli.positive, help="steps between held-out passes (default: 200)")
    add("--save-every", type=cli.positive, default=200, help="steps between checkpoints")
    add("--keep-checkpoints", action="store_true", help="keep each checkpoint's adapter")
    add("--tensorboard", action="store_true", help="also log to OUT/tensorboard")

    add = parser.add_argument_group("speed and memory").add_argument
    add("--live-reference", action="store_true", help="run the reference even where it is stored")
    add("--checkpoint-activations", action="store_true", help="far less memory, a second forward")
    add("--compile", action="store_true", help="torch.compile the language model's layers")
    cli.add_model_flags(parser, micro_batch_size=4)
    return parser


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument_group("LoRA").add_argument
    add("--lora-rank", type=cli.positive, default=32, help="the width between lora_A and lora_B")
    add(
        "--lora-alpha",
        type=cli.positive,
        default=256,
        help="LoRA's output is scaled by alpha / rank",
    )
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.run(main)
