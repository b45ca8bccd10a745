# Faster R-CNN on R2Net-n, from scratch on COCO
_base_ = [
    "mmdet::_base_/models/faster-rcnn_r50_fpn.py",
    "mmdet::_base_/datasets/coco_detection.py",
    "mmdet::_base_/default_runtime.py",
    "../_base_/from_scratch.py",
]

model = dict(
    backbone=dict(_delete_=True, type="R2Net", size="n"),
    neck=dict(in_channels=[128, 256, 512, 512], norm_cfg=dict(type="GN", num_groups=32)),
)
