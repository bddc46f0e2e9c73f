"""Draw the manual's pictures again, by running the demo and the code of docs/tutorial.md.

    python scripts/draw_tutorial.py

It needs torch, and `chromium` on the PATH for the picture of the report.
"""

import contextlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

DOCS = Path(__file__).resolve().parents[1] / "docs"


def follow(tutorial: str) -> None:
    """Run the demo and then the tutorial's code, in the working folder."""
    subprocess.run(["stainops", "demo", "demo"], check=True)
    names = {}
    for language, code in re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", tutorial):
        if language == "python":
            exec(code, names)
        else:
            subprocess.run(["bash", "-ec", code], check=True)


def photograph(report: Path, picture: str) -> None:
    """Save a picture of the report's first screen."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 760})
        page.goto(report.resolve().as_uri())
        page.screenshot(path=picture)


def main() -> None:
    tutorial = (DOCS / "tutorial.md").read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        follow(tutorial)
        photograph(Path("demo/report.html"), "report.png")
        for name in re.findall(r"\]\(pictures/(.+?)\.jpg\)", tutorial):
            Image.open(f"{name}.png").convert("RGB").save(DOCS / f"pictures/{name}.jpg", quality=82)
        Image.open("demo/before-after.png").convert("RGB").save(DOCS / "before-after.jpg", quality=82)


if __name__ == "__main__":
    main()
