# Table 1: YOLOv8-n with strict filters
_base_ = "yolov8_n_plain_voc.py"

model = dict(backbone=dict(equivariance="strict"))
