# The small exact detector on the scenes that `r2mm demo` generates
_base_ = "sbdet_t_exact.py"

model = dict(bbox_head=dict(num_classes=3))
input_size = 96
tiling = dict(scale=0.375)
train_dataloader = dict(batch_size=8)
train_cfg = dict(max_epochs=3, val_interval=3)

# The run is short and the shapes are of one size, so it takes larger steps, zooms less and averages less.
optim_wrapper = dict(optimizer=dict(lr=0.008))
_base_.train_dataloader.dataset.pipeline[0].update(scale=0.1)
_base_.custom_hooks[0].update(ramp=400)
