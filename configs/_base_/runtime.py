custom_imports = dict(imports=["r2mm"])
default_scope = "mmdet"
default_hooks = dict(logger=dict(type="LoggerHook", interval=10))
env_cfg = dict(cudnn_benchmark=False, mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0))
visualizer = dict(type="DetLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")])
cuda_graphs = True  # on a GPU, replay the network's kernels instead of launching each from Python
log_processor = dict(window_size=10)
randomness = dict(seed=0)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
load_from = None
