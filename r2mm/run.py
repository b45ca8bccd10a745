"""``python -m r2mm.run SCRIPT [ARGUMENTS]`` runs a script, such as timm's train.py, with r2mm imported first."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    del sys.argv[0]
    if not sys.argv or not Path(sys.argv[0]).is_file():
        sys.exit("usage: python -m r2mm.run SCRIPT [ARGUMENTS]")
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
