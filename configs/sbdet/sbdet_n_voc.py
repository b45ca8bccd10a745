# SBDet-n on VOC 07+12, scored on VOC 2007's test split
_base_ = "sbdet_n_coco.py"

model = dict(bbox_head=dict(num_classes=20))
train_dataloader = dict(dataset=dict(data_root="data/VOCdevkit", split="train+val"))
# No other split is left to validate on, so report last.pth: best.pth was chosen on the test split.
val_dataloader = dict(dataset=dict(split="test"))
test_dataloader = dict(dataset=dict(split="test"))
train_cfg = dict(max_epochs=200)
