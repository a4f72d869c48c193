"""The tab of the installed wheel in a real TensorBoard, and the report, in Chromium."""

import csv
import io
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.tab import board, logs, made_up
from lightning_hstats import cli
from lightning_hstats.records.alerts import Evidence
from lightning_hstats.records.base import End

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not board.CHROMIUM, reason="the tab's tests need `chromium` on the PATH"),
]
expect.set_options(timeout=30_000)

VIEWS = ("Signals", "Jumps", "Loss by position", "Data", "Layer JSD", "Trajectories", "Decoding")
MARKUP = (
    "<b>b</b>",
    "<img src=x>",
    "$x^2$",
    "%{x}",
    "<br>",
    "</script>",
    "&amp;",
    "\x1b[31m",
    "中文",
    "שלום",
    "\ud800",
    "",
)
ODD_NAME = "<i>$a$ & %{y}"


@pytest.fixture(scope="module")
def site(tmp_path_factory, pytestconfig):
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    shutil.copytree(pytestconfig.rootpath / "lightning_hstats", project / "lightning_hstats")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(pytestconfig.rootpath / name, project)
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.check_call([*pip, "wheel", *offline, "-w", project, project])
    subprocess.check_call([*pip, "install", *offline, "--no-compile", "-t", site, *project.glob("*.whl")])
    return site


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    history = [record for step in (49, 99, 149, 199) for record in logs.snapshots(step)]
    logs.write(root / "plain/0", [logs.start(), *history, made_up.incident(170)])
    again = [logs.start(150, "first", 2.0), *logs.snapshots(199), *logs.snapshots(249)]
    logs.write(root / "plain/1", again, branch="second")
    incident = made_up.incident(
        30,
        text=("before <b>", "<img src=x>", "$after$"),
        summary="<u>One batch</u>",
        cause="data",
        advice="Look at <b>it</b>.",
        evidence=(Evidence(signal="loss", before=3, after=9),),
    )
    logs.write(root / ODD_NAME, [logs.start(time=3.0), *logs.snapshots(49, MARKUP, 0.8), incident], "odd")
    return root


@pytest.fixture(scope="module")
def url(logdir, site):
    with board.tensorboard(logdir, "--load_fast=true", site=site) as address:
        yield address


def traces(frame, chart=0):
    return frame.locator(".chart.js-plotly-plot").nth(chart).evaluate("chart => chart.data.map((trace) => trace.name)")


def check_alert(frame):
    dialog = frame.get_by_role("dialog")
    expect(dialog.locator("mark")).to_have_text("<img src=x>")
    for text in ("<u>One batch</u>", "Look at <b>it</b>.", "likely causedata", "loss: 3 → 9"):
        expect(dialog).to_contain_text(text)
    expect(dialog.locator(".chart")).to_contain_text("onset")


def check_views(frame):
    for view in VIEWS:
        board.show(frame, view)
        expect(frame.locator("main .guide")).not_to_be_empty()
        expect(frame.locator(".chart .main-svg").first).to_be_visible()
        expect(frame.locator("main")).not_to_contain_text("could not be drawn")
        assert frame.locator("main img, main b, main u, .chart a[href]").count() == 0
        if view == "Layer JSD":
            labels = frame.locator(".xtick").all_text_contents()
            assert {*(word.replace(" ", "␣") for word in MARKUP[:7]), r"\x1b[31m", "中文", "שלום"} <= set(labels)
        if view == "Data":
            row = frame.locator(".passages li", has_text="source <b>b</b>, id <img src=x>").last
            expect(row.locator("blockquote")).to_contain_text("".join(MARKUP[:7]) + r"\x1b[31m")
            expect(row.locator(".trained")).to_have_count(10)
            expect(row.get_by_title("12 nats")).to_have_css("background-color", "rgba(232, 113, 10, 0.7)")
            expect(frame.locator(".legend", has_text="<img src=x>")).to_contain_text("$x^2$")
        if view == "Jumps":
            expect(frame.locator(".legend").first).to_contain_text(f"{ODD_NAME}: token, median")


