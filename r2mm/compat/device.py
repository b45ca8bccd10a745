"""Make mmengine use the device that we chose, and start its process group to match."""

import os

import mmengine.device.utils
import torch
from mmengine.dist import init_dist, is_distributed


def use_device(device: torch.device, launcher: str) -> None:
    mmengine.device.utils.DEVICE = device.type
    if launcher == "none" or is_distributed():
        if device.index is not None and device.type == "cuda":
            torch.cuda.set_device(device)
    elif device.type == "cuda":
        init_dist(launcher, backend="nccl")
    else:
        # mmengine's launchers all select a GPU; torchrun's variables are enough for gloo.
        os.environ.setdefault("LOCAL_RANK", "0")
        torch.distributed.init_process_group("gloo")
