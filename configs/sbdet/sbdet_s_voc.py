# SBDet-s on VOC 07+12
_base_ = "sbdet_n_voc.py"

model = dict(backbone=dict(size="s"))
