"""A decoding step's attention against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F

from vlmkit import kv_cache


@pytest.mark.parametrize("queries", [1, kv_cache.FEW_QUERIES, kv_cache.FEW_QUERIES + 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_equals_the_fused_kernel(queries, dtype):
    torch.manual_seed(0)
    query = torch.randn(3, 2, queries, 16, dtype=dtype)
    keys, values = torch.randn(2, 4, 2, 64, 16, dtype=dtype)[:, :3, :, :48]  # a part of a cache
    visible = torch.rand(3, queries, 48) < 0.5
    visible[0, 0] = False  # an empty slot
    mask = kv_cache.KVCache(rows=3).step_mask(visible, dtype)

    found = kv_cache.attention(query, keys, values, mask, scale=0.7)
    expected = F.scaled_dot_product_attention(query, keys, values, mask, scale=0.7)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
