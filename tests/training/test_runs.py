"""No run is lost, replaced or scored on what it learned: through kills, full disks, other runs and changed data."""

import json
import multiprocessing
import re
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from running import QUICK, At, contents, edited, flags, history_of, interrupt, weights

import r2mm
from r2mm.cli import main
from r2mm.errors import UserError
from r2mm.workflows.training import build_runner

# It acts only in a child, and once, so that the same command can be repeated.
TRAP = """
import multiprocessing, os, signal, time
from pathlib import Path
from mmengine import HOOKS
from mmengine.hooks import Hook

def spring(stage, runner):
    if multiprocessing.parent_process() and Path(f"kill {stage} {runner.iter}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if multiprocessing.parent_process() and (gate := Path(f"wait {stage} {runner.iter}")).exists():
        Path("waiting").touch()
        while gate.exists():
            time.sleep(0.05)

@HOOKS.register_module(force=True)
class Trap(Hook):
    def before_train_iter(self, runner, **_):
        spring("step", runner)
    def after_val_iter(self, runner, **_):
        spring("validation", runner)
"""
TWO = QUICK | {"train_cfg.max_epochs": 2, "train_cfg.val_interval": 1}


@pytest.fixture
def command(cli):
    """Gives the arguments of a run that a file in this folder can stop."""
    Path("trap.py").write_text(TRAP)

    def arguments(data, *more, options=TWO):
        trapped = options | {"default_hooks.trap.type": "Trap"}
        return list(map(str, ["train", "sbdet_t_exact", "--import", "trap", "--data", data, *more, *flags(trapped)]))

    return arguments


@pytest.fixture
def start():
    """Starts a command in a process of its own."""
    context, children = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["r2mm.workflows.training", "mmdet.engine", "mmdet.visualization"])

    def run(arguments):
        children.append(context.Process(target=main, args=(arguments,)))
        children[-1].start()
        return children[-1]

    yield run
    for child in children:
        child.kill()


@pytest.fixture
def killed(start):
    def run(arguments, where):
        (trap := Path(f"kill {where}")).touch()
        (child := start(arguments)).join(300)
        trap.unlink()
        assert child.exitcode == -signal.SIGKILL

    return run


def shift_boxes(data):
    for box in data["annotations"]:
        box["bbox"][0] += 1


def test_a_resume_continues_the_killed_run_and_not_a_finished_one_on_other_data(command, killed, cli, scenes, tmp_path):
    assert cli(*command(scenes))[0] == 0
    before, other = contents("work_dirs/sbdet_t_exact"), edited(scenes, tmp_path / "other", shift_boxes)
    killed(command(other), "step 1")
    assert cli(*command(other, "--resume"))[0] == 0
    assert (
        contents("work_dirs/sbdet_t_exact") == before and weights("work_dirs/sbdet_t_exact-2", key="meta")["iter"] == 6
    )
    status, _, errors = cli(*command(other, "--resume", "--work-dir", "work_dirs/sbdet_t_exact"))
    assert status == 1 and "other images or labels" in errors and contents("work_dirs/sbdet_t_exact") == before


def test_of_several_runs_on_the_same_data_a_resume_finds_the_one_with_its_settings(scenes, cli):
    each = [TWO | {"optim_wrapper.optimizer.lr": lr} for lr in (0.001, 0.003)]
    for options in each:
        (runner := build_runner("sbdet_t_exact", scenes, options=options, device="cpu")).register_hook(At(4, interrupt))
        with pytest.raises(KeyboardInterrupt):
            runner.train()
    later = contents(runner.work_dir)
    run = r2mm.train("sbdet_t_exact", scenes, resume=True, cfg_options=each[0], device="cpu")
    assert run.name == "sbdet_t_exact" and len(history_of(run)) == 2 and contents(runner.work_dir) == later


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"randomness.seed": 1}, "seed 0, not 1"),
        ({"optim_wrapper.optimizer.weight_decay": 0.5}, "weight_decay"),
        ({"optim_wrapper.optimizer.lr": 0.5}, "lr"),  # there is no step left to use it
        ({"train_dataloader.dataset.pipeline.2.flip": 0.1}, r"pipeline\.2\.flip 0\.5, not 0\.1"),
        ({"train_dataloader.batch_size": 4}, "batch 8, not 4"),
        ({"tiling.scale": 0.5}, "scale"),
        ({"train_cfg.max_epochs": 1}, "60 steps already"),
    ],
)
def test_a_resume_is_refused_where_it_would_be_another_run(change, cause, sixty_steps):
    before = contents(sixty_steps)
    with pytest.raises(UserError, match=cause):
        r2mm.train(sixty_steps / "config.py", resume=True, cfg_options=change, device="cpu")
    assert contents(sixty_steps) == before


