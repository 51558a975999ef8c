"""The processes that torchrun starts. Under plain `python` there is just one."""

import gc
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from tqdm import tqdm

from vlmkit import machine


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def init() -> torch.device:
    """Join the other ranks, if there are any, and return this rank's device."""
    machine.keep_freed_memory()
    device = machine.pick_device()
    if "RANK" in os.environ and not dist.is_initialized():
        timeout = timedelta(hours=2)  # in scoring, ranks meet only at the end
        if device.type == "cuda":
            dist.init_process_group("nccl", timeout=timeout, device_id=device)
        else:
            dist.init_process_group("gloo", timeout=timeout)
    return device


def shut_down() -> None:
    if dist.is_initialized():
        # Python aborts if it exits while one of gloo's threads holds a tensor of the last exchange.
        dist.barrier()
        gc.collect()  # a DDP wrapper would keep those threads alive
        dist.destroy_process_group()


def print0(message: str) -> None:
    """Print on rank 0 alone, above any progress bar."""
    if rank() == 0:
        tqdm.write(message)


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def gather[T](value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
