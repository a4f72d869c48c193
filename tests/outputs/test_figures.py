"""Figures show their record's values, whatever those are, and leave the process as it was."""

import io
import os
import random
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.text import Text
from PIL import Image

from lightning_hstats.outputs import figures
from lightning_hstats.outputs.figures.sheet import BLUE, HEAT, ORANGE
from lightning_hstats.outputs.gallery import Gallery
from lightning_hstats.records.alerts import Incident
from tests.outputs import made_up
from tests.outputs.made_up import ODD_WORDS

pytestmark = pytest.mark.filterwarnings("error")


def sheets(*records):
    gallery, subjects = Gallery(), {}
    for record in records:
        subjects |= {subject.figure: subject.data for subject in gallery.add(record)}
        if isinstance(record, Incident):
            subjects["alert_signals"] = record
    return {name: getattr(figures, name)(data) for name, data in subjects.items()}


def texts(sheet):
    return {text.get_text(): text for text in sheet.figure.findobj(Text)}


def pixel(sheet, x, y):
    """The colour at a place given in inches."""
    image = Image.open(io.BytesIO(sheet.png()))
    return np.array(image.getpixel((round(x * sheet.figure.dpi), round(y * sheet.figure.dpi)))) / 255


def scaled(factor):
    curves = [made_up.loss(step, factor=factor, fitted=False) for step in (0, 1)]
    return [made_up.jumps(factor=factor, count=9), *curves, made_up.incident(factor=factor)] + [
        make(factor=factor, tokens=3) for make in (made_up.jsd, made_up.paths)
    ]


CASES = {
    "one block": lambda: [
        made_up.jumps(layers=1, count=1),
        *(made_up.loss(step, length=1, fitted=False) for step in (0, 1)),
        made_up.jsd(step=0, layers=1, tokens=1),
        made_up.paths(points=1, tokens=1, components=1),
        made_up.decoding(prompts=1, length=1, answers=False),
        made_up.incident(layers=1, steps=1),
    ],
    "eighty blocks": lambda: [
        made_up.jumps(layers=80, count=9, floor=1e-9),
        *(made_up.loss(step, length=131_072) for step in (9, 999_999)),
        made_up.jsd(step=9, layers=79),
        made_up.jsd(step=999_999, layers=80),
        made_up.paths(points=80, tokens=100),
        made_up.decoding(length=600),
        made_up.incident(layers=80),
    ],
    "empty": lambda: [
        replace(made_up.jumps(count=0), distance={}),
        *(made_up.loss(step, length=0, fitted=False) for step in (0, 1)),
        made_up.jsd(tokens=0),
        made_up.paths(tokens=0, components=0),
        made_up.decoding(prompts=0),
        made_up.incident(steps=0),
    ],
    "zero": lambda: scaled(0),
    "NaN": lambda: scaled(np.nan),
    "infinite": lambda: scaled(np.inf),
    "any text": lambda: [
        made_up.jsd(words=ODD_WORDS, tokens=12),
        made_up.paths(words=ODD_WORDS[-5:], tokens=5),
        made_up.decoding(words=ODD_WORDS, prompts=1),
        made_up.loss(split="$\\oops$"),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_every_figure_is_drawn_with_its_text_on_the_sheet(case):
    with np.errstate(all="ignore"):
        records = CASES[case]()
    drawn = sheets(*records)
    assert len(drawn) >= 7
    for name, sheet in drawn.items():
        assert Image.open(io.BytesIO(sheet.png())).width == 1024
        for words, text in texts(sheet).items():
            assert words.isprintable()
            assert all(sheet.figure.bbox.contains(*corner) for corner in text.get_window_extent().corners()), (
                name,
                words,
            )


def test_the_cdf_reaches_one_half_at_the_median():
    record = made_up.jumps(floor=0.1)
    sheet = sheets(record)["jump_cdf"]
    labels = texts(sheet)
    curve = next(line for line in sheet.figure.findobj(Line2D) if line.get_color() == BLUE)
    half = (labels["0.4"].get_position()[1] + labels["0.6"].get_position()[1]) / 2
    x = np.interp(-half, -curve.get_ydata(), curve.get_xdata())
    ten, hundred = labels["10"].get_position()[0], labels["100"].get_position()[0]
    assert 10 ** (1 + (x - ten) / (hundred - ten)) == pytest.approx(record.distance["token"].p50[-1], rel=0.01)
    assert "16-bit rounding floor (step): 0.1" in labels


def test_the_legend_gives_the_fit_or_says_that_there_is_none():
    labels = texts(sheets(made_up.loss(9, fitted=False), made_up.loss(80))["loss_by_position"])
    assert {"step 9: the data fix no exponent", "step 80: 4.00 + 3.2 T", "−0.47 ± 0.05"} <= set(labels)


def test_a_heatmap_cell_lies_at_its_token_and_block():
    record = made_up.jsd(layers=12, tokens=10)
    sheet = sheets(record)["jsd_by_token"]
    x, y = texts(sheet)["twelve"].get_position()[0], texts(sheet)["7"].get_position()[1]
    assert pixel(sheet, x + 0.1, y) == pytest.approx(HEAT(record.jsd[7, 3])[:3], abs=0.01)


def test_decoding_marks_lie_at_their_step_and_position():
    record = made_up.decoding(prompts=1, length=5, answers=False)
    changed, committed = np.zeros((2, 1, 5, 5), dtype=bool)
    changed[0, 1, 3] = committed[0, 3, 1] = True
    record = replace(record, predictions=np.tile(np.arange(5), (1, 5, 1)), changed=changed, committed=committed)
    sheet = sheets(record)["decoding_trace"]
    for word, step, colour in (("twelve", "2", ORANGE), ("farmer", "4", BLUE), ("has", "3", "white")):
        x, y = texts(sheet)[word].get_position()[0], texts(sheet)[step].get_position()[1]
        assert pixel(sheet, x, y) == pytest.approx(to_rgb(colour), abs=0.01)


def test_the_users_style_and_random_state_neither_matter_nor_change():
    record = made_up.jsd(tokens=5)
    plain = [sheet.png() for sheet in sheets(record).values()]
    style = {"text.usetex": True, "font.family": "serif", "text.color": "w", "figure.facecolor": "k", "font.size": 30}
    with matplotlib.rc_context(style | {"figure.autolayout": True, "lines.linewidth": 9}):
        before = str(matplotlib.rcParams), random.getstate(), np.random.get_state()[1].tobytes()
        assert [sheet.png() for sheet in sheets(record).values()] == plain
        assert (str(matplotlib.rcParams), random.getstate(), np.random.get_state()[1].tobytes()) == before


MANY_FIGURES = """
import gc, sys
from matplotlib.figure import Figure
from lightning_hstats.outputs import gallery, stills
from tests.outputs import made_up

[subject] = gallery.Gallery().add(made_up.jumps())
assert all(stills.draw(subject) for _ in range(int(sys.argv[1])))
gc.collect()
print(sum(type(thing) is Figure for thing in gc.get_objects()))
print(*(m for m in sys.modules if m.startswith(("matplotlib.pyplot", "matplotlib.backends.backend_", "tkinter"))))
"""


@pytest.mark.parametrize("count", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_no_gui_loads_and_no_figure_stays(count, pytestconfig):
    command, environment = [sys.executable, "-c", MANY_FIGURES, str(count)], os.environ | {"DISPLAY": ":0"}
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment, text=True)
    assert printed.split() == ["0", "matplotlib.backends.backend_agg"]
