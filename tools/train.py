"""The same as `r2mm train`."""

import sys

from r2mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
