# For mmdet's detectors with no pretrained weights: six times its usual schedule, and AdamW
custom_imports = dict(imports=["r2mm"])

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=72, val_interval=6)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(
    type="OptimWrapper",
    constructor="DecayFiltersOnly",
    optimizer=dict(type="AdamW", lr=4e-4, weight_decay=0.05),
    clip_grad=dict(max_norm=35),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, end=1000, by_epoch=False),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
auto_scale_lr = dict(enable=False, base_batch_size=16)