def test_a_resume_follows_data_that_has_moved_but_not_other_pixels(trained_classifier, class_folders, tmp_path):
    run, data = shutil.copytree(trained_classifier, tmp_path / "run"), shutil.copytree(class_folders, tmp_path / "data")
    r2mm.train(data=data, work_dir=run, resume=True, cfg_options={"train_cfg.max_epochs": 3}, device="cpu")
    assert weights(run, key="meta")["epoch"] == 3
    for path in data.rglob("*.png"):
        Image.open(path).rotate(180).save(path)
    with pytest.raises(UserError, match="other images or labels"):
        r2mm.train(resume=run / "last.pth", device="cpu")


def test_a_second_start_and_a_resume_are_refused_while_a_run_lives(command, start, cli, scenes):
    (gate := Path("wait step 4")).touch()
    child = start(command(scenes, "--work-dir", "work_dirs/sbdet_t_exact"))
    while child.is_alive() and not Path("waiting").exists():
        time.sleep(0.05)
    before, place = contents("work_dirs/sbdet_t_exact"), ("--work-dir", "work_dirs/sbdet_t_exact")
    for more in (place, (*place, "--resume"), ("--resume",), ("--resume", "work_dirs/sbdet_t_exact/last.pth")):
        status, _, errors = cli(*command(scenes, *more))
        assert status == 1 and "another run is using" in errors and contents("work_dirs/sbdet_t_exact") == before
    gate.unlink()
    child.join(300)
    assert weights("work_dirs/sbdet_t_exact", key="meta")["epoch"] == 2


def test_of_two_starts_at_once_one_has_the_folder(command, start, scenes):
    Path("wait step 1").touch()
    children = {
        seed: start(command(scenes, "--work-dir", "run", options=QUICK | {"randomness.seed": seed})) for seed in (1, 2)
    }
    multiprocessing.connection.wait([child.sentinel for child in children.values()], 300)
    time.sleep(0.2)
    (winner,) = (seed for seed, child in children.items() if child.is_alive())
    Path("wait step 1").unlink()
    children[winner].join(300)
    assert weights("run", key="meta")["seed"] == winner and f"seed={winner}" in Path("run/config.py").read_text()


@pytest.mark.parametrize(
    ("where", "more"),
    [
        ("validation 0", {}),
        ("validation 3", {"train_dataloader.num_workers": 1}),  # which outlives the kill, and must not keep the lock
        ("step 4", {"default_hooks.checkpoint.interval": 5}),
    ],
)
def test_a_killed_run_ends_with_an_unbroken_ones_checkpoints(where, more, command, killed, cli, scenes, skilled):
    """The lowest score counts as the best or the highest does, so that it is the one of the interrupted validation."""
    options = TWO | more | {"tiling": "auto", "input_size": 96, "train_dataloader.dataset.tiling.crops": 12}
    options |= {"optim_wrapper.optimizer.lr": 0.05, "param_scheduler.0.start_factor": 1}
    options |= {"default_hooks.checkpoint.rule": "greater" if where == "validation 0" else "less"}
    whole, broken = (command(scenes, "--load-from", skilled, "--work-dir", name, options=options) for name in "ab")
    assert cli(*whole)[0] == 0
    killed(broken, where)
    assert cli(*broken, "--resume")[0] == 0
    for name in ("last.pth", "best.pth"):
        torch.testing.assert_close(weights("b", name), weights("a", name), rtol=0, atol=0)
        assert all(weights("b", name, key) == weights("a", name, key) for key in ("meta", "r2mm"))
    assert [entry["AP"] for entry in history_of("b")] == [entry["AP"] for entry in history_of("a")]
    assert where != "validation 0" or weights("b", "best.pth", "meta")["epoch"] == 0


