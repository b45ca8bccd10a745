# RetinaNet on R2Net-n, from scratch on COCO
_base_ = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
custom_imports = dict(imports=["r2mm"])

model = dict(
    backbone=dict(_delete_=True, type="R2Net", size="n"),
    neck=dict(in_channels=[128, 256, 512, 512], norm_cfg=dict(type="GN", num_groups=32)),
)

# With no pretrained weights: six times mmdet's schedule, and AdamW.
train_cfg = dict(max_epochs=72, val_interval=6)
optim_wrapper = dict(
    constructor="DecayFiltersOnly",
    optimizer=dict(_delete_=True, type="AdamW", lr=4e-4, weight_decay=0.05),
    clip_grad=dict(max_norm=35),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, end=1000, by_epoch=False),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
