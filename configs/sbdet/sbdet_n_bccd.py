# SBDet-n on BCCD's blood smears, from scratch
_base_ = "../_base_/small_data.py"

model = dict(bbox_head=dict(num_classes=3))
input_size = 320
train_dataloader = dict(batch_size=8, dataset=dict(data_root="data/bccd"))
train_cfg = dict(max_epochs=50, val_interval=10)

# The cells have one size and one stain, so mild augmentation converges sooner.
_base_.train_dataloader.dataset.pipeline[0].update(scale=0.25, mosaic=0.5)
_base_.train_dataloader.dataset.pipeline[1].update(gains=(0.015, 0.3, 0.2))