def test_a_full_disk_stops_the_run_which_resumes_once_there_is_room(scenes, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    runner = build_runner("sbdet_t_exact", scenes, tmp_path / "full", options=TWO, device="cpu")
    runner.register_hook(At(4, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, limits[1]))))
    try:
        with pytest.raises(UserError, match=r"cannot write .*last\.pth: File too large"):
            runner.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert weights(tmp_path / "full", key="meta")["epoch"] == 1 and not list(tmp_path.glob("full/.partial*"))
    runs = (
        r2mm.train("sbdet_t_exact", scenes, tmp_path / name, resume=True, cfg_options=TWO, device="cpu")
        for name in ("full", "whole")
    )
    torch.testing.assert_close(*map(weights, runs), rtol=0, atol=0)


def test_sixty_steps_give_a_checkpoint_that_finds_objects_and_a_log_that_says_so(sixty_steps, tmp_path):
    data = sixty_steps.parent / "scenes"
    metrics = r2mm.test(sixty_steps / "last.pth", data, tmp_path, device="cpu")
    assert weights(sixty_steps, key="meta")["iter"] == 60 and metrics["AP"] == history_of(sixty_steps)[-1]["AP"] > 0.3
    log = min(sixty_steps.glob("*/*.log")).read_text()
    assert re.search(r"Epoch\(train\) +\[1/2\]\[25/30\]", log)
    assert f"best AP {metrics['AP']:.3f}, at epoch 2" in log.splitlines()[-1]


def test_crops_are_never_written_so_nodes_have_none_to_race_for(sixty_steps):
    images = [path for path in sixty_steps.parent.rglob("*") if path.suffix in (".jpg", ".png", ".tif")]
    assert weights(sixty_steps, key="r2mm")["input"]["scale"] == 1 and len(images) == 240 + 16 + 2
    assert {path.name for path in images if sixty_steps in path.parents} == {"predictions.jpg", "curves.png"}


def test_what_is_saved_unvalidated_has_statistics_that_fit_its_weights(class_folders, tmp_path):
    options = {"input_size": 32, "train_cfg.max_epochs": 2, "model.augment": None, "model.name": "resnet10t"}
    options |= dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))
    (runner := build_runner("r2net_n", class_folders, tmp_path, options=options, device="cpu")).train()
    (batch,), network = runner.train_dataloader, runner.model.network
    network.net.load_state_dict(weights(tmp_path, "best.pth"))
    with torch.no_grad():
        seen = []
        network.net.bn1.register_forward_hook(lambda _, __, output: seen.append(output.clone()))
        for is_training in (False, True):
            network.train(is_training)(batch["inputs"] / 255)
    torch.testing.assert_close(*seen, atol=0.01, rtol=0.01)


def test_fine_tuning_matches_classes_by_name_and_is_never_worse_than_its_start(skilled, scenes, tmp_path):
    def reorder(data):
        for entry, key in [
            *((c, "id") for c in data["categories"]),
            *((a, "category_id") for a in data["annotations"]),
        ]:
            entry[key] = 10 - entry[key]
        data["categories"].append(dict(id=1, name="new"))

    data, before = edited(scenes, tmp_path / "data", reorder), r2mm.test(skilled, scenes, tmp_path, split="val")["AP"]
    ruinous = {"train_cfg.max_epochs": 1, "optim_wrapper.optimizer.lr": 0.3}
    run = r2mm.train(data=data, work_dir=tmp_path / "run", load_from=skilled, cfg_options=ruinous, device="cpu")
    assert r2mm.Detector(run / "best.pth").classes == ("new", "star", "boat", "plane")
    assert history_of(run)[-1]["AP"] < before - 0.03
    assert r2mm.test(run / "best.pth", data, split="val")["AP"] == pytest.approx(before, abs=0.01)


def test_no_box_in_val_is_an_error_in_training_and_in_testing(skilled, scenes, tmp_path):
    data = edited(scenes, tmp_path / "data", lambda data: len(data["images"]) == 5 and data.update(annotations=[]))
    with pytest.raises(UserError, match=r"validation images .* have no boxes"):
        r2mm.train(data=data, work_dir=tmp_path / "run")
    with pytest.raises(UserError, match="no boxes to score"):
        r2mm.test(skilled, data, tmp_path, split="val")
    assert not (tmp_path / "run").exists()


