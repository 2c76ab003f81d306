"""Runs the demo, and saves the last picture of its live view as demo.svg."""

import contextlib
import io
import re
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

from placerd.demo.play import Options, play
from placerd.demo.summary import render
from placerd.demo.view import LiveView


def main():
    records = []
    screen = contextlib.nullcontext(records.append)
    summary = play(Options(seconds=90), say=print, screen=screen)
    Console().print(render(summary))
    if summary.failure:
        raise SystemExit(summary.failure)

    console = Console(file=io.StringIO(), record=True, width=104, height=30)
    console.print(LiveView(records[-1]))
    svg = console.export_svg(title="make demo", theme=MONOKAI, unique_id="demo")
    # A picture on a page may not fetch fonts, so name one that readers have.
    svg = re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code,", '"DejaVu Sans Mono", Menlo, Consolas,')
    svg = svg.replace("<text ", '<text xml:space="preserve" ')
    Path(__file__).with_name("demo.svg").write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    main()