def test_the_overview_opens_an_alert_by_keyboard_and_by_its_marker(page, url):
    frame = board.open_tab(page, url)
    expect(frame.locator(".verdict")).to_have_text(
        [
            "Spike at step 30, with no recovery so far: the typical norm of block 2 had a spike.",
            "No alerts. A rollback abandoned 1 alert.",
        ]
    )
    expect(frame.locator(".alerts tbody tr").last).to_contain_text("170abandoned")
    frame.get_by_role("button", name="Open spike at step 30").press("Enter")
    check_alert(frame)
    page.keyboard.press("Escape")
    expect(frame.get_by_role("dialog")).to_be_hidden()
    marker = frame.locator("main .chart").first.locator(".scatterlayer .point").first
    marker.evaluate("marker => marker.scrollIntoView({block: 'center'})")
    marker.hover(force=True)
    expect(frame.locator(".hovertext")).to_contain_text("Click to open")
    marker.click(force=True)
    check_alert(frame)


def test_every_view_shows_text_as_text(page, url):
    check_views(board.open_tab(page, url))


def test_slider_block_picker_runs_hover_and_zoom(page, url):
    frame = board.open_tab(page, url)
    board.show(frame, "Jumps")
    note = frame.locator(".subtitle").first
    expect(note).to_contain_text(f"block 3; steps 200–249 ({ODD_NAME}: steps 0–49)")
    frame.get_by_role("slider").press("ArrowLeft")
    frame.get_by_label("Block", exact=True).select_option("1")
    expect(note).to_contain_text("block 1; steps 150–199 (")
    frame.get_by_label(ODD_NAME).uncheck()
    expect(note).not_to_contain_text(ODD_NAME)
    expect(note).to_contain_text("block 1; steps 150–199")
    board.settle(frame)
    assert [name.split(",")[0] for name in traces(frame) if name] == ["token", "step", "segment", "median"]

    chart, x_range = frame.locator(".chart").first, "chart => chart.layout.xaxis.range"
    chart.hover()
    before = chart.evaluate(x_range)
    chart.locator('[data-title="Zoom in"]').click()
    assert chart.evaluate(x_range)[0] > before[0]

    board.show(frame, "Layer JSD")
    cells = frame.locator(".card", has_text="JSD by token and block").locator(".nsewdrag")
    cells.hover(position={"x": cells.bounding_box()["width"] * 4.3 / 12, "y": 10})
    expect(frame.locator(".hovertext")).to_contain_text("token ␣eggs")


def test_it_follows_tensorboards_dark_mode(chromium, url):
    page = board.new_page(chromium, color_scheme="dark")
    frame = board.open_tab(page, url)
    page.evaluate("document.body.classList.add('dark-mode')")
    expect(frame.locator(".main-svg").first).to_have_css("background-color", "rgb(38, 38, 38)")
    page.close()


def test_it_follows_a_run_from_nothing_under_a_prefix_and_the_python_loader(page, site, tmp_path):
    with board.tensorboard(tmp_path, "--load_fast=false", "--path_prefix=/below", site=site) as address:
        frame = board.open_tab(page, address)
        expect(frame.get_by_role("status")).to_contain_text("lightning-hstats demo")
        logs.write(tmp_path / "live", [logs.start(), logs.signals(49)])
        expect(frame.locator(".verdict")).to_have_text("No alerts so far, but spike detection needs 100 steps.")
        logs.write(tmp_path / "live", [logs.signals(99)], spoil=logs.as_version_99)
        path = logs.write(tmp_path / "live", [made_up.incident(120), logs.signals(149)])
        path.write_bytes(path.read_bytes()[:-100])
        expect(frame.locator(".verdict")).to_contain_text("Spike at step 120")
        expect(frame.locator(".skipped")).to_contain_text("newer format, version 99")
        page.goto("about:blank")


def test_the_report_needs_nothing_but_its_file(page, logdir, tmp_path):
    assert cli.main(["report", str(logdir), "-o", str(tmp_path / "report.html")]) == 0
    page.goto((tmp_path / "report.html").as_uri())
    page.get_by_role("button", name="Open spike at step 30").click()
    check_alert(page)
    page.get_by_role("button", name="Close").click()
    check_views(page)


