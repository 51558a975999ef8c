"""Faster linear layers for decoding on a CPU.

A matrix product first rearranges the weight into blocks that suit the CPU's registers. In a
decoding step it has so few rows that this takes longer than the arithmetic. So the weights are
rearranged once, with the two oneDNN operators that torch.compile uses for a frozen model.
Each call of them has a fixed cost, so layers that read the same input share one product.
"""

import functools
from collections.abc import Callable, Iterator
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


def linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # no activation


def pack_alone(layer: nn.Linear, rows: int) -> Callable:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows)
    return functools.partial(linear, weight, layer.bias)


class JointProduct:
    """Layers without a bias. The first to get an input computes the others' outputs too."""

    def __init__(self, layers: list[nn.Linear], rows: int) -> None:
        self.layers = layers
        self.widths = [layer.out_features for layer in layers]
        stacked = torch.cat([layer.weight for layer in layers])
        self.weight = torch.ops.mkldnn._reorder_linear_weight(stacked, rows)
        self.ready: dict[nn.Linear, tuple[Tensor, Tensor]] = {}  # an input, and the layer's output

    def forward(self, layer: nn.Linear, x: Tensor) -> Tensor:
        ready_input, _ = self.ready.get(layer, (None, None))
        if ready_input is not x:
            outputs = linear(self.weight, None, x).split_with_sizes(self.widths, dim=-1)
            for each, output in zip(self.layers, outputs):
                self.ready[each] = x, output
        _, output = self.ready.pop(layer)
        return output


def can_join(layers: dict[str, nn.Linear], names: tuple[str, ...]) -> bool:
    input_widths = set()
    for name in names:
        if name not in layers or layers[name].bias is not None:
            return False
        input_widths.add(layers[name].in_features)
    return len(input_widths) == 1  # in cross-attention, the keys may read another input


def layer_groups(root: nn.Module) -> Iterator[list[nn.Linear]]:
    """The layers that can be packed, in a list for each product."""
    for parent in root.modules():
        layers: dict = {}
        for name, child in parent.named_children():
            if can_pack(child):
                layers[name] = child

        for names in SAME_INPUT:
            if can_join(layers, names):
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
            if size > MAX_BYTES:
                break
            joint = JointProduct(layers, rows) if len(layers) > 1 else None
            for layer in layers:
                if joint:
                    vars(layer)["forward"] = functools.partial(joint.forward, layer)
                else:
                    vars(layer)["forward"] = pack_alone(layer, rows)
                undo.callback(delattr, layer, "forward")
        yield
