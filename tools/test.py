"""The same as `r2mm test`."""

import sys

from r2mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