def as_yolo(source, folder):
    """One folder with no splits, in which each image can change by itself."""
    data = json.loads((source / "annotations.json").read_text())
    folder.mkdir(exist_ok=True)
    (folder / "classes.txt").write_text("plane\nboat\nstar\n")
    for image in data["images"]:
        own = [
            (one["category_id"] - 1, *np.divide(one["bbox"], 96))
            for one in data["annotations"]
            if one["image_id"] == image["id"]
        ]
        path = Path(shutil.copy(source / image["file_name"], folder))
        path.with_suffix(".txt").write_text("".join(f"{c} {x + w / 2} {y + h / 2} {w} {h}\n" for c, x, y, w, h in own))
    return folder


@pytest.fixture(scope="module")
def divided(scenes, tmp_path_factory):
    """A run on a folder with no splits, and the stems of the images that it trained on and held out."""
    folder = tmp_path_factory.mktemp("divided")
    run = r2mm.train("sbdet_t_exact", as_yolo(scenes / "train", folder / "data"), folder / "run", cfg_options=QUICK)
    held_out = {Path(name).stem for name in (run / "held_out.txt").read_text().split()}
    return run, sorted({path.stem for path in (folder / "data").glob("*.jpg")} - held_out), sorted(held_out)


@pytest.mark.parametrize(
    ("change", "loop"),
    [(change, "ours") for change in ("add", "delete", "rename", "copy", "save again", "relabel", "split")]
    + [("add", "mmdet's"), ("delete", "mmdet's")],
)
def test_an_image_that_was_trained_on_is_not_scored_whatever_became_of_the_folder(
    change, loop, divided, scenes, tmp_path
):
    run, trained_on, unseen = divided
    data = shutil.copytree(run.parent / "data", tmp_path / "data")
    checkpoint = shutil.copy(run / "last.pth", tmp_path)  # with no held_out.txt beside it
    if change == "add":
        unseen = [*unseen, *(path.stem for path in as_yolo(scenes / "test", data).glob("test*.jpg"))]
    for path in [path for stem in trained_on[: 3 if change == "delete" else None] for path in data.glob(f"{stem}.*")]:
        if change in ("rename", "copy"):
            shutil.copy(path, path.with_stem(f"other {path.stem}"))
        if change in ("rename", "delete"):
            path.unlink()
        if change == "save again" and path.suffix == ".jpg":
            Image.open(path).save(path, quality=50)
        if change == "relabel" and path.suffix == ".txt":
            path.write_text("0 0.5 0.5 0.2 0.2")
    for path in list(data.glob("train_*")) if change == "split" else ():
        (place := data / ("train" if path.stem in trained_on[:4] else "val")).mkdir(exist_ok=True)
        path.rename(place / path.name)
    options = {"test_evaluator": dict(type="DumpDetResults", out_file_path=str(tmp_path / "found.pkl"))}
    if loop != "ours":  # which never stretches an image
        steps = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=(64, 64)), dict(type="PackDetInputs")]
        options["test_dataloader.dataset.pipeline"] = steps
    r2mm.test(checkpoint, data, config=run / "config.py", cfg_options=options, device="cpu")
    scored = np.load(tmp_path / "found.pkl", allow_pickle=True)
    assert sorted(Path(one["img_path"]).stem for one in scored) == sorted(unseen)


def test_training_images_are_scored_when_asked_for(divided, tmp_path):
    run, trained_on, unseen = divided
    data = shutil.copytree(
        run.parent / "data", tmp_path / "data", ignore=lambda *_: [f"{s}.{e}" for s in unseen for e in ("jpg", "txt")]
    )
    with pytest.raises(UserError, match="--split train scores them anyway"):
        r2mm.test(run / "last.pth", data, tmp_path)
    assert r2mm.test(run / "last.pth", data, tmp_path, split="train")["images"] == len(trained_on)


def test_fine_tuning_on_a_folder_that_has_grown_validates_on_nothing_that_its_start_learned(divided, scenes, tmp_path):
    run, trained_on, _ = divided
    data = as_yolo(scenes / "val", as_yolo(scenes / "test", shutil.copytree(run.parent / "data", tmp_path / "data")))

    def held_out(**options):
        (runner := build_runner("sbdet_t_exact", data, tmp_path / "run", options=QUICK | options)).folder.release()
        return {Path(name).stem for name in runner.plan.held_out}

    afresh = held_out()
    assert afresh & set(trained_on) and held_out(load_from=str(run / "last.pth")) == afresh - set(trained_on)
