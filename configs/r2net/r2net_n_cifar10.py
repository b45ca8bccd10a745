# R2Net-n on CIFAR-10, with the recipe of the authors' later work
_base_ = "r2net_n.py"

model = dict(
    num_classes=10,
    options=dict(small_input=True),
    augment=dict(_delete_=True, shift=0.125, flip=0.5),
    mixing=0.5,
)
input_size = 32
train_dataloader = dict(batch_size=128, num_workers=0, dataset=dict(data_root="data/cifar10"))
val_dataloader = dict(batch_size=250, num_workers=0)
train_cfg = dict(max_epochs=300, val_interval=10)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="SGD", lr=0.1, momentum=0.9, weight_decay=5e-4, foreach=True))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, end=20, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
default_hooks = dict(logger=dict(interval=100))
env_cfg = dict(cudnn_benchmark=True)
