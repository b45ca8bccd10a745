# The recipe for a few hundred images
_base_ = "sbdet.py"

model = dict(bbox_head=dict(box_slope=0.5))
_base_.train_dataloader.dataset.pipeline[0].update(close_last="auto")

# Small data needs many updates, so there is no accumulation, and the average forgets fast.
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs="auto", val_interval="auto")
optim_wrapper = dict(
    type="AutocastOptimWrapper",
    constructor="DecayFiltersOnly",
    dtype="auto",
    optimizer=dict(type="AdamW", lr=0.002, weight_decay=0.05, fused=True),
    clip_grad=dict(max_norm=100),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, end="auto", by_epoch=False),
    dict(type="LinearLR", start_factor=1.0, end_factor=0.01, by_epoch=False),
]
custom_hooks = [dict(type="EMAHook", ema_type="RampedEMA", momentum=0.01, ramp=200)]
