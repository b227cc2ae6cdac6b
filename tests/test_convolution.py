"""The CPU's quicker convolutions against PyTorch's own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from oidet.detectors.ops import convolution, winograd


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad(output, inputs, weights)]


@pytest.mark.parametrize("size", [(8, 12), (13, 7), (1, 2)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_winograd_and_its_gradients_in_several_bands_and_parts(size, layout, monkeypatch):
    monkeypatch.setattr(winograd, "TILES", 3)
    monkeypatch.setattr(winograd, "CHANNELS", 4)
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape).to(memory_format=layout) for shape in [(2, 5, *size), (9, 5, 3, 3)]
    ]
    inputs = [x.requires_grad_() for x in (*inputs, torch.randn(9))]
    ours, theirs = winograd.winograd(*inputs).relu_(), F.conv2d(*inputs, padding=1).relu()
    assert ours.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(
        with_gradients(ours, inputs), with_gradients(theirs, inputs), rtol=0, atol=2e-4
    )


@pytest.mark.parametrize(
    ("form", "rerouted"),
    [
        ({"bias": False}, True),
        ({"stride": 2}, True),
        ({"stride": (1, 2)}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"padding_mode": "reflect"}, False),
    ],
)
def test_a_rerouted_layer_computes_what_it_did(form, rerouted):
    torch.manual_seed(0)
    layer = nn.Conv2d(64, 64, 3, padding=1, **form)
    x = torch.randn(1, 64, 23, 24, requires_grad=True)
    before = with_gradients(layer(x), [x, *layer.parameters()])
    convolution.reroute(layer)
    assert isinstance(layer, convolution.Convolution) == rerouted
    after = with_gradients(layer(x), [x, *layer.parameters()])
    torch.testing.assert_close(after, before, rtol=0, atol=1e-3)
