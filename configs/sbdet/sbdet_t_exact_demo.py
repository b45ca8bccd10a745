# The small exact detector on the scenes that `r2mm demo` generates
_base_ = "sbdet_t_exact.py"

model = dict(bbox_head=dict(num_classes=3))
input_size = 96
tiling = dict(scale=0.375)
train_dataloader = dict(batch_size=8)
train_cfg = dict(max_epochs=8, val_interval=4)
