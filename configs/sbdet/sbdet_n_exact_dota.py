# Exactly equivariant SBDet-n with oriented boxes, on DOTA's whole scenes
_base_ = "sbdet_n_exact.py"

model = dict(bbox_head=dict(type="SBDetExactOrientedHead", num_classes=15))
input_size = 640
tiling = dict(scale=1.0, overlap=200)
train_dataloader = dict(batch_size=16, dataset=dict(data_root="data/dota"))
train_cfg = dict(max_epochs=600, val_interval=60)
test_dataloader = dict(dataset=dict(split="val"))  # its test labels are not public
