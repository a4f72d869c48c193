"""Figures show their record's values, whatever those are, and leave the process as it was."""

import io
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from PIL import Image

from benchmarks.tab import made_up
from benchmarks.tab.made_up import ODD_WORDS
from lightning_hstats.figures import Figure, Line, Panel, static
from lightning_hstats.figures.fonts import fonts_for
from lightning_hstats.figures.style import BLUE
from lightning_hstats.outputs import gallery
from lightning_hstats.records.alerts import Incident
from lightning_hstats.records.views.incident import incident_figure

pytestmark = pytest.mark.filterwarnings("error")


def figures(*records):
    """The first figure under each tag of the Images tab."""
    histories, found = {}, {}
    for record in records:
        if isinstance(record, Incident):
            found["alert"] = incident_figure(record)
        else:
            histories[type(record)] = gallery.extended(histories.get(type(record), []), record)
    found |= {each.tag: each.cards[0].figure() for history in histories.values() for each in gallery.subjects(history)}
    return {tag: figure for tag, figure in found.items() if figure.panels}


def drawn(figure, width=static.PAGE):
    made = static.matplotlib_figure(figure, width)
    made.canvas.draw()
    return made


def legend(made):
    return [text.get_text() for text in made.legends[0].get_texts()]


def pixel(made, x, y):
    """The colour at a place of the first panel."""
    column, row = made.axes[0].transData.transform((x, y))
    return np.asarray(made.canvas.buffer_rgba())[-round(row), round(column), :3] / 255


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


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_figure_is_drawn_at_a_columns_width_with_its_text_on_the_page(case):
    with np.errstate(all="ignore"):
        found = figures(*CASES[case]())
        assert len(found) >= 6
        for tag, figure in found.items():
            made = drawn(figure, static.COLUMN)
            assert all(text.get_text().replace("\n", "").isprintable() for text in made.findobj(Text))
            for part in (*made.texts, *made.legends):
                assert all(made.bbox.padded(1).contains(*at) for at in part.get_window_extent().corners()), tag


def test_the_cdf_reaches_one_half_at_the_median_that_it_shows():
    record = made_up.jumps(floor=0.1)
    made, median = drawn(figures(record)["hstats_jump/cdf"]), record.distance["token"].p50[-1]
    curve, ring = made.axes[0].lines[:2]
    assert np.interp(0.5, curve.get_ydata(), curve.get_xdata()) == pytest.approx(median, rel=0.01)
    assert ring.get_xydata().tolist() == [[median, 0.5]]
    assert {f"token, median {median:.3g} (n = 2,000)", "16-bit rounding floor of step, 0.1"} <= set(legend(made))


def test_the_legend_gives_the_fit_or_the_note_says_why_there_is_none():
    made = drawn(figures(made_up.loss(9, fitted=False), made_up.loss(80))["hstats_loss/val/by_position"])
    assert legend(made) == ["step 9: no fit", "step 80: 4.00 + 3.20·T⁻ᵅ, α = 0.47 ± 0.05"]
    assert "No fit at step 9: flat." in made.texts[1].get_text().replace("\n", " ")


def test_a_heatmap_cell_lies_at_its_token_and_block():
    record = made_up.jsd(layers=12, tokens=10)
    made = drawn(figures(record)["hstats_jsd/by_token"])
    assert made.axes[0].get_xticklabels()[3].get_text() == "␣twelve"
    assert pixel(made, 3.3, 7) == pytest.approx(matplotlib.colormaps["viridis"](record.jsd[7, 3])[:3], abs=0.01)


def test_decoding_marks_lie_at_their_step_and_position():
    changed, committed = np.zeros((2, 1, 5, 5), dtype=bool)
    changed[0, 1, 3] = committed[0, 3, 1] = True
    record = replace(made_up.decoding(prompts=1, length=5, answers=False), changed=changed, committed=committed)
    made = drawn(figures(record)["hstats_decoding/trace"])
    for step, position, colour in ((2, 3, "#f0932b"), (4, 1, BLUE)):
        assert pixel(made, step, position) == pytest.approx(to_rgb(colour), abs=0.01)


