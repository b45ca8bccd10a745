"""Make mmengine use the device that we chose, and start its process group to match."""

import atexit
import os
from collections.abc import Mapping
from datetime import timedelta

import mmengine.device.utils
import torch
from mmengine.dist import init_dist, is_distributed

from r2mm.errors import UserError

_FROM_MPI = dict(RANK="RANK", WORLD_SIZE="SIZE", LOCAL_RANK="LOCAL_RANK", LOCAL_WORLD_SIZE="LOCAL_SIZE")


def use_device(device: torch.device, launcher: str, dist_cfg: Mapping | None = None) -> None:
    mmengine.device.utils.DEVICE = device.type
    if launcher == "none" or is_distributed():
        if device.index is not None and device.type == "cuda":
            torch.cuda.set_device(device)
        return
    if launcher == "mpi":  # mmengine leaves this out, and then its own wrapper asks for it
        if "OMPI_COMM_WORLD_RANK" not in os.environ:
            raise UserError("--launcher mpi needs Open MPI's mpirun")
        os.environ |= {ours: os.environ.get(f"OMPI_COMM_WORLD_{theirs}", "1") for ours, theirs in _FROM_MPI.items()}
        os.environ.setdefault("MASTER_PORT", "29500")
        if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    if "RANK" not in os.environ and (launcher == "pytorch" or device.type != "cuda"):
        raise UserError(
            f"--launcher {launcher} on {device.type} needs torchrun: use tools/dist_train.sh or dist_test.sh"
        )
    settings = dict(dist_cfg or {})
    try:
        if device.type == "cuda":
            init_dist(launcher, **settings)
        else:
            # mmengine's launchers all select a GPU, and every config of mmdet names NCCL, which has no CPU form.
            backend = settings.pop("backend", "nccl").replace("nccl", "gloo")
            timeout = timedelta(seconds=settings.pop("timeout", 1800))
            torch.distributed.init_process_group(backend, timeout=timeout, **settings)
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        raise UserError(f"cannot start the processes with env_cfg.dist_cfg={dict(dist_cfg or {})}: {error}") from None
    atexit.register(torch.distributed.destroy_process_group)
