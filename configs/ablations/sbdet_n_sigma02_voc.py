# Table 2: Δ drawn with sigma 0.2
_base_ = "../sbdet/sbdet_n_voc.py"

model = dict(backbone=dict(sigma=0.2))
