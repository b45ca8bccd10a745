# SBDet-n on a group of 8 rotations
_base_ = "../sbdet/sbdet_n_voc.py"

model = dict(backbone=dict(group_order=8))
