# SBDet-s on COCO
_base_ = "sbdet_n_coco.py"

model = dict(backbone=dict(size="s"))
