# SBDet-n on your own data: the scale, schedule and batch suit the data and the machine
_base_ = "../_base_/small_data.py"

input_size = "auto"
tiling = dict(scale="auto", overlap="auto")  # train on crops at this scale; None trains on whole images
_base_.train_dataloader.dataset.pipeline[0].update(scale="auto", mosaic="auto")
