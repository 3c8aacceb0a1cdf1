import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from mechbias.model.kernels import linear

LAYOUTS = [lambda w: w, lambda w: w.T.contiguous().T, lambda w: w.repeat(1, 3)[:, : w.shape[1]]]


@given(st.integers(0, 70), st.integers(1, 40), st.integers(1, 40), st.sampled_from(LAYOUTS), st.booleans())
def test_products_and_gradients_are_torchs_in_any_layout(rows, inputs, outputs, layout, biased):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, back = (
        torch.randn(shape, generator=generator)
        for shape in ((inputs, 2, rows), (outputs, inputs), (outputs, 2), (rows, 2, outputs))
    )
    x, bias = x.transpose(0, 2).requires_grad_(), bias[:, 0] if biased else None
    found, expected = linear(x, layout(weight), bias), F.linear(x, weight, bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, x, back) for each in (found, expected)))


def test_without_bfloat16_units_products_and_gradients_are_float32s_rounded(monkeypatch):
    monkeypatch.setattr("mechbias.model.kernels.cpu_has_bfloat16", lambda: False)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, back = (
        torch.randn(shape, generator=generator).bfloat16() for shape in ((5, 64), (32, 64), (32,), (5, 32))
    )
    found = linear(x.requires_grad_(), weight, bias)
    torch.testing.assert_close(found, F.linear(x.float(), weight.float(), bias.float()).bfloat16())
    torch.testing.assert_close(torch.autograd.grad(found, x, back)[0], (back.float() @ weight.float()).bfloat16())


def test_the_last_positions_of_a_batch_share_one_product():
    """As in generation. A batched product would copy the whole vocabulary's weights for each row."""
    states, weight = torch.ones(8, 5, 16, dtype=torch.float16), torch.ones(100, 16, dtype=torch.float16)
    with FlopCounterMode(display=False) as counter:
        linear(states[:, -1:], weight)
    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.aten.mm]
