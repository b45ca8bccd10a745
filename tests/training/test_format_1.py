import shutil
import subprocess
import sys

import pytest


def test_a_run_of_the_earlier_release_opens_predicts_the_same_and_resumes(root):
    if not shutil.which("git") or subprocess.run(["git", "-C", root, "cat-file", "-e", "eb1bcec"]).returncode:
        pytest.skip("needs git and the repository's history")
    done = subprocess.run(
        [sys.executable, root / "tools/check_format_1.py", "classifier"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "it resumes both ways" in done.stdout, done.stderr[-3000:]
