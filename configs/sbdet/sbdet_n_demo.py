# SBDet-n on the scenes that `r2mm demo` generates
_base_ = "../_base_/small_data.py"

model = dict(bbox_head=dict(num_classes=3))
input_size = 96
train_dataloader = dict(batch_size=8)
_base_.train_dataloader.dataset.pipeline[0].update(mosaic=0.0, scale=0.15, translate=0.05)
train_cfg = dict(max_epochs=7, val_interval=2)
default_hooks = dict(logger=dict(interval=25))
