# R2Net-n on MNIST, within minutes on a CPU
_base_ = "r2net_n.py"

model = dict(
    num_classes=10,
    options=dict(in_chans=1, strides=(2, 1, 2, 2, 1)),
    augment=dict(_delete_=True, shift=0.07, zoom=0.1, degrees=10),
)
input_size = 28
train_dataloader = dict(batch_size=128, num_workers=0, dataset=dict(data_root="data/mnist"))
val_dataloader = dict(batch_size=250, num_workers=0)
train_cfg = dict(max_epochs=3, val_interval=1)
default_hooks = dict(logger=dict(interval=50))
