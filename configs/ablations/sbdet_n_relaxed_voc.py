# Table 1, and sigma 0.1 of Table 2: SBDet-n with relaxed filters
_base_ = "../sbdet/sbdet_n_voc.py"

model = dict(backbone=dict(equivariance="relaxed"))
