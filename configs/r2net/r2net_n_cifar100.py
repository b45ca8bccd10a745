# R2Net-n on CIFAR-100
_base_ = "r2net_n_cifar10.py"

model = dict(num_classes=100)
train_dataloader = dict(dataset=dict(data_root="data/cifar100"))
