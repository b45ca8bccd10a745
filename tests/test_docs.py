"""The manual's Python examples run, its config examples build, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest
from mmdet.registry import MODELS
from mmengine import init_default_scope

from r2mm.openmmlab.configs import load_config

ROOT = Path(__file__).parents[1]
every_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
with_examples = [page for page in every_page.args[1] if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", with_examples, ids=lambda page: page.name)
def test_examples_run(page, trained, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "work_dirs/sbdet_n")
    shutil.copy(scenes / "test/test_0000.jpg", "image.jpg")
    Path("configs").symlink_to(ROOT / "configs")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if "_base_" in example:
            Path("example.py").write_text(example)
            init_default_scope("mmdet")
            assert next(MODELS.build(load_config("example.py").model).parameters()).numel()
        else:
            exec(example, names)


@every_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
