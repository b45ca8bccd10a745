# The small exact detector with oriented boxes, on HRSC2016's ships
_base_ = "sbdet_t_exact.py"

model = dict(bbox_head=dict(type="SBDetExactOrientedHead", num_classes=1))
train_dataloader = dict(dataset=dict(data_root="data/hrsc"))
