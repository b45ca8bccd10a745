"""Each runtime's own rewrites leave the result as it was."""

import copy

import pytest
import torch
from networks import write_model

import r2mm
from r2mm.inference.fuse import fuse
from r2mm.inference.fused_layers import PackedConv2d
from r2mm.inference.loading import network_with
from r2mm.layers.kernels.routes import ROUTES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.pth")


@pytest.fixture(scope="module")
def network(model):
    return network_with(r2mm.Detector(model, "cpu").card, torch.load(model)["state_dict"], model).eval()


@torch.no_grad()
def test_packed_filters_suit_any_later_shape_and_a_copy(model, network):
    packed = r2mm.Detector(model, "cpu").run.network
    if not any(isinstance(layer, PackedConv2d) for layer in packed.modules()):
        pytest.skip("filters are packed on x86 only")
    for shape in ((1, 3, 64, 64), (3, 3, 160, 96), (1, 3, 32, 224)):
        images = torch.rand(shape, generator=torch.manual_seed(0)).contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(packed(images), network(images), atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(copy.deepcopy(packed)(images), packed(images))


@pytest.mark.parametrize("name", ROUTES)
@torch.no_grad()
def test_every_set_of_routes_gives_the_networks_outputs(network, name):
    images = torch.rand(2, 3, 96, 64, generator=torch.manual_seed(0))
    torch.testing.assert_close(fuse(network, ROUTES[name])(images), network(images), atol=2e-3, rtol=1e-3)
