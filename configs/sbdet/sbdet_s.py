# SBDet-s on your own data
_base_ = "sbdet_n.py"

model = dict(backbone=dict(size="s"))
