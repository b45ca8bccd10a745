# Exactly equivariant SBDet-n on your own data; change the backbone's size for s or m
_base_ = "sbdet_n.py"

model = dict(
    backbone=dict(size="n", equivariance="strict", centered=True),
    bbox_head=dict(type="SBDetExactHead"),
)
