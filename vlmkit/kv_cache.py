"""The keys and values of the rows that are being decoded, and attention over them.

transformers' cache belongs to one batch, and is copied whole at every token. This one is written
in place, and a row that is done with makes room for the next.

Shapes: R rows, C columns in the cache, T columns in use, S new tokens, K the most of those in one
row, H key heads, G query heads for each of them, Q = K G queries for each, D a head's width.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
lazy from transformers.integrations.sdpa_attention import sdpa_attention_forward
lazy from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vlmkit.shared_row import Model

# Not cuDNN's attention: it plans anew for every length, which takes longer than three steps.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ATTENTION_NAME = "vlmkit"
FEW_QUERIES = 8  # for a key head; with more, a CPU's fused attention is as fast or faster


class Places(NamedTuple):
    """Where the new tokens of a step belong, (S,) each."""

    row: Tensor
    slot: Tensor  # among its row's K new tokens
    column: Tensor


def can_replace_attention(model: Model) -> bool:
    decoder = model.get_decoder()
    return decoder.is_backend_compatible() and decoder.config._attn_implementation == "sdpa"


def round_up(number: int, multiple: int) -> int:
    return multiple * math.ceil(number / multiple)


def attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Queries (R, H, Q, D) over keys and values (R, H, T, D) -> (R, H, Q, D)."""
    # In 16 bits the lines below would round the scores, which the fused kernel keeps in 32.
    in_float32_on_a_cpu = query.dtype == torch.float32 and query.is_cpu
    if not in_float32_on_a_cpu or query.shape[2] > FEW_QUERIES:
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)

    # The keys stand on the left, so that the product need not transpose the large operand.
    scores = (keys @ query.mT).mT  # (R, H, Q, T)
    weights = mask.add(scores, alpha=scale).softmax(dim=-1)
    return weights @ values


class KVCache:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.columns = 0
        self.keys: dict[int, Tensor] = {}  # by layer, (R, H, C, D)
        self.values: dict[int, Tensor] = {}
        self.query_heads_per_key = 1  # G
        self.target: Places | slice = slice(0)  # for a step, or the rows that get their prompts

    def reserve(self, rows: int, columns: int) -> None:
        """Grow to at least this size. That copies everything, so it should be rare."""
        more_rows = max(rows - self.rows, 0)
        more_columns = max(round_up(columns, 128) - self.columns, 0)
        self.rows += more_rows
        self.columns += more_columns
        if more_rows or more_columns:
            for layers in self.keys, self.values:
                for layer in layers:
                    layers[layer] = F.pad(
                        layers[layer], (0, 0, 0, more_columns, 0, 0, 0, more_rows)
                    )

    def tensors(self) -> list[Tensor]:
        return [*self.keys.values(), *self.values.values()]

    def move_row(self, source: int, destination: int, columns: int) -> None:
        for tensor in self.tensors():
            tensor[destination, :, :columns] = tensor[source, :, :columns]

    @contextmanager
    def attending(self, model: Model, target: Places | slice) -> Iterator[None]:
        """Within this block, the language model's attention goes through the cache."""
        self.target = target
        config = model.get_decoder().config
        is_step = isinstance(target, Places)
        ALL_ATTENTION_FUNCTIONS[ATTENTION_NAME] = (
            self.attend_step if is_step else self.attend_prompts
        )
        config._attn_implementation = ATTENTION_NAME
        try:
            with sdpa_kernel(ATTENTION_KERNELS):
                yield
        finally:
            config._attn_implementation = "sdpa"
            del ALL_ATTENTION_FUNCTIONS[ATTENTION_NAME]

    def attend_prompts(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """The model's usual attention, which also keeps the keys and values."""
        layer: int = module.layer_idx  # type: ignore[assignment]
        for layers, new in (self.keys, key), (self.values, value):
            _, heads, length, width = new.shape
            if layer not in layers:
                layers[layer] = new.new_zeros(self.rows, heads, self.columns, width)
            layers[layer][self.target, :, :length] = new
        self.query_heads_per_key = query.shape[1] // key.shape[1]
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    def step_mask(self, visible: Tensor, dtype: torch.dtype) -> Tensor:
        """Which columns each slot sees (R, K, T) -> what `attend_step` adds, (R, 1, K G, T)."""
        mask = torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)
        return mask.repeat_interleave(self.query_heads_per_key, dim=1)[:, None]

    def attend_step(
        self,
        module: nn.Module,
        query: Tensor,  # (S, H G, 1, D)
        key: Tensor,  # (S, H, 1, D)
        value: Tensor,  # (S, H, 1, D)
        attention_mask: Tensor,  # (R, 1, K G, T)
        scaling: float | None = None,
        **unused: object,
    ) -> tuple[Tensor, None]:
        """The other layers see a flat batch of S tokens. Only here do they meet their rows."""
        assert isinstance(self.target, Places)
        row, slot, column = self.target
        layer: int = module.layer_idx  # type: ignore[assignment]
        self.keys[layer][row, :, column] = key[:, :, 0]
        self.values[layer][row, :, column] = value[:, :, 0]

        rows, _, queries, columns = attention_mask.shape
        tokens, heads, _, width = key.shape
        group = query.shape[1] // heads
        slots = queries // group
        has_empty_slots = tokens < rows * slots
        if has_empty_slots:
            grid = query.new_zeros(rows, slots, *query.shape[1:])
            query = grid.index_put_((row, slot), query)

        # All queries of a row and a key head go together, so each key is read once, and not copied.
        query = query.reshape(rows, slots, heads, group, width).transpose(1, 2)  # (R, H, K, G, D)
        output = attention(
            query.flatten(2, 3),
            self.keys[layer][:rows, :, :columns],
            self.values[layer][:rows, :, :columns],
            attention_mask,
            scaling or width**-0.5,
        )  # (R, H, K G, D)
        output = output.unflatten(2, (slots, group)).transpose(1, 2)  # (R, K, H, G, D)
        if has_empty_slots:
            output = output[row, slot]
        return output.reshape(tokens, 1, heads * group, -1), None
