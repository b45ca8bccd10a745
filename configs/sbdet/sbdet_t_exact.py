# The small exact detector on your own data, and the default on a CPU
_base_ = "sbdet_n_exact.py"

model = dict(backbone=dict(size="t"))
optim_wrapper = dict(optimizer=dict(lr=0.004))
default_hooks = dict(logger=dict(interval=25))
_base_.train_dataloader.dataset.pipeline[1].update(gains=(0.015, 0.4, 0.3))
