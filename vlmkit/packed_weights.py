"""Faster linear layers for decoding on a CPU.

A matrix product first rearranges the weight into blocks that suit the CPU's registers. In a
decoding step it has so few rows that this takes longer than the arithmetic. So the weights are
rearranged once, with the two oneDNN operators that torch.compile uses for a frozen model.
Starting a product costs as much as a small one, so layers that read the same input share one.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

MAX_BYTES = 2 * 2**30  # of packed copies; the rest of a larger model runs as usual
SAME_INPUT = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


def can_pack(layer: nn.Module) -> bool:
    # A subclass, as for 4 bits, or a layer with a forward of its own, computes something else.
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return False
    if layer.weight.device.type != "cpu":
        return False
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return False
    if layer.weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return layer.weight.dtype == torch.float32


def can_join(layers: list[nn.Linear]) -> bool:
    width = layers[0].in_features  # in cross-attention, the keys may have another
    return all(layer.bias is None and layer.in_features == width for layer in layers)


class Product:
    """Linear layers side by side. The first to get an input computes the others' outputs too."""

    def __init__(self, layers: list[nn.Linear], rows: int) -> None:
        self.layers = layers
        self.widths = [layer.out_features for layer in layers]
        self.bias = layers[0].bias  # a layer that has one is alone
        weight: Tensor = layers[0].weight
        if len(layers) > 1:
            weight = torch.cat([layer.weight for layer in layers])
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        self.ready: dict[nn.Linear, tuple[Tensor, Tensor]] = {}  # an input, and the layer's output

    def forward(self, layer: nn.Linear, x: Tensor) -> Tensor:
        if layer not in self.ready or self.ready[layer][0] is not x:
            no_activation: tuple = "none", [], ""
            y = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, *no_activation)
            if len(self.layers) == 1:
                return y
            for each, part in zip(self.layers, y.split_with_sizes(self.widths, dim=-1)):
                self.ready[each] = x, part
        _, output = self.ready.pop(layer)
        return output


def layer_groups(root: nn.Module) -> Iterator[list[nn.Linear]]:
    """The layers that can be packed, in a list for each product."""
    for parent in root.modules():
        layers: dict = {name: child for name, child in parent.named_children() if can_pack(child)}
        for names in SAME_INPUT:
            if all(name in layers for name in names) and can_join([layers[name] for name in names]):
                yield [layers.pop(name) for name in names]
        for layer in layers.values():
            yield [layer]


@contextmanager
def packed(modules: list[nn.Module], rows: int) -> Iterator[None]:
    """Within this block, their linear layers suit inputs of about `rows`, and have no gradient."""
    size = 0
    with ExitStack() as undo:
        for layers in layer_groups(nn.ModuleList(modules)):
            size += sum(layer.weight.nbytes for layer in layers)
            if size <= MAX_BYTES:
                product = Product(layers, rows)
                for layer in layers:
                    vars(layer)["forward"] = functools.partial(product.forward, layer)
                    undo.callback(delattr, layer, "forward")
        yield
