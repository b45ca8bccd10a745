# YOLOv8-s, the baseline of SBDet-n's arithmetic
_base_ = "yolov8_n_plain_voc.py"

model = dict(backbone=dict(size="s"))
