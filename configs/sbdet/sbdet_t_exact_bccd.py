# The small exact detector on BCCD, as `r2mm train --data data/bccd` trains it
_base_ = "sbdet_t_exact.py"

model = dict(bbox_head=dict(num_classes=3))
train_dataloader = dict(dataset=dict(data_root="data/bccd"))
