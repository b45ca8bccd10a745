# SBDet-n on BCCD's blood smears, from scratch
_base_ = "sbdet_n.py"

model = dict(bbox_head=dict(num_classes=3))
input_size = 320
tiling = None
train_dataloader = dict(batch_size=8, dataset=dict(data_root="data/bccd"))
train_cfg = dict(max_epochs=50, val_interval=10)
