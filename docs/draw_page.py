"""Runs the demo, and saves its live page as page.png while the peer is at its limit."""

import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

PLACERD = (sys.executable, "-P", "-m", "placerd.cli")
ANNOUNCEMENT = "The live page: "
# A page that is hidden asks for nothing new.
HOLD_AT_THE_COFFEE = """() => document.querySelector("#sources").innerText.includes("coffee.jpg")
    && Boolean(Object.defineProperty(document, "hidden", { value: true }))"""


def line_with(words, lines):
    return next(line for line in lines if words in line).strip()


def main():
    with (
        subprocess.Popen([*PLACERD, "demo"], stdout=subprocess.PIPE, text=True) as demo,
        sync_playwright() as playwright,
    ):
        url = line_with(ANNOUNCEMENT, demo.stdout).removeprefix(ANNOUNCEMENT)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        line_with("The fan runs again", demo.stdout)
        page = browser.new_page(viewport={"width": 1160, "height": 800})
        page.goto(url)
        # The page takes the system's font, and a bare Debian's is unlike a phone's or a laptop's.
        page.evaluate("document.body.style.fontFamily = 'Inter'")
        page.locator("#try-file").set_input_files(
            Path(__file__).parents[1] / "demo/photographs/cat.jpg"
        )
        page.locator("#try .chips").wait_for()
        page.wait_for_function(HOLD_AT_THE_COFFEE)
        page.screenshot(path=Path(__file__).with_name("page.png"), full_page=True)
        print(demo.stdout.read())


if __name__ == "__main__":
    main()