def test_the_report_keeps_every_axis(page, tmp_path):
    for axis in ("depth", "recurrence"):
        logs.write(tmp_path / axis, [logs.start(), replace(made_up.paths(), axis=axis)], axis)
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    page.goto((tmp_path / "report.html").as_uri())
    board.show(page, "Trajectories")
    for axis in ("recurrence", "depth"):
        page.get_by_label("Along", exact=True).select_option(axis)
        expect(page.locator("h2").first).to_contain_text(f"Paths along {axis}")


def test_a_live_sweep(page, tmp_path):
    """A run that turns bad is shown, takes no focus, and is marked as stale when the server is gone."""
    for index in range(6):
        logs.write(tmp_path / f"run{index}", [logs.start(time=1.0 + index), logs.signals(49)], str(index))
    with board.tensorboard(tmp_path) as address:
        frame = board.open_tab(page, address)
        expect(frame.locator(".verdict")).to_have_count(4)
        logs.write(tmp_path / "run0", [made_up.incident(120)], "0")
        expect(frame.locator(".verdict").first).to_contain_text("Spike at step 120")
        expect(frame.get_by_role("checkbox", name="run0")).to_be_checked()

        button = frame.get_by_role("button", name="Open spike at step 120")
        button.focus()
        logs.write(tmp_path / "run0", [made_up.incident(100)], "0")
        logs.write(tmp_path / "run1", [made_up.incident(90, kind="non_finite")], "1")
        expect(frame.locator(".alerts tbody tr")).to_have_count(3)
        expect(button).to_be_focused()
    expect(frame.get_by_role("alert")).to_contain_text("What you see is from")
    expect(frame.get_by_role("alert")).to_be_in_viewport()
    expect(frame.locator("main")).to_have_css("filter", "grayscale(1)")
    page.goto("about:blank")
    page.errors.clear()  # the requests that failed


def test_the_address_keeps_what_is_shown_and_back_stays_in_the_tab(page, url):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    frame = board.open_tab(page, url)
    frame.get_by_role("button", name="Open spike at step 30").click()
    check_alert(frame)
    page.reload()
    check_alert(frame := page.wait_for_selector("iframe").content_frame())
    page.go_back()
    expect(page.frame_locator("iframe").get_by_role("dialog")).to_be_hidden()

    board.show(frame := page.wait_for_selector("iframe").content_frame(), "Jumps")
    frame.get_by_label(ODD_NAME).uncheck()
    frame.get_by_label("Block", exact=True).select_option("1")
    frame.get_by_role("slider").press("ArrowLeft")
    expect(frame.locator(".subtitle").first).to_have_text("training data; block 1; steps 150–199")
    frame.get_by_role("button", name="Copy link").click()
    expect(frame.get_by_role("button", name="Copied")).to_be_visible()
    page.wait_for_url(link := page.evaluate("navigator.clipboard.readText()"))
    page.goto("about:blank")
    page.goto(link)
    frame = page.wait_for_selector("iframe").content_frame()
    expect(frame.locator(".subtitle").first).to_have_text("training data; block 1; steps 150–199")
    expect(frame.get_by_label(ODD_NAME)).not_to_be_checked()


def test_zoom_and_hidden_curves_stay_with_what_they_were_meant_for(page, url):
    frame = board.open_tab(page, url)
    chart, x_range = frame.locator(".chart").last, "chart => chart.layout.xaxis.range"
    chart.hover()
    chart.locator('[data-title="Zoom in"]').click()
    zoomed = chart.evaluate(x_range)
    frame.get_by_label("Signal", exact=True).select_option("jump")
    expect(frame.locator(".subtitle").last).to_contain_text("typical token jump")
    board.settle(frame)
    assert chart.evaluate(x_range) == zoomed

    board.show(frame, "Jumps")
    chart, hidden = frame.locator(".chart").first, "c => c.data.filter((t) => t.visible === 'legendonly' && t.name)"
    chart.locator(".legendtoggle").first.click()
    frame.wait_for_function(f"({hidden})(document.querySelector('.chart')).length")
    assert [trace["name"].split(",")[0] for trace in chart.evaluate(hidden)] == ["plain/0: token"]
    frame.get_by_label("plain/0", exact=True).uncheck()
    board.settle(frame)
    assert chart.evaluate(hidden) == []


