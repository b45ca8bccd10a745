"""The compiled kernels against torch's operators in float64, and the cases in which they must stand aside."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparing import relative_error
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import r2mm
from r2mm.inference.fused_layers import SiLU
from r2mm.layers import NormAct, R2GCBA3x3, R2NetBlock
from r2mm.layers.conv import PointwiseGConv
from r2mm.layers.kernels import routes as execution
from r2mm.layers.kernels.backends import cpu_kernels_for
from r2mm.layers.kernels.routes import Routes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are for Linux")
GPU_TYPES = (torch.float32, torch.bfloat16, torch.float16)
PLACES = [("cpu", torch.float32), *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in GPU_TYPES)]


@pytest.fixture(autouse=True, scope="module")
def seeded():
    torch.manual_seed(0)


def fused_block():
    torch.manual_seed(0)
    return (
        r2mm.fuse(R2NetBlock((3, 5), 12, 2), Routes(fourier_from=0)),
        torch.randn(2, 12, 5, 7),
        torch.ones(2, 20, 5, 7),
    )


def test_float32_on_a_cpu_has_the_kernels():
    x = torch.ones(1, 1, 1, 1)
    assert cpu_kernels_for([x]) and not cpu_kernels_for([x.double()])


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("shape", [(2, 8, 5, 28), (3, 48, 33, 68), (2, 1280, 7, 7), (8, 16, 160, 160), (2, 3, 1, 5)])
def test_the_norm_equals_batch_norm_and_silu(shape, device, dtype):
    torch.manual_seed(0)
    x = (torch.randn(shape, device=device) + 5).to(dtype)
    grad = torch.randn(shape, device=device).to(dtype)
    results = []
    for precision in (dtype, torch.float64):
        torch.manual_seed(1)
        layer = NormAct(shape[1], 1).to(device, torch.promote_types(precision, torch.float32))
        layer.bn.weight.data.copy_(torch.rand(shape[1]) + 0.5)
        layer.bn.bias.data.copy_(torch.rand(shape[1]) - 0.5)
        leaf = x.to(precision, copy=True).requires_grad_()
        y = layer(leaf) if precision == dtype else F.silu(layer.bn(leaf))
        y.backward(grad.to(precision))
        results.append([y, leaf.grad, layer.bn.weight.grad, layer.bn.bias.grad, *layer.bn.buffers()])
    for ours, exact in zip(*results, strict=True):
        assert relative_error(ours, exact) < (2e-5 if dtype == torch.float32 else 4e-3)


@pytest.mark.parametrize("pixel", [(0, 0), (128, 128)])
def test_one_bright_pixel_in_a_dark_batch_keeps_its_variance(pixel):
    x = torch.zeros(8, 2, 256, 256)
    x[0, :, pixel[0], pixel[1]] = 255
    assert relative_error(NormAct(2, 1)(x), NormAct(2, 1).double()(x.double())) < 1e-5


INTERPRETED = """
import torch, torch.nn.functional as F
from r2mm.layers.kernels import norm_triton
norm_triton.TILE, norm_triton.MAX_PARTIAL_SUMS = 1024, 4  # several tiles for each of several programs
torch.manual_seed(0)
dark = torch.rand(3, 6, 67, 45) / 100
dark[0, :, 0, 0] = 3
for x in (dark, torch.randn(3, 6, 67, 45) + 300, torch.randn(1, 8, 1, 3)):
    grad, results = torch.randn_like(x), []
    for dtype in (torch.float32, torch.float64):
        leaf, norm = x.to(dtype, copy=True).requires_grad_(), torch.nn.BatchNorm2d(x.shape[1], momentum=1.0).to(dtype)
        ours = dtype == torch.float32
        y = norm_triton.TritonNormSiLU.apply(leaf, norm.weight, norm.bias, norm) if ours else F.silu(norm(leaf))
        y.backward(grad.to(dtype))
        results.append([norm.running_var, norm.running_mean, y, leaf.grad, norm.weight.grad, norm.bias.grad])
    print(*(float(((a - b).norm() / b.norm()).detach()) for a, b in zip(*results)))
