"""How quick the tab is on generated records of 80 blocks and 100,000 steps, at the default periods."""

import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

from benchmarks.tab import board, logs, made_up

BLOCKS, STEPS = 80, 100_000


def records():
    jumps, loss, jsd = (
        made_up.jumps(layers=BLOCKS, count=20_000),
        made_up.loss(length=2048),
        made_up.jsd(49, BLOCKS, 256),
    )
    yield logs.start()
    for step in range(24, STEPS, 25):
        yield logs.signals(step, BLOCKS, 25)
        yield from (
            replace(record, step=step)
            for record, every in ((jumps, 50), (loss, 50), (jsd, 500))
            if (step + 1) % every == 0
        )
        if (step + 1) % 1000 == 0:
            yield made_up.incident(step - 20, BLOCKS)


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def move(frame, key):
    frame.get_by_role("slider").press(key)
    frame.wait_for_function("document.querySelector('.cards').ariaBusy === 'false'", polling="raf")


def main():
    code = "import time, tensorboard.main; t = time.time(); import lightning_hstats.dashboard.plugin"
    code += "; print(time.time() - t)"
    print(f"loading the plugin: {float(subprocess.check_output([sys.executable, '-c', code])):.3f} s")
    with tempfile.TemporaryDirectory() as directory, board.browser() as chromium:
        size = logs.write(Path(directory), records()).stat().st_size
        with board.tensorboard(directory) as url:
            print(
                f"reading {size / 1e6:.0f} MB: {timed(lambda: urlopen(f'{url}data/plugin/hstats/runs').read()):.1f} s"
            )
            page = board.new_page(chromium)
            frame = board.open_tab(page, url)
            print(
                f"the overview, from the tab's frame on: {timed(frame.wait_for_selector, '.heatmaplayer image'):.2f} s"
            )
            assert frame.locator(".alerts tbody tr").count() == STEPS // 1000
            for view in ("Jumps", "Loss by position", "Layer JSD"):
                first = timed(board.show, frame, view)
                move(frame, "End")
                moves = [timed(move, frame, "PageDown") for _ in range(9)]
                print(
                    f"{view}: opens in {first:.2f} s; a move takes {statistics.median(moves):.2f} to {max(moves):.2f} s"
                )
            assert not page.errors, page.errors


if __name__ == "__main__":
    main()