def download(page, frame, kind):
    with page.expect_download() as started:
        frame.get_by_label(f"Export {kind}").first.click()
    return started.value.path().read_bytes()


@pytest.mark.parametrize("place", ["tab", "report"])
def test_an_export_is_a_column_wide_and_says_what_it_shows(page, url, logdir, tmp_path, place):
    if place == "report":
        assert cli.main(["report", str(logdir), "-o", str(tmp_path / "report.html")]) == 0
        page.goto((tmp_path / "report.html").as_uri())
    frame = board.open_tab(page, url) if place == "tab" else page
    name = frame.locator("tr", has=frame.get_by_label("plain/0", exact=True)).get_by_label("Short name")
    name.fill("=base <1>")
    name.press("Enter")
    board.show(frame, "Loss by position")

    picture = Image.open(io.BytesIO(download(page, frame, "PNG"))).convert("RGBA")
    assert (picture.width / 300, picture.getpixel((1, 1))) == (pytest.approx(3.4, abs=0.01), (255, 255, 255, 255))
    text = " ".join(ElementTree.fromstring(download(page, frame, "SVG")).itertext())
    assert all(part in text for part in ("Loss by position (val)", "val data; step 249", "=base <1>: 3.22 + 3.20"))
    if place == "tab":
        assert re.match(rb"%PDF.*MediaBox \[ 0 0 244.8 ", download(page, frame, "PDF"), re.DOTALL)
    else:
        page.evaluate("window.print = () => (window.printed = true); null")
        page.get_by_label("Export PDF").first.click()
        page.wait_for_function("window.printed")
        assert len(re.findall(rb"/MediaBox \[0 0 24[45]", page.pdf(prefer_css_page_size=True))) == 1
    rows = list(csv.DictReader(download(page, frame, "CSV").decode().splitlines()))
    assert (rows[0]["series"][:10], rows[0]["x_axis"]) == ("'=base <1>", "T, tokens of context")
    assert [float(row["y"]) for row in rows[:7]] == pytest.approx(made_up.loss(249, length=32).loss[:7])

    board.show(frame, "Overview")
    cells = list(csv.DictReader(download(page, frame, "CSV").decode().splitlines()))
    assert float(cells[0]["value"]) == pytest.approx(logs.signals(49).per_layer["norm"][0, 0])


def test_a_sweeps_report_opens_on_all_its_runs_worst_first(page, tmp_path):
    for index in range(12):
        records = [logs.start(time=1.0 + index), logs.signals(49, 1), logs.signals(99, 1)]
        records += [End(step=99, status="failed", error="KeyError", time=20.0)] * (index == 7)
        records += [made_up.incident(80, 1, kind="non_finite")] * (index == 4)
        logs.write(tmp_path / f"{'a_long_name_' * 6}seed={index}", records, str(index))
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".about")).to_contain_text(re.compile(rf"report.*12 runs, 2 with .*\d-\d\d-.*{tmp_path.name}"))
    rows = page.locator(".sweep tbody tr")
    expect(rows.last).to_be_in_viewport()
    assert [box.input_value() for box in page.get_by_label("Short name").all()[:3]] == ["seed=4", "seed=7", "seed=0"]
    expect(rows.nth(1)).to_contain_text("Failed with KeyError")
    assert len(set(rows.locator(".swatch").evaluate_all("all => all.map((each) => each.style.background)"))) == 12


def report(page, logdir, address=""):
    assert cli.main(["report", str(logdir), "-o", str(logdir / "report.html")]) == 0
    page.goto((logdir / "report.html").as_uri() + address)
    board.settle(page)


