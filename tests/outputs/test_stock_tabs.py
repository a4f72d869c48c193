"""What TensorBoard's own tabs are given."""

import html
import io
import re
from dataclasses import replace

import fsspec
import numpy as np
import pytest
from PIL import Image
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from benchmarks.tab import made_up
from benchmarks.tab.made_up import ORIGIN, START
from lightning_hstats.monitors.stability import _TAGS as STABILITY_TAGS
from lightning_hstats.outputs import Outputs, event_files
from lightning_hstats.records.base import Scalars
from lightning_hstats.records.reading import read_run
from lightning_hstats.records.rewinds import RewindEvent, Rewound
from tests.outputs.events import eventually, our_threads, values

pytestmark = [
    pytest.mark.filterwarnings("error::lightning_hstats.errors.HStatsWarning"),
    pytest.mark.usefixtures("drawn"),
]


def write(directory, records, origin=ORIGIN, **options):
    outputs = Outputs(str(directory), origin, **options)
    outputs.emit([START, *records])
    outputs.close()
    return outputs


def one_of_each():
    alert = made_up.incident()
    others = [made_up.jumps(floor=0.1), made_up.loss(48), made_up.loss(), made_up.jsd(), made_up.paths()]
    return [*others, made_up.decoding(), alert.signals, alert, Scalars(step=49, values={"hstats_cost/share": 0.25})]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "student"])
def test_each_record_gives_its_scalars_and_figures_under_the_name(tmp_path, name, real_figures):
    records, prefix = one_of_each(), f"{name}/" if name else ""
    outputs = write(tmp_path, records, replace(ORIGIN, name=name))

    scalars = values(tmp_path, "simple_value")
    for record in records:
        for tag, value in record.scalars().items():
            assert (record.step, np.float32(value)) in scalars[prefix + tag]
    images = values(tmp_path, "image")
    assert set(images) == {
        f"{prefix}hstats_{tag}"
        for tag in (
            *("jump/cdf", "loss/val/by_position", "loss/val/by_step", "jsd/by_block", "jsd/by_token", "jsd/by_step"),
            *("path/grid", "path/distance", "decoding/trace", "alerts/step_0000150_spike_norm"),
        )
    }
    for [(_, image)] in images.values():
        assert Image.open(io.BytesIO(image.encoded_image_string)).size == (image.width, image.height)
    run = read_run(tmp_path, name=name)
    assert (len(run.jumps), len(run.losses), len(run.jsd), len(run.alerts), run.skipped) == (1, 2, 1, 1, [])
    assert outputs.busy_seconds > 0
    assert not our_threads()


def test_the_layout_has_no_chart_that_matches_nothing(tmp_path):
    stability = Scalars(step=99, values=dict.fromkeys(STABILITY_TAGS.values(), 1.0))
    event = RewindEvent(step=175, to_step=100, alert=made_up.incident().alert, lr_factor=1.0, onset=150)
    rare = [stability, replace(made_up.loss(99), in_context=-0.2), Rewound(step=174, event=event), made_up.data()]
    write(tmp_path, [*one_of_each(), *rare], replace(ORIGIN, name="a"))
    [(_, tensor)] = values(tmp_path, "tensor")["custom_scalars__config__"]
    tags = values(tmp_path, "simple_value")
    charts = [chart for category in Layout.FromString(tensor.string_val[0]).category for chart in category.chart]
    assert len(charts) > 10
    for chart in charts:
        assert any(re.match(chart.multiline.tag[0], tag) for tag in tags), chart.title


def test_one_huge_norm_leaves_the_bulk_readable(tmp_path):
    norms = np.append(np.random.default_rng(0).lognormal(0, 0.3, 5000), 1e4)
    write(tmp_path, [replace(made_up.jumps(layers=1), norm=made_up.distribution(norms[None]))])

    [(_, histogram)] = values(tmp_path, "histo")["hstats_log10_norm/layer_00"]
    expected, _ = np.histogram(np.log10(norms), [histogram.min, *histogram.bucket_limit])
    assert list(histogram.bucket) == list(expected)
    assert histogram.num == 5001
    assert histogram.max == pytest.approx(4, abs=0.01)
    assert max(histogram.bucket) < 5001 / 3


def test_eighty_blocks_give_few_charts(tmp_path):
    write(tmp_path, [made_up.jumps(layers=80, count=20)])
    tags = values(tmp_path, "histo")
    assert len(tags) == 19
    assert {"hstats_log10_jump/token/layer_00", "hstats_log10_jump/token/layer_79"} <= set(tags)


@pytest.mark.parametrize("factor", [0, np.nan, np.inf])
def test_values_without_a_logarithm_give_no_histogram(tmp_path, factor):
    write(tmp_path, [made_up.jumps(factor=factor, count=10)])
    assert not values(tmp_path, "histo")
    assert len(read_run(tmp_path).jumps) == 1


def test_training_text_stays_text(tmp_path):
    marked_up = "**a** [b](c) ![d](e) <b>f</b> `g` &amp; _h_"
    text = (f"{marked_up}\n\n# i\n```\n", "\x1b[31m", "\r| j |\ud800")
    write(tmp_path, [made_up.incident(text=text, summary=marked_up, checkpoint="a\n\n*b*.ckpt")])

    [(_, tensor)] = values(tmp_path, "tensor")["hstats_alerts/step_0000150_spike_norm"]
    page = markdown_to_safe_html(tensor.string_val[0])
    assert re.findall(r"<(\w+)", page) == ["h3", "p", "pre", "code"]
    assert html.unescape(page).count(marked_up) == 2
    assert r"\n\n# i\n```\n⟦\x1b[31m⟧\r| j |" in page


def test_a_remote_directory_shows_records_before_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "_PART_BYTES", 500)
    url, store = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    outputs = Outputs(url, ORIGIN)
    outputs.emit([START, made_up.incident()])
    eventually(lambda: store.exists(url) and store.ls(url) and read_run(url).alerts)
    outputs.emit([made_up.jumps(199)])
    outputs.close()
    assert [record.step for record in read_run(url).jumps] == [199]
    assert len(store.ls(url)) > 1
    store.rm(url, recursive=True)
