"""Replay a network's forward and backward passes as CUDA graphs.

These networks launch thousands of short kernels a step, which takes Python several times longer than the GPU
needs to run them. Unlike ``torch.cuda.make_graphed_callables``, this can start inside DDP, under autocast and
gradient accumulation, and runs no extra steps that would move the norms' statistics.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_flatten, tree_unflatten

MAX_SHAPES = 2  # the full batch, and an epoch's last


class _Capture:
    def __init__(self, module: nn.Module, method: str, images: Tensor, pool: Any) -> None:
        trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.parameters = list(trained.values())
        # The same memory under new leaves: the real ones carry DDP's hooks and the default stream.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in trained.items()}
        self.images, self.forward, self.backward = images.clone(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        settings = dict(pool=pool, capture_error_mode="thread_local")  # the loader's thread pins memory meanwhile
        mixed, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        with _reparametrize_module(module, leaves):
            with torch.cuda.graph(self.forward, **settings), torch.autocast("cuda", dtype, mixed, False):
                outputs, self.structure = tree_flatten(getattr(module, method)(self.images))
            self.output_grads = [torch.empty_like(output) for output in outputs]
            with (
                torch.cuda.graph(self.backward, **settings),
                torch.autocast("cuda", enabled=False, cache_enabled=False),
            ):
                grads = torch.autograd.grad(outputs, list(leaves.values()), self.output_grads)
                self.grads = torch.cat([grad.flatten() for grad in grads])
        self.outputs = [output.detach() for output in outputs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: "GraphReplay", capture: _Capture, images: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.owner, ctx.capture, ctx.call = owner, capture, owner.calls
        capture.images.copy_(images)
        capture.forward.replay()
        return tuple(output.detach() for output in capture.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        capture = ctx.capture
        if ctx.call != ctx.owner.calls:
            raise RuntimeError("a second forward pass has replaced this one's activations: set cuda_graphs=False")
        for static, grad in zip(capture.output_grads, grads, strict=True):
            static.copy_(grad)
        capture.backward.replay()
        # A copy, since autograd keeps what it is given as `.grad`, and the next replay would overwrite it.
        pieces = capture.grads.clone().split([parameter.numel() for parameter in capture.parameters])
        return None, None, None, *map(Tensor.view_as, pieces, capture.parameters)


class GraphReplay:
    """Calls ``module.method(images)``: directly for a new shape, which warms it up, and then by replay."""

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.module, self.method, self.calls = module, method, 0
        self.captures: dict[tuple, _Capture | None] = {}
        self.pool = torch.cuda.graph_pool_handle()
        self.synchronizes = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())

    def __call__(self, images: Tensor) -> Any:
        key = (images.shape, images.dtype, torch.is_autocast_enabled("cuda"))
        learning = self.module.training and torch.is_grad_enabled() and not self.synchronizes
        if not learning or key not in self.captures:
            if learning and len(self.captures) < MAX_SHAPES:
                self.captures[key] = None
            return getattr(self.module, self.method)(images)
        capture = self.captures[key] = self.captures[key] or _Capture(self.module, self.method, images, self.pool)
        self.calls += 1
        return tree_unflatten(_Replay.apply(self, capture, images, *capture.parameters), capture.structure)