# For some points of each trace: its place on each axis, the label of the tick there if it has one, and the hover.
PROBE = """(chart) => chart._fullData.filter((trace) => trace.visible === true).flatMap((trace) => {
  const [xaxis, yaxis] = [trace.xaxis, trace.yaxis].map((id) => chart._fullLayout[`${id[0]}axis${id.slice(1)}`]);
  const isCells = trace.type === "heatmap";
  const all = isCells
    ? [...trace.z].flatMap((row, j) => [...row].map((z, i) => ({ x: trace.x[i], y: j, z })))
    : [...trace.x].map((x, i) => ({ x, y: trace.y[i], z: trace.y[i], number: i }));
  const points = all.filter(({ x, z }) => Number.isFinite(x + z));
  return [points[points.length >> 1], points.at(-1)].filter(Boolean).map(({ x, y, number }) => {
    const at = { curveNumber: trace.index, ...(isCells ? { xval: x, yval: y } : { pointNumber: number }) };
    Plotly.Fx.unhover(chart); // which also ends the pause between two hovers
    Plotly.Fx.hover(chart, [at], trace.xaxis + trace.yaxis);
    const label = chart.querySelector(".hovertext text.nums");
    const lines = label?.querySelector(".line") ? [...label.querySelectorAll(".line")] : [label];
    const place = (axis, value) => ({
      label: axis._input.title.text.replaceAll("&#37;", "%"),
      value,
      named: Boolean(axis.labelalias),
      tick: [...chart.querySelectorAll(`.${axis._id}tick text`)].find((text) => text.__data__.x === value)?.textContent,
    });
    return { places: [place(xaxis, x), place(yaxis, y)], hover: lines.map((line) => line?.textContent ?? "") };
  });
})"""


def test_hover_csv_and_ticks_agree_on_every_figure_of_a_deep_model_that_loops(page, tmp_path):
    layers = tuple((block, call) for block in range(30) for call in range(2 if block == 3 else 1))
    names = [f"{block} (call 2)" if call else str(block) for block, call in layers]
    records = [logs.start(), made_up.incident(80, 31, layer=3, call=1), made_up.incident(90, 31, layer=None)]
    for step in (49, 99):
        deep = [logs.signals(step, 31), made_up.jumps(step, 31, 50), made_up.jsd(step, 31, 8)]
        deep.append(replace(made_up.paths(step, 31, 2), axis="depth"))
        records += [replace(record, layers=layers) for record in deep]
        records += [made_up.loss(step, length=32), made_up.decoding(step, 1, 6), made_up.data(step)]
    logs.write(tmp_path, records)
    report(page, tmp_path)
    checked = set()
    for view in ("Overview", *VIEWS):
        board.show(page, view)
        for card in page.locator(".card:has(.js-plotly-plot .main-svg)").all():
            title, chart = card.locator("h2").evaluate("h2 => h2.firstChild.textContent"), card.locator(".chart")
            rows = list(csv.DictReader(download(page, card, "CSV").decode().splitlines()))
            for point in chart.evaluate(PROBE):
                shown = {}
                for which, place in zip("xy", point["places"], strict=True):
                    if place["label"]:
                        line = next((each for each in point["hover"] if each.startswith(f"{place['label']} ")), "")
                        assert line, (title, point)
                        shown[which] = text = line.removeprefix(f"{place['label']} ").partition(" ± ")[0]
                        if place["named"]:
                            assert place.get("tick") in (None, text), title
                        else:
                            assert float(text.replace(",", "").replace("−", "-")) == pytest.approx(
                                place["value"], rel=1e-3
                            ), title
                            shown[which] = place["value"]
                assert any(all(same(row[which], value) for which, value in shown.items()) for row in rows), title
            blocks = {row[which] for row in rows for which in "xy" if row[f"{which}_axis"] == "block"}
            assert not blocks or {"0", "29"} <= blocks <= {*names, "none"}, title
            if title == "What each block predicts":
                assert {row["y"] for row in rows} == {word.replace(" ", "␣") for word in made_up.WORDS[:8]}
            if title == "Paths along depth":
                assert all(re.match("token [01] “␣(A|farmer)”", row["text"]) for row in rows)
                assert any(row["text"].endswith("block 3 (call 2)") for row in rows)
            checked.add(title)
    assert len(checked) >= 30


