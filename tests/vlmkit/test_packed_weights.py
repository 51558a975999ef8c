"""Packed linear layers against plain ones."""

import pytest
import torch
from torch import nn

from vlmkit import packed_weights


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_packed_layers_give_the_plain_result_and_are_put_back(dtype, tolerance):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 70), nn.ReLU(), nn.Linear(70, 9, bias=False)).to(dtype)
    inputs = [torch.randn(shape).to(dtype)[..., ::2] for shape in [(1, 48), (3, 50, 48)]]
    expected = [model(x) for x in inputs]
    with pytest.raises(KeyboardInterrupt), packed_weights.packed([model], rows=16):
        for x, plain in zip(inputs, expected):
            torch.testing.assert_close(model(x), plain, atol=tolerance, rtol=0)
        raise KeyboardInterrupt
    model[2].weight.zero_()  # a packed copy would not notice
    assert not model(inputs[0]).any()


@torch.no_grad()
def test_the_copies_stay_within_their_limit(monkeypatch):
    first, second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
    if not packed_weights.can_pack(first):
        pytest.skip("this CPU has no packed weights")
    monkeypatch.setattr(packed_weights, "MAX_BYTES", first.weight.nbytes)
    with packed_weights.packed([first, second], rows=4):
        first.weight.zero_()
        second.weight.zero_()
        assert first(torch.ones(4, 8)).any() and not second(torch.ones(4, 8)).any()


@torch.no_grad()
@pytest.mark.parametrize("bias", [False, True])
def test_layers_that_share_a_product_give_the_plain_result_for_any_inputs(bias):
    torch.manual_seed(0)
    layers = nn.ModuleDict(
        {"gate_proj": nn.Linear(8, 5, bias=False), "up_proj": nn.Linear(8, 7, bias=bias)}
    )
    x, other = torch.randn(3, 1, 8), torch.randn(3, 1, 8)
    calls = [("gate_proj", x), ("up_proj", x), ("up_proj", x), ("gate_proj", other), ("up_proj", x)]
    expected = [layers[name](given) for name, given in calls]
    with packed_weights.packed([layers], rows=3):
        torch.testing.assert_close([layers[name](given) for name, given in calls], expected)


@torch.no_grad()
def test_layers_of_unequal_input_widths_stay_apart():
    widths = {"q_proj": 8, "k_proj": 4, "v_proj": 4}
    layers = nn.ModuleDict({name: nn.Linear(widths[name], 8, bias=False) for name in widths})
    x = torch.randn(3, 4)
    expected = layers["k_proj"](x)
    with packed_weights.packed([layers], rows=3):
        torch.testing.assert_close(layers["k_proj"](x), expected)
