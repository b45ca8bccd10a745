# SBDet-m on COCO
_base_ = "sbdet_n_coco.py"

model = dict(backbone=dict(size="m"))
_base_.train_dataloader.dataset.pipeline[0].update(scale=0.9, mixup=0.1)
