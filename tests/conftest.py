from pathlib import Path

import pytest
from hypothesis import settings

import r2mm  # noqa: F401  (before mmdet, for mmcv's ops)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
TINY = {"input_size": 64, "train_cfg.max_epochs": 1, "train_dataloader.batch_size": 4}
TINY |= {f"{split}_dataloader.num_workers": 0 for split in ("train", "val", "test")}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from r2mm.data.scenes import write_scenes

    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, {"train": 10, "val": 5, "test": 3}, 96)
    return folder


@pytest.fixture(scope="session")
def tiny_runner(tmp_path_factory, scenes):
    """Builds a runner for a few small steps on the CPU. Options have `__` for dots."""
    from r2mm.workflows.training import build_runner

    def build(config="sbdet_n", data=scenes, work_dir=None, resume=False, amp=False, **options):
        options = TINY | {key.replace("__", "."): value for key, value in options.items()}
        if str(config).endswith(".py") and "input_size" not in Path(config).read_text():
            del options["input_size"]
        return build_runner(config, data, work_dir or tmp_path_factory.mktemp("run"), resume, amp, options, "cpu")

    return build


@pytest.fixture(scope="session")
def tiny_run(tiny_runner):
    def run(*args, **options):
        runner = tiny_runner(*args, **options)
        runner.train()
        return Path(runner.work_dir)

    return run


@pytest.fixture(scope="session")
def trained(tiny_run):
    """The folder of a detector that has learned a little."""
    options = dict(train_cfg__max_epochs=14, train_cfg__val_interval=7, default_hooks__checkpoint__interval=7)
    return tiny_run("sbdet_n_demo", load_from="sbdet_n_bccd", **options)


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    import numpy as np

    from r2mm.data.images import write_image

    folder, rng = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for label, name in enumerate(("dark", "light")):
        for index in range(12):
            write_image(folder / name / f"{index}.png", rng.integers(0, 90, (40, 50, 3), np.uint8) + 150 * label)
    return folder


@pytest.fixture(scope="session")
def trained_classifier(tiny_run, class_folders):
    return tiny_run("r2net_n", class_folders, input_size=32, train_cfg__max_epochs=2, model__mixing=0.5)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its status, output and errors."""
    from r2mm.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.raiseExceptions", False)  # mmengine's loggers outlive each test's streams

    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
