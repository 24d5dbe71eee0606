"""How soon the page of a job with many ranks opens in Chromium, up to its first drawn frame.

The ranks are those of `merging.py`. The peer is the page of eight such ranks.
"""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from common import cost, print_machine, print_table
from merging import write_digests
from selenium import webdriver

DRAWN = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"


def opening(browser, ranks):
    def once():
        browser.get("about:blank")
        began = time.perf_counter()
        browser.get(page.as_uri())
        browser.execute_async_script(DRAWN)
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as name:
        write_digests(Path(name), ranks)
        cost("-m", "stepscope", "report", name, "--html", page := Path(name, "page.html"))
        seconds = statistics.median(once() for _ in range(5))
        assert browser.find_elements("css selector", "#lanes [data-rank]"), "it drew no lanes"
        return page.stat().st_size / 1e6, seconds


if __name__ == "__main__":
    print_machine()
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("chrome")
    flags = "headless disable-gpu disable-background-networking disable-component-update"
    for flag in [*flags.split(), "window-size=1280,1000", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as opened:
        found = {ranks: opening(opened, ranks) for ranks in (8, 1024)}
    rows = ((n, f"{mb:.1f}", f"{s:.2f}", f"{s / found[8][1]:.1f}") for n, (mb, s) in found.items())
    print_table(("Ranks", "MB", "s", "Of eight ranks'"), rows)
