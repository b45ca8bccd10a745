# RetinaNet on R2Net-n, from scratch on BCCD, narrow enough for a CPU
_base_ = "retinanet_r2net_n_coco.py"

model = dict(
    neck=dict(out_channels=64, norm_cfg=dict(num_groups=8)),
    bbox_head=dict(
        num_classes=3, in_channels=64, feat_channels=64, stacked_convs=2, anchor_generator=dict(octave_base_scale=2)
    ),
)
train_dataloader = dict(batch_size=8)
_base_.train_dataloader.dataset.pipeline[2].scale = (320, 320)
_base_.val_dataloader.dataset.pipeline[1].scale = (320, 320)
_base_.test_dataloader.dataset.pipeline[1].scale = (320, 320)

train_cfg = dict(max_epochs=20, val_interval=10)
optim_wrapper = dict(optimizer=dict(lr=0.002))
_base_.param_scheduler[0].end = 50
default_hooks = dict(logger=dict(interval=10))
randomness = dict(seed=0)
