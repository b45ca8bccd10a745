# Exactly equivariant SBDet-n on COCO; change the backbone's size for s or m
_base_ = "sbdet_n_coco.py"

model = dict(
    backbone=dict(size="n", equivariance="strict", centered=True),
    bbox_head=dict(type="SBDetExactHead"),
)
