"""A sweep can be read at a glance, in a real TensorBoard and in the report."""

import re
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.tab import board, logs, made_up
from lightning_hstats import Signal, cli
from lightning_hstats.records.alerts import Ending, Evidence
from lightning_hstats.records.base import End
from lightning_hstats.records.findings import Checked, Finding, Found

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not board.CHROMIUM, reason="the tab's tests need `chromium` on the PATH"),
]
expect.set_options(timeout=30_000)

USUAL = {"lr": 0.001, "warmup": 100, "clip": 1.0, "beta2": 0.95, "dropout": 0.0, "trainer.accumulate_grad_batches": 1}
LEAK = Finding(
    check="future_leak",
    severity="error",
    step=0,
    summary="The model can attend to future tokens.",
    advice="Pass `is_causal=True`, and not `<img src=x>`.",
)
CHECKED = Checked(step=0, passed=("labels_not_shifted", "eval_mode"), not_made={"double_bos": "it needs `tokenizer=`"})


def signals(loss):
    """150 steps of a model without experts, whose loss is `loss` from step 100 on."""
    for step in (49, 99, 149):
        record, declared = logs.signals(step), ("update_ratio", "max_load", "idle_experts")
        per_layer = record.per_layer | dict.fromkeys(declared, np.full((50, 4), np.nan))
        yield replace(
            record,
            per_layer=per_layer | {"update_ratio": np.full((50, 4), 0.01)},
            per_step=record.per_step | {"loss": np.full(50, loss if step > 100 else 3.3)},
            declared=tuple(Signal(name, per="block") for name in declared),
        )


def unstable(value):
    evidence = (Evidence(signal="norm_max", layer=1, before=11.94, after=151.2),)
    yield made_up.incident(100, signal="update_ratio", raised_at=100, value=value, baseline=1.0, evidence=evidence)
    yield Ending(step=140, raised_at=100, kind="spike", ended="lasted", ended_after=40)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    tokens = made_up.jsd(149, layers=4, tokens=4, words=(" a", "", "é", "<226>"))
    runs = {
        "unstable": ({"clip": None}, 3.3, unstable(900.0)),
        "warmup_too_high": ({"warmup": 1}, 2695.0, unstable(3.0)),
        "leak": ({"dropout": 0.1}, 3.3, [Found(step=0, finding=LEAK), CHECKED]),
        "a_very_long_name_" * 5: ({f"option_{index}": index for index in range(30)}, 3.3, [tokens]),
        "warning": ({"beta2": 0.999}, 3.3, [Found(step=0, finding=replace(LEAK, severity="warning"))]),
        "accumulated": ({"trainer.accumulate_grad_batches": 4}, 3.3, []),
        **{f"base{index}": ({}, 3.3, []) for index in range(6)},
    }
    for index, (name, (changes, loss, records)) in enumerate(runs.items()):
        start = replace(logs.start(time=1.0 + index), hyperparameters=USUAL | changes)
        end = End(step=149, status="finished", time=20.0)
        logs.write(root / name / "version_0", [start, *signals(loss), *records, end], name)
    assert cli.main(["report", str(root), "-o", str(root / "report.html")]) == 0
    return root


@pytest.fixture(scope="module")
def url(sweep):
    with board.tensorboard(sweep) as address:
        yield address


@pytest.fixture(params=["tab", "report"])
def frame(request, page, sweep, url):
    if request.param == "report":
        page.goto((sweep / "report.html").as_uri())
    opened = board.open_tab(page, url) if request.param == "tab" else page
    board.settle(opened)
    return opened


def row_of(frame, name):
    return frame.locator(".sweep tbody tr", has=frame.get_by_label(f"{name}/version_0"))


def card_of(frame, name):
    return frame.locator("main .card", has=frame.locator(f"h2 .run[title='{name}/version_0']"))


def test_twelve_runs_fit_on_one_screen_with_a_line_each_and_the_most_harmed_first(page, frame):
    rows = frame.locator(".sweep tbody tr")
    expect(rows).to_have_count(12)
    for theme, width in (("light", 1280), ("dark", 1280), ("dark", 1024)):
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=theme)
        page.evaluate("(dark) => document.body.classList.toggle('dark-mode', dark)", theme == "dark")
        expect(frame.locator("html")).to_have_attribute("data-theme", theme)
        expect(rows.last).to_be_in_viewport(ratio=1)
        assert max(row.bounding_box()["height"] for row in rows.all()) < 30
        frame.wait_for_function("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
        clipped = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth).length"
        assert frame.locator(".sweep td:nth-child(2) button, .alerts").evaluate_all(clipped) == 0
    names = [box.input_value() for box in frame.get_by_label("Short name").all()]
    assert names[:4] == ["warmup_too_high", "unstable", "leak", "warning"]
    verdicts = ["Loss diverged", "Unstable since step 100", "Model sees future tokens", "Model sees future tokens"]
    assert rows.locator("td:nth-child(2)").all_text_contents()[:5] == [*verdicts, "No alerts"]
    expect(rows.first).to_contain_text("2,695")
    marks = rows.get_by_role("img").evaluate_all("(all) => all.map((each) => [each.dataset.sign, each.ariaLabel])")
    assert marks[2:5] == [["✕", "Problem"], ["!", "Warning"], ["✓", "Healthy"]]


