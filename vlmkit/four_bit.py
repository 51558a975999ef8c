"""Checkpoints that bitsandbytes saved in 4 bits. Their layers are subclasses of nn.Linear."""

import copy

import torch
from torch import nn
lazy from bitsandbytes.functional import dequantize_4bit

HASH_PREFIX = "4bit-"


def is_packed(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and hasattr(module.weight, "quant_state")


def is_in(model: nn.Module) -> bool:
    return any(map(is_packed, model.modules()))


def set_up(model: nn.Module, dtype: torch.dtype) -> None:
    """Let a model with packed layers compute as others do: in `dtype`, and with gradients."""
    if not is_in(model):
        return
    for weight in model.parameters():  # transformers leaves some in the checkpoint's precision
        if not hasattr(weight, "quant_state"):
            weight.data = weight.data.to(dtype)
    layers: list = list(filter(is_packed, model.modules()))
    for layer in layers:
        layer.compute_dtype = dtype
        # On some CPUs a layer in eval mode would switch, for good, to a kernel with no backward.
        layer.support_avx512bf16_for_cpu = False


def unpacked_copy(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A frozen copy of any module, with plain linear layers in place of packed ones."""
    unpacked: dict[int, nn.Module] = {}
    layers: list = list(filter(is_packed, module.modules()))
    for layer in layers:
        plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
        plain.weight = nn.Parameter(dequantize_4bit(layer.weight.data, layer.weight.quant_state))
        plain.bias = copy.deepcopy(layer.bias)
        unpacked[id(layer)] = plain
    return copy.deepcopy(module, memo=unpacked).to(dtype).requires_grad_(False)
