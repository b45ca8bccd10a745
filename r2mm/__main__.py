import sys

from r2mm.cli import main

if __name__ == "__main__":
    sys.exit(main())
