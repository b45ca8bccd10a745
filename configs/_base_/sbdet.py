# The model and its data pipelines. Training resolves each "auto", prints its choice and records it.
_base_ = "runtime.py"

model = dict(
    type="SBDet",
    # The neck follows the backbone's size and options.
    backbone=dict(type="R2Net", size="n", equivariance="relaxed", centered=False, sigma=0.1, group_order=4),
    neck=dict(type="SBDetNeck"),
    bbox_head=dict(type="SBDetHead", num_classes=80),  # training takes the classes from the data
    # nms.iou_threshold is 0.7 for upright boxes and 0.5 for oriented ones, unless it is set.
    test_cfg=dict(score_thr=0.001, nms=dict(type="nms"), max_per_img=300),
)

input_size = 640  # applies to every pipeline

train_dataloader = dict(
    batch_size="auto",
    num_workers="auto",
    sampler=dict(type="SeededSampler", shuffle=True),
    collate_fn=dict(type="collate_boxes"),
    dataset=dict(
        type="DetectionFolder",
        data_root=None,
        split="train",
        pipeline=[
            dict(type="FastMosaic", scale=0.5, translate=0.1, mixup=0.0, close_last=10),
            dict(type="ScaleHSV", gains=(0.015, 0.7, 0.4)),
            dict(type="Reorient", flip=0.5, turns=False),
            dict(type="PackBoxes"),
        ],
    ),
)
val_dataloader, test_dataloader = (
    dict(
        batch_size=8,
        num_workers="auto",
        sampler=dict(type="DefaultSampler", shuffle=False, round_up=False),
        dataset=dict(
            type="DetectionFolder",
            data_root=None,  # the training data's
            split=split,
            test_mode=True,
            pipeline=[
                dict(type="LoadImageFromFile"),
                dict(type="Letterbox"),
                dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")),
            ],
        ),
    )
    for split in ("val", "test")
)
val_evaluator = dict(type="DetectionMetric")
test_evaluator = dict(type="DetectionMetric")
