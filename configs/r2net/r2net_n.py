# R2Net-n on your own folder of class folders; model.name takes any model of timm
_base_ = "../_base_/runtime.py"

model = dict(
    type="TimmClassifier",
    name="r2net_n",
    num_classes=1000,  # training takes the classes from the data
    options=dict(),  # for timm.create_model
    augment=dict(shift=0.1, zoom=0.2, flip=0.5, colour=0.2),
    label_smoothing=0.1,
)
input_size = 128

train_dataloader, val_dataloader, test_dataloader = (
    dict(
        batch_size=32,
        num_workers="auto",
        sampler=dict(type="DefaultSampler", shuffle=split == "train", round_up=split == "train"),
        collate_fn=dict(type="already_collated"),
        dataset=dict(type="ClassificationFolder", data_root=None, split=split),
    )
    for split in ("train", "val", "test")
)
val_evaluator = dict(type="TopKMetric")
test_evaluator = dict(type="TopKMetric")

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs="auto", val_interval="auto")
optim_wrapper = dict(
    type="AutocastOptimWrapper",
    constructor="DecayFiltersOnly",
    dtype="auto",
    optimizer=dict(type="AdamW", lr=0.003, weight_decay=0.05, fused=True),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, end="auto", by_epoch=False),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
