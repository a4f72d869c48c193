"""The tab of the installed wheel in a real TensorBoard, and the report, in Chromium."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from lightning_hstats import cli
from tests.outputs import made_up
from tests.support import board, logs

pytestmark = pytest.mark.skipif(not board.CHROMIUM, reason="the tab's tests need `chromium` on the PATH")
expect.set_options(timeout=30_000)

VIEWS = ("Jumps", "Loss by position", "Layer JSD", "Trajectories", "Decoding")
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
    incident = made_up.incident(30, text=("before <b>", "<img src=x>", "$after$"), summary="<u>One batch</u>")
    logs.write(root / ODD_NAME, [logs.start(time=3.0), *logs.snapshots(49, MARKUP, 0.8), incident], "odd")
    return root


@pytest.fixture(scope="module")
def chromium():
    with board.browser() as launched:
        yield launched


@pytest.fixture(scope="module")
def url(logdir, site):
    with board.tensorboard(logdir, "--load_fast=true", site=site) as address:
        yield address


@pytest.fixture
def page(chromium):
    page = board.new_page(chromium)
    yield page
    page.close()
    assert page.errors == []


def traces(frame, chart=0):
    return frame.locator(".chart.js-plotly-plot").nth(chart).evaluate("chart => chart.data.map((trace) => trace.name)")


def check_alert(frame):
    dialog = frame.get_by_role("dialog")
    expect(dialog.locator("mark")).to_have_text("<img src=x>")
    expect(dialog).to_contain_text("<u>One batch</u>")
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
        if view == "Jumps":
            expect(frame.locator(".legend").first).to_contain_text(f"{ODD_NAME}: token, median")


def test_the_overview_opens_an_alert_by_keyboard_and_by_its_marker(page, url):
    frame = board.open_tab(page, url)
    expect(frame.locator(".verdict")).to_have_text(
        ["No alerts. 1 abandoned by a rollback.", "1 alert: spike at step 30: norm of block 2."]
    )
    expect(frame.locator("tbody tr").first).to_contain_text("170abandoned")
    frame.get_by_role("button", name="Open spike at step 30").press("Enter")
    check_alert(frame)
    page.keyboard.press("Escape")
    expect(frame.get_by_role("dialog")).to_be_hidden()
    marker = frame.locator("main .chart").nth(1).locator(".scatterlayer .point").first
    marker.hover(force=True)
    expect(frame.locator(".hovertext")).to_contain_text("Click to open")
    marker.click(force=True)
    check_alert(frame)


def test_every_view_shows_text_as_text(page, url):
    check_views(board.open_tab(page, url))


def test_slider_block_picker_runs_hover_zoom_and_export(page, url):
    frame = board.open_tab(page, url)
    board.show(frame, "Jumps")
    note = frame.locator(".note").first
    expect(note).to_contain_text("block 3; plain/0: steps 200–249")
    frame.get_by_role("slider").press("ArrowLeft")
    frame.get_by_label("Block", exact=True).select_option("1")
    expect(note).to_contain_text("block 1; plain/0: steps 150–199")
    frame.get_by_label(ODD_NAME).uncheck()
    expect(note).to_contain_text("block 1; steps 150–199")
    assert [name.split(",")[0] for name in traces(frame) if name] == ["token", "step", "segment"]

    chart, x_range = frame.locator(".chart").first, "chart => chart.layout.xaxis.range"
    chart.hover()
    before = chart.evaluate(x_range)
    chart.locator('[data-title="Zoom in"]').click()
    assert chart.evaluate(x_range)[0] > before[0]
    with page.expect_download() as download:
        chart.locator('[data-title^="Download"]').click()
    assert download.value.path().read_bytes().startswith(b"\x89PNG")

    board.show(frame, "Layer JSD")
    cells = frame.locator(".card", has_text="JSD by token and block").locator(".nsewdrag")
    cells.hover(position={"x": cells.bounding_box()["width"] * 4.3 / 12, "y": 10})
    expect(frame.locator(".hovertext")).to_contain_text("“␣eggs”")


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
        expect(frame.locator(".verdict")).to_have_text(
            "No non-finite values. Spikes, drops and drift are judged from the 100th step on."
        )
        logs.write(tmp_path / "live", [logs.signals(99)], spoil=logs.as_version_99)
        path = logs.write(tmp_path / "live", [made_up.incident(120), logs.signals(149)])
        path.write_bytes(path.read_bytes()[:-100])
        expect(frame.locator(".verdict")).to_contain_text("1 alert: spike at step 120")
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


def test_an_older_run_is_shown_once_it_has_an_alert(page, site, tmp_path):
    for index in range(6):
        logs.write(tmp_path / f"run{index}", [logs.start(time=1.0 + index), logs.signals(49)], str(index))
    with board.tensorboard(tmp_path, site=site) as address:
        frame = board.open_tab(page, address)
        expect(frame.locator(".verdict")).to_have_count(4)
        logs.write(tmp_path / "run0", [made_up.incident(120)], "0")
        expect(frame.locator(".verdict").first).to_contain_text("1 alert: spike at step 120")
        expect(frame.get_by_role("checkbox", name="run0")).to_be_checked()
        page.goto("about:blank")
