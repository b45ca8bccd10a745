"""Make mmengine use the device that we chose, and start its process group to match."""

import atexit
import os

import mmengine.device.utils
import torch
from mmengine.dist import init_dist, is_distributed

from r2mm.errors import UserError


def use_device(device: torch.device, launcher: str) -> None:
    mmengine.device.utils.DEVICE = device.type
    if launcher == "none" or is_distributed():
        if device.index is not None and device.type == "cuda":
            torch.cuda.set_device(device)
        return
    if "RANK" not in os.environ and (launcher == "pytorch" or device.type != "cuda"):
        raise UserError(
            f"--launcher {launcher} on {device.type} needs torchrun: use tools/dist_train.sh or dist_test.sh"
        )
    if device.type == "cuda":
        init_dist(launcher, backend="nccl")
    else:
        # mmengine's launchers all select a GPU; torchrun's variables are enough for gloo.
        torch.distributed.init_process_group("gloo")
    atexit.register(torch.distributed.destroy_process_group)
