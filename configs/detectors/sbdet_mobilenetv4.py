# Our head and YOLOv8's neck on an ImageNet-pretrained backbone of timm, which brings its own normalisation
_base_ = "../sbdet/sbdet_n.py"

model = dict(
    backbone=dict(_delete_=True, type="TimmBackbone", name="mobilenetv4_conv_small.e2400_r224_in1k", pretrained=True),
    neck=dict(type="YOLOv8Neck"),
)
