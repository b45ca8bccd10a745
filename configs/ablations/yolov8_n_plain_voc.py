# Table 1: YOLOv8-n, the baseline of SBDet-n's size
_base_ = "../sbdet/sbdet_n_voc.py"

model = dict(backbone=dict(type="YOLOv8Backbone", equivariance="none"), neck=dict(type="YOLOv8Neck"))
