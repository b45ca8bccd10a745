import pytest

import r2mm
from r2mm.data.scenes import write_scenes


@pytest.fixture(scope="session")
def sixty_steps(tmp_path_factory):
    """The demo's recipe, stopped early, on scenes that are drawn at the size at which it sees them."""
    folder = tmp_path_factory.mktemp("sixty")
    write_scenes(folder / "scenes", {"train": 240, "val": 16}, 96)
    options = {"train_cfg.max_epochs": 2, "tiling.scale": 1, "train_dataloader.num_workers": 0}
    return r2mm.train("sbdet_t_exact_demo", folder / "scenes", folder / "run", cfg_options=options, device="cpu")


@pytest.fixture
def skilled(sixty_steps):
    return sixty_steps / "last.pth"


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """They are a third of a tiny run's time. The shared runs, which are made before this, have theirs."""
    monkeypatch.setattr("r2mm.training.hooks.plot_curves", lambda *_: None)
