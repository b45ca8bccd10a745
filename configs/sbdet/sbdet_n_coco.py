# SBDet-n on COCO, with YOLOv8's recipe
_base_ = "../_base_/sbdet.py"

train_dataloader = dict(dataset=dict(data_root="data/coco"))
test_dataloader = dict(dataset=dict(split="val"))

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=300, val_interval=5)
global_batch = 64  # gradients are summed up to this many images, however many processes share them
optim_wrapper = dict(
    type="AutocastOptimWrapper",
    constructor="DecayFiltersOnly",
    dtype="auto",
    sum_gradients=True,
    optimizer=dict(type="SGD", lr=0.01, momentum=0.937, nesterov=True, weight_decay=5e-4, foreach=True),
    clip_grad=dict(max_norm=10),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-4, end=3, convert_to_iter_based=True),
    dict(type="LinearMomentum", start_factor=0.8 / 0.937, end=3, convert_to_iter_based=True),
    dict(type="LinearLR", start_factor=1.0, end_factor=0.01, by_epoch=False),
]
custom_hooks = [dict(type="EMAHook", ema_type="RampedEMA", momentum=1e-4, ramp=2000)]
default_hooks = dict(logger=dict(interval=50))
env_cfg = dict(cudnn_benchmark=True)
