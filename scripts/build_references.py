"""Fit the built-in references, one by each method, and write them into the package.

    python scripts/build_references.py CMU-1-Small-Region.svs

The slide is from the OpenSlide test data (Carnegie Mellon University, CC0).
"""

import argparse
import json
from pathlib import Path
from typing import get_args

import stainops
from stainops.settings import Method

TARGET = Path(__file__).parents[1] / "stainops" / "stains" / "references.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("slide", help="path or URL of the slide")
    parser.add_argument("--output", type=Path, default=TARGET)
    arguments = parser.parse_args()
    profiles = {method: stainops.fit(arguments.slide, method).model_dump() for method in get_args(Method)}
    arguments.output.write_text(json.dumps(profiles, indent=1) + "\n")


if __name__ == "__main__":
    main()
