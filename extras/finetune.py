"""Fine-tune the language model and the projector in full, as the paper does for LLaVA-OneVision.

    torchrun --nproc-per-node 8 -m extras.finetune --data scored.jsonl --model M --checkpoint-activations --out RUN

FSDP2 shards the float32 weights, their gradients and Adam's moments, 16 bytes a weight, over the ranks. Each rank also
keeps the whole starting model, frozen, as the reference. The vision tower does not train. RUN becomes a model folder.
"""

import copy
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import score
import train
from extras.merge import save_model
from extras.projector import projector_names


def shard(model: Any) -> train.Policy:
    """Unfreeze all but the vision tower, and shard it."""
    for module in model.get_decoder(), model.get_output_embeddings(), *map(model.get_submodule, projector_names(model)):
        module.requires_grad_(True)
    for weight in model.base_model.parameters(recurse=False):  # OneVision's learnt image_newline
        weight.requires_grad_(True)
    frozen = {weight for weight in model.parameters() if not weight.requires_grad}
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    # At lr 5e-7 an update is far below bfloat16's step, so only the forward and backward passes use that.
    precision = MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    policy = train.Policy(model)
    for module in *model.get_decoder().layers, policy:  # layer by layer, so the whole is never there in float32
        for weight in module.parameters():
            if weight.requires_grad and not isinstance(weight, DTensor):
                weight.data = weight.data.float()
        fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=frozen)
    return policy


def local_shards(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    """This rank's part of each tensor, in the same memory."""
    return {name: x.to_local().detach() if isinstance(x, DTensor) else x for name, x in tensors.items()}


def main(argv: list[str] | None = None) -> None:
    rank, world = score.rank_and_world()
    parser = train.train_flags(__doc__, trains="all but the vision tower")
    parser.set_defaults(lr=5e-7, micro_batch_size=1, ranks=world)  # a checkpoint holds each rank's own shards
    args = parser.parse_args(argv)
    reference, examples, held, prepare = train.set_up(args)
    if (args.out / "config.json").exists():
        return score.say(f"{args.out} was finished already")
    if not dist.is_initialized():  # plain python: FSDP2 still keeps the float32 weights
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    model = copy.deepcopy(reference)
    train.tune_layers(model, args.checkpoint_activations, args.compile)
    policy = shard(model)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer, moments = train.make_optimizer(weights)
    files = {f"rank-{rank}.safetensors": local_shards(weights | moments)}
    steps = train.plan_steps(examples, args.batch_size, args.epochs, args.seed)
    done = train.resume(args.out, files)

    for step, micro_batches, start in train.each_step(steps, done, prepare, args.workers):
        means = train.accumulate(policy, reference, micro_batches, args.beta)
        lr = args.lr * train.warmup_cosine(step, len(steps), args.warmup)
        norm = train.optimizer_step(optimizer, lr, args.max_grad_norm, steps[step - 1])
        train.log_step(
            args, step, means, lr=lr, grad_norm=norm, pairs=len(steps[step - 1]), seconds=time.time() - start
        )
        if held and (step % args.eval_every == 0 or step == len(steps)):
            train.validate(args, step, policy, reference, held, prepare)
        if step % args.save_every == 0:
            train.save_checkpoint(args.out, step, files)

    whole: dict = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if rank == 0:
        reference.to("meta", torch.float32)  # an unsharded shell, which saves as a float32 model
        save_model(reference, prepare.args[0].processor, args.out, {name: x.float() for name, x in whole.items()})
        train.finish(args.out)


if __name__ == "__main__":
    score.run(main)