"""


def test_tritons_norm_keeps_its_variance_with_a_bright_first_pixel_or_a_large_mean(root):
    pytest.importorskip("triton")
    interpreted = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", INTERPRETED], cwd=root, env=interpreted, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    errors = torch.tensor([list(map(float, line.split())) for line in done.stdout.splitlines()])
    assert errors.shape == (3, 6) and errors[:, :2].max() < 2e-6 and errors.max() < 2e-4, errors


@pytest.mark.parametrize(
    ("owner", "name"), [(torch._ops, "_len_torch_dispatch_stack_pre_dispatch"), (torch._C, "_has_storage")]
)
def test_torchs_operators_run_if_a_private_name_is_gone(owner, name, monkeypatch):
    (block, x, skip), norm = fused_block(), NormAct(3, 4)
    expected = block(x, skip), norm(x)
    monkeypatch.delattr(owner, name)
    assert cpu_kernels_for([x]) is None
    torch.testing.assert_close((block(x, skip), norm(x)), expected)


@pytest.mark.parametrize("twist", ["eval pass first", "counted forward", "counted backward", "zero gradient"])
def test_unusual_backward_passes_match_float64(twist):
    results = []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(0)
        layer, x = R2GCBA3x3(96, 96, 2).to(dtype), torch.randn(4, 384, 2, 2).to(dtype).requires_grad_()
        before = layer.eval()(x) if twist == "eval pass first" else 0
        with FlopCounterMode(display=False) if twist == "counted forward" else nullcontext():
            y = layer.train()(x)
        with FlopCounterMode(display=False) if twist == "counted backward" else nullcontext():
            (y.sgn() if twist == "zero gradient" else y - before).sum().backward()
        results.append(x.grad)
    assert relative_error(*results) < 1e-4


def test_a_norm_may_keep_no_statistics():
    layer, x = NormAct(3, 1), torch.randn(2, 3, 4, 4)
    expected = layer(x)
    layer.bn.track_running_stats, layer.bn.running_mean, layer.bn.running_var = False, None, None
    torch.testing.assert_close(layer(x), expected)


def test_silu_is_precise_at_every_size_and_passes_on_what_is_not_finite():
    x = torch.cat([torch.linspace(-50, 50, 10_001), torch.tensor([-1e6, 1e30, torch.inf, torch.nan])])
    y = SiLU()(x.clone().view(1, 5, -1, 1)).flatten()
    torch.testing.assert_close(y.double(), F.silu(x.double()), rtol=5e-7, atol=1e-11, equal_nan=True)


@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 70), st.integers(1, 70))
def test_the_fourier_route_has_the_outputs_and_gradients_of_the_dense_filter(batch, side, inputs, outputs):
    x, layer, results = torch.randn(batch, 4 * inputs, side, 2 * side)[..., ::2], PointwiseGConv(inputs, outputs), []
    for dtype in (torch.float32, torch.float64):
        leaves = leaf, weight = [one.to(dtype).detach().requires_grad_() for one in (x, layer.weight)]
        if dtype == torch.float32:
            y = execution._FourierConv.apply(leaf, execution.fourier_filter(weight), 1).mul_(2)
        else:
            y = 2 * F.conv2d(leaf, execution.dense_filter(weight, layer.rolls.double()))
        plain = torch.autograd.grad(y.square().sum(), leaves, retain_graph=True)
        (first,) = torch.autograd.grad(y.square().sum(), leaf, create_graph=True)
        results.append([y, *plain, first, *torch.autograd.grad(first.square().sum(), leaves)])
    assert max(map(relative_error, *results)) < 2e-6


@given(st.integers(1, 20), st.integers(1, 20), st.integers(2, 12), st.integers(1, 3), st.integers(1, 9))
def test_a_fused_block_joins_and_splits_maps_of_any_widths(first, second, hidden, depth, side):
    block = R2NetBlock((first, second), hidden * max(depth, 2), depth).eval()
    for norm in (module for module in block.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.bias.data.normal_()
    maps = [torch.randn(2, 4 * fields, side, 5) for fields in (first, second)]
    found = r2mm.fuse(block, Routes(fourier_from=0))(*maps)
    assert relative_error(found, block.double()(*(x.double() for x in maps))) < 2e-6


def test_results_repeat_on_any_number_of_threads():
    x, before, results = torch.randn(3, 24, 33, 17, requires_grad=True), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            y = NormAct(6, 4)(x)
            results.append(torch.cat([y, *torch.autograd.grad(y, x, x)]))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(results[0], other) for other in results)


def test_maps_that_do_not_fit_are_refused():
    block, x, skip = fused_block()
    with pytest.raises(ValueError, match="do not fit"):
        block(x, skip[:, :, :4])
    with pytest.raises(ValueError, match="two maps"):
        block(torch.cat([x, skip], 1))
    with pytest.raises(ValueError, match="4 fields was given 5"):
        NormAct(4, 4)(skip)


@pytest.mark.parametrize(
    "record",
    [
        lambda block, inputs: torch.jit.script(block),
        lambda block, inputs: torch.jit.trace(block, inputs),
        lambda block, inputs: make_fx(block)(*inputs),
        lambda block, inputs: make_fx(block, pre_dispatch=True)(*inputs),
        lambda block, inputs: torch.export.export(block, inputs).module(),
        lambda block, inputs: lambda *maps: torch.vmap(block)(*(x[None] for x in maps))[0],
    ],
    ids=["script", "trace", "make_fx", "pre_dispatch", "export", "vmap"],
)
def test_a_recording_of_a_fused_model_misses_nothing(record):
    block, x, skip = fused_block()
    torch.testing.assert_close(record(block, (x, skip))(-x, 2 * skip), block(-x, 2 * skip))


def test_a_fused_model_gives_gradients_for_its_input():
    block, x, skip = fused_block()
    (found,) = torch.autograd.grad(block(x.requires_grad_(), skip).sum(), x)
    (exact,) = torch.autograd.grad(block.double()(x.double(), skip.double()).sum(), x)
    assert relative_error(found, exact) < 1e-5


def test_gradients_can_be_batched():
    layer, x = r2mm.layers.R2GCBA1x1(96, 96).eval(), torch.randn(1, 384, 1, 2, requires_grad=True)
    y, grads = layer(x), torch.randn(3, 1, 384, 1, 2)
    gradient = partial(torch.autograd.grad, y, x, retain_graph=True)
    expected = torch.stack([gradient(grad)[0] for grad in grads])
    torch.testing.assert_close(torch.vmap(gradient)(grads)[0], expected)


def test_a_short_job_loads_no_library_but_torch_and_a_long_one_gets_the_kernels(root):
    code = """import sys, torch, r2mm