def test_each_run_shows_its_own_departures_and_all_can_be_reached(frame):
    for name, text in {"unstable": "clip=None", "accumulated": "accumulate_grad_batches=4", "base0": ""}.items():
        expect(row_of(frame, name).locator("td").last).to_have_text(text)
    many = row_of(frame, "a_very_long_name_" * 5).locator("td").last.get_by_role("button")
    many.click()
    expect(many).to_contain_text("option_29=29")
    assert many.evaluate("(each) => each.scrollWidth <= each.clientWidth && each.clientHeight > 40")
    card_of(frame, "unstable").get_by_text("Differs in 1 hyperparameter").click()
    expect(card_of(frame, "unstable").get_by_text("clip=None (most runs: 1.0)")).to_be_visible()


def test_a_click_on_a_verdict_shows_the_top_of_a_card_that_says_each_thing_once(frame):
    for name in ("warning", "leak"):  # in the tab, the first is not ticked yet
        row_of(frame, name).get_by_role("button", name="Model sees future tokens").click()
        card = card_of(frame, name)
        expect(card.locator("h2")).to_be_in_viewport(ratio=1)
        expect(card.locator(".findings li")).to_be_in_viewport(ratio=1)
        controls = frame.locator(".controls").bounding_box()
        assert 0 < card.locator("h2").bounding_box()["y"] - controls["y"] - controls["height"] < 40
    text = card.inner_text()
    assert text.count(LEAK.summary) == text.count("2 checks passed") == 1
    assert not re.search(r"`|\^|labels are shifted", text)
    expect(card.locator(".findings code")).to_have_text(["future_leak", "is_causal=True", "<img src=x>"])
    card.get_by_text("2 checks passed").click()
    expect(card.locator("details[open] li")).to_have_text(["labels are shifted", "the model is in training mode"])


def test_an_alert_names_its_signals_in_words(frame):
    card = card_of(frame, "unstable")
    expect(card.locator(".alerts")).to_contain_text("relative update size")
    card.get_by_role("button", name="Open spike at step 100").click()
    dialog = frame.get_by_role("dialog")
    expect(dialog.locator("h2")).to_contain_text("Spike at step 100: relative update size of block 2")
    expect(dialog.locator(".evidence")).to_have_text("largest norm of block 1: 11.94 → 151.2")


def test_only_what_some_run_has_is_offered_and_the_loss_leads(frame):
    expect(frame.get_by_role("navigation").get_by_role("button")).to_have_text(["Overview", "Signals", "Layer JSD"])
    picker = frame.get_by_label("Signal", exact=True)
    options = picker.locator("option").all_text_contents()
    assert len(options) == 6
    for label in options[::-1]:
        picker.select_option(label=label)
        expect(frame.locator("main .subtitle").first).to_have_text(f"{label} by block and step")
    board.show(frame, "Signals")
    per_block = [f"{label[0].upper()}{label[1:]}, worst block" for label in options]
    expect(frame.locator("main h2")).to_have_text(["Loss", "Gradient norm", "Learning rate", *per_block])


def test_signs_that_stand_for_tokens_are_explained(frame):
    frame.get_by_label("a_very_long_name_" * 5).check()
    board.show(frame, "Layer JSD")
    expect(frame.locator(".notices").last).to_have_text(re.compile(r"^[^:]+, [^:]+: not shown, [^:]+$"))
    for title in ("JSD by token and block", "What each block predicts"):
        note = frame.locator(".card", has_text=title).locator(".note")
        expect(note).to_contain_text(re.compile("… alone is a token .* <226> is the token with id 226"))


def test_a_live_alert_shows_that_it_has_ended_in_its_row_and_its_open_dialog(page, tmp_path):
    alert = made_up.incident(140, raised_at=140)
    logs.write(tmp_path, [logs.start(), *signals(3.3), alert, CHECKED])
    with board.tensorboard(tmp_path) as address:
        frame = board.open_tab(page, address)
        row, dialog = frame.locator(".alerts tbody tr"), frame.get_by_role("dialog")
        frame.get_by_text("2 checks passed").click()
        row.click()
        for place in (row, dialog):
            expect(place).to_contain_text("not yet known")
        ending = Ending(step=149, raised_at=140, kind="spike", ended="passed", ended_after=2)
        logs.write(tmp_path, [ending, replace(CHECKED, step=149, passed=(*CHECKED.passed, "future_leak"))])
        for place in (row, dialog):
            expect(place).to_contain_text("passed after 2 steps")
        expect(dialog).to_contain_text("training can continue")
        expect(frame.locator(".lists details[open]")).to_contain_text("attention is causal")
        page.goto("about:blank")
