"""Run any mmdet detector on a batch of pixels."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from torch import Tensor


class MMDetRuntime:
    """Gives each image's boxes and scores by class, as our networks do, but after the detector's own NMS."""

    def __init__(self, network: Any, device: torch.device, classes: int, half: bool) -> None:
        self.network, self.device, self.classes, self.half = network, device, classes, half
        settings = [getattr(part, "test_cfg", None) or {} for part in network.modules()]
        self.limits = [cfg for cfg in settings if "score_thr" in cfg]  # a proposal network has none, and keeps its own
        self.proposals = settings[0].get("rpn", {}).get("max_per_img", np.inf)

    def set_limits(self, min_score: float, limit: int | None) -> None:
        for settings in self.limits:
            settings.update(score_thr=min_score, max_per_img=limit or 100_000)
            settings["nms_pre"] = max(settings.get("nms_pre", 0), 10 * settings["max_per_img"])

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> tuple[list[Tensor], list[Tensor]]:
        meta = dict(img_shape=pixels.shape[1:3], ori_shape=pixels.shape[1:3], scale_factor=(1.0, 1.0))
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        images = images.flip(1) if images.shape[1] == 3 else images  # mmdet's order
        batch = dict(inputs=list(images), data_samples=[DetDataSample(metainfo=meta) for _ in images])
        with torch.autocast(self.device.type, enabled=self.half):
            found = [result.pred_instances for result in self.network.test_step(batch)]
        if any((one.scores > 0.25).sum() > self.proposals / 2 for one in found):
            warnings.warn(f"an image may have more objects than this model's {self.proposals} proposals", stacklevel=2)
        scores = [F.one_hot(one.labels, self.classes) * one.scores[:, None].float() for one in found]
        return [one.bboxes.float() for one in found], scores