def same(cell, value):
    return (
        cell == value
        if isinstance(value, str)
        else bool(re.fullmatch(r"[-+.\de]+", cell)) and float(cell) == pytest.approx(value)
    )


def test_the_report_has_every_passage_and_prompt_and_its_runs_can_be_unticked(page, tmp_path):
    for name, last, factor in (("calm", 99, 1.0), ("wild", 49, 1e6)):
        records = [made_up.jumps(last, count=20, factor=factor), made_up.jsd(last), made_up.decoding(last)]
        logs.write(tmp_path / name, [logs.start(), *records], name)
    report(page, tmp_path)
    board.show(page, "Layer JSD")
    page.get_by_label("Probe text").select_option("2")
    expect(page.locator(".card", has_text="What each block predicts").first).to_contain_text("sequence 2, tokens 0–3")
    board.show(page, "Decoding")
    page.get_by_label("Prompt", exact=True).select_option("3")
    expect(page.locator(".subtitle").first).to_contain_text("prompt 3")
    board.show(page, "Jumps")
    expect(page.locator(".subtitle").first).to_contain_text("wild")
    page.get_by_label("wild", exact=True).uncheck()
    expect(page.locator(".subtitle").first).to_have_text("training data; block 3; steps 0–99")
    board.settle(page)
    assert page.locator(".chart").first.evaluate("chart => chart.layout.xaxis.range[1]") < 4


@pytest.mark.parametrize("place", ["tab", "report"])
def test_a_hidden_run_leaves_an_export(page, url, logdir, tmp_path, place):
    if place == "report":
        report(page, shutil.copytree(logdir, tmp_path / "logs"))
    frame = board.open_tab(page, url) if place == "tab" else page
    board.show(frame, "Loss by position")
    assert ODD_NAME in " ".join(ElementTree.fromstring(download(page, frame, "SVG")).itertext())
    frame.locator(".chart").first.locator(".legendtoggle").last.click()
    frame.wait_for_function("document.querySelector('.chart').data.some((trace) => trace.visible === 'legendonly')")
    text = " ".join(ElementTree.fromstring(download(page, frame, "SVG")).itertext())
    assert ("$a$" in text, "step 49" in text, "plain/0" in text) == (False, False, True)


def test_columns_sort_and_a_double_click_leaves_the_alert_open(page, tmp_path):
    for name, mean in (("b", 2.52), ("a", 56.5), ("c", 10.0)):
        signals = logs.signals(49)
        signals.per_step["loss"][:] = mean
        records = [signals, replace(made_up.loss(split="train"), mean=mean), made_up.incident(30)]
        logs.write(tmp_path / name, [logs.start(), *records], name)
    report(page, tmp_path)
    for column, order in (("Loss", "bca"), ("Loss", "acb"), ("Run", "abc")):
        page.locator(".sweep").get_by_role("button", name=column, exact=True).click()
        assert "".join(box.input_value() for box in page.get_by_label("Short name").all()) == order
    page.get_by_role("button", name="Open spike at step 30").first.dblclick(delay=100)
    expect(page.get_by_role("dialog")).to_contain_text("how it ended")
    expect(page.get_by_role("dialog")).to_be_visible()


def test_links_to_missing_runs_and_a_reload_after_a_run_turned_bad(page, tmp_path):
    for index in range(5):
        logs.write(tmp_path / f"run{index}", [logs.start(time=1.0 + index), logs.signals(49)], str(index))
    with board.tensorboard(tmp_path) as address:
        page.goto(f"{address}#hstats&view=overview&runs=gone&of=gone&alert=1-a")
        frame = page.frame_locator("iframe")
        expect(frame.get_by_role("dialog")).to_contain_text("This alert is not in these logs.")
        expect(frame.locator("main")).to_contain_text("The link names a run that is not in these logs.")
        frame.get_by_role("button", name="Close").click()
        logs.write(tmp_path / "run0", [made_up.incident(40)], "0")
        expect(frame.get_by_role("checkbox", name="run0")).to_be_checked()
        page.reload()
        expect(frame.locator(".verdict")).to_have_count(5)
        page.goto("about:blank")
