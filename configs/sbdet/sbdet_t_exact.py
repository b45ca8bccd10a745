# The small exact detector on your own data, and the default on a CPU
_base_ = "sbdet_n_exact.py"

model = dict(backbone=dict(size="t"))
# Muon needs half the steps that AdamW does, and filters this small make it cheap.
optim_wrapper = dict(optimizer=dict(_delete_=True, type="MuonAdamW", lr=0.006, weight_decay=0.05))
default_hooks = dict(logger=dict(interval=25))
_base_.train_dataloader.dataset.pipeline[1].update(gains=(0.015, 0.4, 0.3))
