"""Run `stainops serve SOURCE DEST` as `python -m flows.serve SOURCE DEST`."""

import sys

from stainops.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    main()
