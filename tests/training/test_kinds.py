"""Each kind of data and of start, from the folder to the score."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from running import QUICK, edited, flags, history_of, weights

import r2mm
from r2mm.data.scenes import write_scenes
from r2mm.errors import UserError
from r2mm.openmmlab.classifier import TimmClassifier
from r2mm.openmmlab.configs import config_text, load_config
from r2mm.training.planning import Machine, plan, survey
from r2mm.training.planning.data import use_folder
from r2mm.workflows.training import build_runner


@pytest.fixture(scope="module")
def turned(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("turned"), {"train": 16, "val": 6}, 96, oriented=True)
    return folder


def with_bands(source, folder, count):
    """A copy of the data in 16-bit TIFFs, in which each band has a range of its own."""
    for path in source.rglob("*.*"):
        (target := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            target.write_text(path.read_text().replace(".jpg", ".tif"))
        else:
            pixels = np.array(Image.open(path).convert("L"), np.uint16)[..., None] * np.arange(2, count + 2, dtype="u2")
            tifffile.imwrite(target.with_suffix(".tif"), pixels, photometric="minisblack", planarconfig="contig")
    return folder


def started(*arguments, **options):
    runner = build_runner(*arguments, options=options, device="cpu")
    runner.train_loop.dataloader  # noqa: B018 (builds the data set)
    runner.call_hook("before_run")
    runner.load_or_resume()
    runner.folder.release()
    return runner


@pytest.mark.parametrize("boxes", ["upright", "oriented"])
@pytest.mark.parametrize("tiling", [None, dict(scale=1.0)], ids=["whole", "crops"])
def test_the_validation_score_is_the_test_commands(boxes, tiling, skilled, turned, tmp_path):
    options = {
        "tiling": tiling,
        "input_size": 64 if tiling else 96,
        "train_cfg.max_epochs": 3,
        "train_cfg.val_interval": 2,
    }
    options["train_dataloader.batch_size"] = 4
    run = r2mm.train(None, turned, tmp_path, load_from=skilled, boxes=boxes, cfg_options=options, device="cpu")
    scores = {entry["epoch"]: entry for entry in history_of(run) if "AP" in entry}
    for name, config in (("last.pth", None), ("best.pth", run / "config.py")):
        metrics = r2mm.test(run / name, turned, config=config, split="val", device="cpu")
        validated = scores[weights(run, name, "meta")["epoch"]]
        assert metrics["box_type"] == boxes and metrics["AP"] > 0
        assert all(metrics[key] == validated[key] for key in ("AP", "AP50", "AP75", "AP50_DOTA"))
    assert r2mm.Detector(run / "last.pth").card.input.scale == (tiling and 1.0)


def test_a_plan_is_a_function_of_its_arguments(scenes, tmp_path, monkeypatch):
    recipe = load_config("sbdet_t_exact")
    use_folder(recipe, scenes)
    found, before = survey(recipe), copy.deepcopy(recipe.to_dict())
    found.data.root = tmp_path / "gone"
    for sample in (sample for split in found.data.splits.values() for sample in split):
        sample.path = str(tmp_path / "gone.jpg")
    monkeypatch.chdir(tmp_path)
    random_state, gpu = torch.get_rng_state(), Machine("cuda", 16, 2, True, 24 * 2**30)
    first, on_gpus, again = (plan(recipe, found, machine) for machine in (Machine(), gpu, Machine()))
    assert (
        recipe.to_dict() == before and torch.equal(torch.get_rng_state(), random_state) and not any(tmp_path.iterdir())
    )
    assert (config_text(first.config), first.card, first.notes) == (config_text(again.config), again.card, again.notes)
    assert [one.config.optim_wrapper.dtype for one in (first, on_gpus)] == ["float32", "bfloat16"]
    assert "'auto'" not in config_text(first.config)
    assert plan(first.config, found, Machine()).config.to_dict() == first.config.to_dict()


@pytest.mark.parametrize(
    ("task", "count", "chosen"),
    [("detect", *bands) for bands in ((2, None), (5, None), (16, None), (5, "4"))]
    + [("classify", *bands) for bands in ((2, None), (16, None), (5, "5,1,2,3,4"))],
)
def test_any_bands_train_validate_and_predict(count, chosen, task, scenes, class_folders, tmp_path):
    data = with_bands(scenes if task == "detect" else class_folders, tmp_path / "data", count)
    options = QUICK | {"tiling": dict(scale=0.7)} if task == "detect" else {"input_size": 32, "train_cfg.max_epochs": 1}
    run = r2mm.train(data=data, work_dir=tmp_path / "run", bands=chosen, cfg_options=options, device="cpu")
    predictor = (r2mm.Detector if task == "detect" else r2mm.Classifier)(run / "last.pth", "cpu")
    numbers = np.array(chosen.split(",") if chosen else range(1, count + 1), int)
    highs = np.array(predictor.bands.intensity)[:, 1]
    np.testing.assert_allclose(highs / highs[0], (numbers + 1) / (numbers[0] + 1), rtol=0.02)
    first = next(tensor for tensor in weights(run).values() if tensor.ndim > 1)
    assert first.shape[1] == predictor.bands.channels == (len(numbers) if chosen != "4" else 3)
    key = "AP" if task == "detect" else "top1"
    assert r2mm.test(run / "last.pth", data, split="val", device="cpu")[key] == history_of(run)[-1][key]
    if not chosen:
        with pytest.raises(UserError, match="bands"):
            predictor(scenes / "test/test_0000.jpg")


def test_an_upright_checkpoint_starts_an_oriented_run(skilled, turned, tmp_path):
    runner, before = started(None, turned, tmp_path, load_from=str(skilled)), weights(skilled.parent)
    state = runner.model.state_dict()
    new = {key for key in state if key not in before or not torch.equal(state[key], before[key])}
    assert runner.card.box_type == "oriented" and runner.card.exact
    assert {key.split(".")[1] for key in new} <= {"box_towers", "class_towers"} and 0 < len(new) <= 12


def test_a_three_band_checkpoint_starts_a_five_band_run(skilled, scenes, tmp_path):
    runner = started(None, with_bands(scenes, tmp_path / "data", 5), tmp_path / "run", load_from=str(skilled))
    grey = torch.rand(1, 1, 64, 64)
    earlier = started(None, scenes, tmp_path / "rgb", load_from=str(skilled)).model
    with torch.no_grad():
        torch.testing.assert_close(
            runner.model.eval()(grey.expand(1, 5, 64, 64)), earlier.eval()(grey.expand(1, 3, 64, 64)), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("kind", ["upright", "oriented", "classes"])
def test_a_folder_is_enough_to_train_resume_and_fine_tune(kind, cli, scenes, turned, class_folders):
    data = dict(upright=scenes, oriented=turned, classes=class_folders)[kind]
    run = Path("work_dirs", "r2net_n" if kind == "classes" else "sbdet_t_exact")
    small = {"input_size": 64, "train_cfg.max_epochs": 1}
    status, said, _ = cli("train", "--data", data, *flags(small))
    assert status == 0 and f"model: {run.name}" in said and "done: best" in said.splitlines()[-1]
    assert weights(run, key="r2mm")["box_type"] == ("oriented" if kind == "oriented" else "upright")
    assert cli("train", "--data", data, "--resume", *flags(small | {"train_cfg.max_epochs": 2}))[0] == 0
    assert [entry["epoch"] for entry in history_of(run)] == [1, 2]
    status, said, _ = cli(
        "train", "--data", data, "--load-from", run / "last.pth", "--work-dir", "tuned", *flags(small)
    )
    assert status == 0 and "starting from all the weights" in said
    key = "top1" if kind == "classes" else "AP"
    assert history_of("tuned")[0][key] == history_of(run)[-1][key]


@pytest.mark.parametrize("boxes", ["upright", "oriented"])
def test_the_demo_trains_scores_and_draws(boxes, cli, monkeypatch):
    def fewer(folder, counts, **options):
        write_scenes(folder, dict.fromkeys(counts, 4), **options)

    monkeypatch.setattr("r2mm.workflows.demo.write_scenes", fewer)
    assert cli("demo", "--boxes", boxes, *flags({"train_cfg.max_epochs": 1}))[0] == 0
    assert json.loads(Path("work_dirs/demo/metrics.json").read_text())["box_type"] == boxes
    assert Image.open("work_dirs/demo/demo.jpg").width >= 640
    assert "earlier run" in cli("demo", "--work-dir", "work_dirs/demo")[2]


@pytest.mark.parametrize("count", [1, 4, 5])
def test_mixing_takes_any_batch_and_its_targets_follow_its_pixels(count, monkeypatch):
    model, seen = TimmClassifier("r2net_n", count + 1, mixing=1.0), []
    model.replay = lambda images: seen.append(images) or torch.zeros(count, count + 1)
    monkeypatch.setattr("torch.nn.functional.cross_entropy", lambda _, targets, **__: targets)
    labels = torch.arange(count)
    for seed in range(4):
        np.random.seed(seed)
        targets = model(labels.view(-1, 1, 1, 1).expand(-1, 3, 32, 32) * 50.0, labels, "loss")["loss"]
        torch.testing.assert_close(targets @ torch.arange(count + 1.0), seen[-1].mean((1, 2, 3)) * 255 / 50)
    assert count == 1 or 0 < targets[0, 0] < 1


@pytest.mark.parametrize(("count", "factor", "cause"), [(3, 1, "has 3 bands"), (2, 1e-4, "has values from")])
def test_an_unsuitable_validation_image_is_refused_before_training(count, factor, cause, scenes, tmp_path):
    odd = sorted((data := with_bands(scenes, tmp_path / "data", 2)).glob("val*/*.tif"))[-1]
    pixels = (tifffile.imread(odd)[..., [0] * count] * factor).astype(np.float32)
    tifffile.imwrite(odd, pixels, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UserError, match=f"validation image .*{odd.name} {cause}"):
        build_runner(None, data, tmp_path / "run", device="cpu")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("epochs", [20, 100])
def test_a_number_of_epochs_does_not_shorten_each(epochs, scenes):
    def crops(options):
        use_folder(recipe := load_config("sbdet_t_exact", options), scenes)
        return plan(recipe, survey(recipe), Machine()).config.train_dataloader.dataset.tiling.crops

    assert crops({"train_cfg.max_epochs": epochs}) == crops({}) == 25 * 8 > crops({"train_cfg.max_epochs": 1})


def test_a_class_that_cannot_be_learned_is_named(scenes, tmp_path):
    data = edited(scenes, tmp_path / "data", lambda data: data["categories"].append(dict(id=9, name="rare")))
    use_folder(recipe := load_config("sbdet_t_exact"), data)
    assert any("no training image shows rare," in note for note in plan(recipe, survey(recipe), Machine()).notes)
