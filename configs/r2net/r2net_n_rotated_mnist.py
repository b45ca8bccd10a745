# R2Net-n on Rotated MNIST: each training image is turned by a multiple of 90°, and the test images are upright
_base_ = "r2net_n_mnist.py"

train_dataloader = dict(dataset=dict(turned=True))
