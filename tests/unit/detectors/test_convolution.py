"""The CPU's quicker convolutions against PyTorch's own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck

from oidet.detectors.backbones.folding import FixedStatisticsNorm, FoldingBottleneck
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


@pytest.mark.parametrize("slow_products", [False, True])
@pytest.mark.parametrize(("channels", "side", "stride"), [(128, 33, 1), (1100, 5, 1), (1100, 9, 2)])
def test_every_route_of_predicting_agrees(channels, side, stride, slow_products, monkeypatch):
    monkeypatch.setattr(convolution, "SLOW_PRODUCTS", slow_products)
    torch.manual_seed(0)
    x, layer = torch.randn(2, 128, side, side), nn.Conv2d(128, channels, 3, stride, padding=1)
    with torch.no_grad():
        ours = convolution.convolve(x, layer.weight, layer.bias, stride)
        torch.testing.assert_close(ours, layer(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("norm", [FixedStatisticsNorm, nn.BatchNorm2d])
def test_a_folding_block_computes_what_torchvisions_does(stride, norm):
    torch.manual_seed(0)
    shortcut = nn.Sequential(nn.Conv2d(16, 16, 1, 2, bias=False), norm(16)) if stride > 1 else None
    block = FoldingBottleneck(16, 4, stride, shortcut, norm_layer=norm)
    for layer in block.modules():
        if isinstance(layer, norm):
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(values, 0.1, 1)
    inputs = [torch.randn(2, 16, 9, 8, requires_grad=True), *block.parameters()]
    ours, theirs = block(inputs[0]), Bottleneck.forward(block, inputs[0])
    torch.testing.assert_close(
        with_gradients(ours, inputs), with_gradients(theirs, inputs), rtol=1e-4, atol=1e-4
    )