@pytest.mark.slow
def test_the_users_style_and_random_state_neither_matter_nor_change():
    found = figures(made_up.jsd(tokens=5)).values()
    plain = [static.render(figure) for figure in found]
    assert Image.open(io.BytesIO(plain[0])).width == 1024
    style = {"text.usetex": True, "font.family": "serif", "text.color": "w", "figure.facecolor": "k", "font.size": 30}
    with matplotlib.rc_context(style | {"figure.autolayout": True, "lines.linewidth": 9, "savefig.bbox": "tight"}):
        before = str(matplotlib.rcParams), random.getstate(), np.random.get_state()[1].tobytes()
        assert [static.render(figure) for figure in found] == plain
        assert (str(matplotlib.rcParams), random.getstate(), np.random.get_state()[1].tobytes()) == before


MANY_FIGURES = """
import gc, sys
from matplotlib.figure import Figure
from lightning_hstats.outputs import gallery, images
from benchmarks.tab import made_up

[subject] = gallery.subjects([made_up.loss()])
assert all(images.draw(subject) for _ in range(int(sys.argv[1])))
gc.collect()
print(sum(type(thing) is Figure for thing in gc.get_objects()))
print(*(m for m in sys.modules if m.startswith(("matplotlib.pyplot", "matplotlib.backends.backend_", "tkinter"))))
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_no_gui_loads_and_no_figure_stays(count, pytestconfig):
    command, environment = [sys.executable, "-c", MANY_FIGURES, str(count)], os.environ | {"DISPLAY": ":0"}
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment, text=True)
    assert printed.split() == ["0", "matplotlib.backends.backend_agg"]


@pytest.mark.slow
@pytest.mark.parametrize("width", [static.COLUMN, static.PAGE])
def test_every_axis_of_a_deep_model_has_three_ticks_whose_labels_do_not_collide(width):
    records = [
        made_up.jumps(layers=30, count=99),
        made_up.paths(points=30),
        made_up.decoding(),
        made_up.incident(layers=30),
    ]
    records += [make(step) for step in (0, 99) for make in (made_up.loss, partial(made_up.jsd, layers=30))]
    for tag, figure in figures(*records).items():
        for axes in drawn(figure, width).axes[: len(figure.panels)]:
            for ruler in (axes.xaxis, axes.yaxis):
                assert len(ruler.get_ticklocs()) >= 3, tag
                boxes = [text.get_window_extent().padded(-1) for text in ruler.get_ticklabels() if text.get_text()]
                assert not any(first.overlaps(second) for first, second in pairwise(boxes)), tag
            assert axes.get_xlabel() != "step" or axes.get_xlim()[0] > -1, tag


@pytest.mark.skipif(ord("深") not in fonts_for("深").drawable, reason="no installed font has Chinese")
def test_an_installed_font_draws_what_matplotlibs_own_lacks():
    figure = figures(made_up.jsd(words=("深度",), tokens=2))["hstats_jsd/by_token"]
    assert drawn(figure).axes[0].get_xticklabels()[0].get_text() == "深度"  # a missing glyph would warn


@pytest.mark.parametrize("length", [5, 12, 20, 30])
def test_a_narrow_legend_does_not_break_inside_a_number_and_its_error(length):
    name = f"{'w' * length} run at step 99: 3.22 + 3.20·T⁻ᵅ, α = 0.45 ± 0.13"
    figure = Figure([Panel([Line([0, 1], [0, 1], name)])])
    (entry,) = static.matplotlib_figure(figure, static.COLUMN).legends[0].get_texts()
    assert all(part in entry.get_text() for part in ("step 99", "3.22 + 3.20", "α = 0.45 ± 0.13"))
