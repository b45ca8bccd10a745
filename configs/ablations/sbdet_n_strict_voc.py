# Table 1: SBDet-n with strict filters
_base_ = "../sbdet/sbdet_n_voc.py"

model = dict(backbone=dict(equivariance="strict"))
