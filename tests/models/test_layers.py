import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import r2mm
from r2mm import layers
from r2mm.evaluation.analysis.costs import costs
from r2mm.evaluation.analysis.equivariance import equivariance_errors, fit_norms
from r2mm.layers import Group, turn
from r2mm.layers.filters import FilterRotation
from r2mm.layers.kernels.routes import Routes
from r2mm.models.detector import sbdet

AT_ZERO = Group(sigma=0.0)
LAYERS = {
    "pointwise": lambda group: layers.PointwiseGConv(4, 3, group),
    "depthwise": lambda group: layers.DepthwiseGConv(4, group=group),
    "full": lambda group: layers.FullGConv(4, 3, group=group),
    "R2GConv": lambda group: layers.R2GConv(4, 3, group=group),
    "R2GUp": lambda group: layers.R2GUp(4, 3, group),
    "R2GCBA3x3": lambda group: layers.R2GCBA3x3(4, 3, group=group),
    "LightDown": lambda group: layers.LightDown(4, 3, 1, group),
    "R2GCBA1x1": lambda group: layers.R2GCBA1x1(4, 3, group),
    "R2NetBlock": lambda group: layers.R2NetBlock(4, 4, 2, group),
    "GSPPF": lambda group: layers.GSPPF(4, group),
    "TransferBlock": lambda group: layers.TransferBlock(4, 8, group),
}


def error(layer, x, quarters=1, in_order=4, order=4):
    expected = turn(layer(x), quarters, order)
    return float(((layer(turn(x, quarters, in_order)) - expected).norm() / expected.norm()).detach())


@pytest.mark.parametrize("size", [2, 3, 5])
def test_at_zero_orientation_i_is_the_filter_turned_i_times(size):
    weight = torch.randn(2, 3, size, size)
    expected = torch.stack([weight.rot90(i, (2, 3)) for i in range(4)])
    assert torch.equal(FilterRotation(size, AT_ZERO)(weight), expected)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("group", "quarters"), [(AT_ZERO, 1), (Group("strict", group_order=2), 2), (Group("strict", group_order=8), 1)]
)
def test_stride_one_layers_are_equivariant(name, group, quarters):
    x = torch.randn(2, 4 * group.order, 6, 9, dtype=torch.float64)
    assert error(LAYERS[name](group).double(), x, quarters, group.order, group.order) < (
        1e-6 if group.order == 8 else 1e-12
    )


def test_delta_relaxes_the_symmetry():
    assert error(layers.R2GConv(4, 3), torch.randn(1, 16, 8, 8)) > 0.02


@given(st.integers(3, 12), st.integers(3, 12), st.booleans())
def test_strided_layers_are_equivariant_if_centered_or_at_odd_sizes(height, width, centered):
    group = Group("strict", centered)
    stem = torch.nn.Sequential(layers.LiftingGConv(3, 2, 3, 1, group), layers.R2GConv(2, 2, 3, 2, group)).double()
    exact = error(stem, torch.randn(1, 3, height, width, dtype=torch.float64), 2, in_order=1) < 1e-12
    assert exact == (centered or height % 2 == width % 2 == 1)


@given(st.integers(3, 14), st.integers(3, 14))
def test_a_stem_of_stride_4_is_equivariant_at_any_size_and_fuses(height, width):
    stem = layers.R2Lifting(3, 2, 4, Group("strict", centered=True), kernel_size=5).double().eval()
    x = torch.randn(1, 3, height, width, dtype=torch.float64)
    assert stem(x).shape[2:] == (-(-height // 4), -(-width // 4))
    assert error(stem, x, in_order=1) < 1e-12
    torch.testing.assert_close(r2mm.fuse(stem)(x), stem(x))


def test_the_small_detector_is_light_throughout():
    model = sbdet("t", 10, exact=True)
    assert model.exact and model.bbox_head.light
    assert sum(p.numel() for p in model.parameters()) == 356_110


def test_delta_trains_from_zero_under_an_optimiser_that_gathers_weights_and_biases():
    layer = layers.R2GConv(2, 2, group=AT_ZERO)
    gathered = [getattr(m, name) for m in layer.modules() for name in ("weight", "bias") if hasattr(m, name)]
    layer(torch.randn(2, 8, 5, 5)).square().sum().backward()
    torch.optim.SGD(gathered, 0.01).step()
    assert layer.depthwise.rotate.delta.bias.abs().min() > 0


def test_nothing_is_cached_between_modes():
    layer, x = layers.R2GCBA3x3(2, 2), torch.randn(2, 8, 5, 5)
    keys = list(layer.state_dict())
    before = layer.eval()(x)
    layer.conv.depthwise.rotate.delta.bias.data += 0.1
    assert list(layer.state_dict()) == keys and not torch.allclose(layer(x), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_builds_filters_in_float32(dtype):
    layer = layers.R2GCBA3x3(2, 2, 2)
    exact = layer.conv.depthwise.filter()
    with torch.autocast("cpu", dtype):
        assert torch.equal(layer.conv.depthwise.filter(), exact)
        y = layer(torch.randn(2, 8, 6, 6, requires_grad=True))
    y.float().square().sum().backward()
    assert y.dtype == dtype and all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize(
    ("options", "exact"),
    [(dict(exact=True), True), (dict(size="t", exact=True), True), (dict(equivariance="strict"), False)],
)
def test_only_the_exact_detector_is_equivariant_at_every_row(options, exact):
    torch.manual_seed(0)
    images = torch.rand(2, 3, 64, 96, dtype=torch.float64)
    model = fit_norms(sbdet(num_classes=3, **options).double(), images)
    errors = equivariance_errors(model, images[:1]).values()
    assert max(errors) < 1e-10 if exact else min(errors) > 0.01


@pytest.mark.parametrize("classes", [1, 3, 20, 80])
def test_the_exact_detector_has_no_more_parameters(classes):
    exact, paper = (sum(p.numel() for p in sbdet("n", classes, exact).parameters()) for exact in (True, False))
    assert exact < paper


@pytest.mark.parametrize(
    "options",
    [
        dict(exact=True),
        dict(size="t", exact=True),
        dict(size="t"),
        dict(equivariance="none"),
        dict(group_order=2),
        dict(group_order=8),
    ],
)
def test_every_form_fuses(options):
    torch.manual_seed(0)
    images = torch.rand(4, 3, 64, 64)
    model = fit_norms(sbdet(num_classes=2, **options), images)
    fused = r2mm.fuse(r2mm.fuse(model, Routes(64, 20, odd_depthwise=True)))
    torch.testing.assert_close(fused(images), model(images), rtol=1e-3, atol=0.02)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())


def test_true_flops_include_the_group_convolutions():
    counted = costs(sbdet("n"), 3, 640)
    assert [round(counted[row][2] / 1e9, 1) for row in ("25", "total")] == [3.6, 30.6]


@pytest.mark.parametrize("options", [dict(equivariance="exact"), dict(group_order=3), dict(sigma=-1)])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Group(**options)
