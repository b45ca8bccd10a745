# RTMDet-tiny on R2Net-n, from scratch on COCO, with its own 300-epoch schedule
_base_ = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
custom_imports = dict(imports=["r2mm"])

model = dict(
    backbone=dict(_delete_=True, type="R2Net", size="n", out_indices=(1, 2, 3)),
    neck=dict(in_channels=[256, 512, 512]),
)