from r2mm.layers.kernels import backends
from r2mm.models.detector import sbdet
model, x = r2mm.fuse(sbdet('t', 2, exact=True)), torch.rand(1, 3, 64, 64)
backends.BREAK_EVEN = 2_000_000
with backends.cpu_kernels_deferred():
    first = model(x)
    print(sorted({'numba', 'timm', 'torchvision', 'mmdet', 'mmengine'} & set(sys.modules)))
    torch.testing.assert_close([model(x) for _ in range(20)][-1], first)
    print('numba' in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.stdout == "[]\nTrue\n", done.stderr


def test_a_forked_worker_can_run_a_model():
    block, x, skip = fused_block()
    expected = block(x, skip)

    def work():
        torch.set_num_threads(1)  # as a DataLoader does
        os._exit(not torch.allclose(block(x, skip), expected, atol=1e-6))

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("setup", "compiled"),
    [
        ("sys.modules['numba'] = None", False),
        ("os.environ['NUMBA_DISABLE_JIT'] = '1'", False),
        ("from numba.core import caching; caching.CacheImpl._locator_classes = []", True),
    ],
    ids=["no Numba", "switched off", "no cache folder"],
)
def test_a_model_runs_whatever_the_state_of_numba(setup, compiled, root):
    code = f"""import os, sys, torch; {setup}
import r2mm
layer, x = r2mm.layers.R2GCBA3x3(2, 2).eval(), torch.randn(1, 8, 4, 4)
print(torch.allclose(r2mm.fuse(layer)(x), layer(x), atol=1e-6), 'r2mm.layers.kernels.cpu' in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.stdout == f"True {compiled}\n", done.stderr
