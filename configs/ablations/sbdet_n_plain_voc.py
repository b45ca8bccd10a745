# Table 1: SBDet-n on plain convolutions
_base_ = "../sbdet/sbdet_n_voc.py"

model = dict(backbone=dict(equivariance="none"))
