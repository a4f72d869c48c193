"""The manual's links, and its tutorial and recipes as a reader follows them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_hstats import read_run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CODE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def blocks(page):
    return CODE.findall((ROOT / page).read_text())


def block_with(page, words):
    (code,) = (code for _, code in blocks(page) if words in code)
    return code


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", CODE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.is_file()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_quotes_the_tutorial():
    index = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in index] == []
    assert block_with("README.md", "$ lightning-hstats check") == block_with("docs/tutorial.md", "future_leak")


def shell(command, folder):
    paths = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(["bash", "-c", command], cwd=folder, env=os.environ | paths, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def patched(script, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
    assert script.count(old) == 1
    return script.replace(old, new)


def pattern_of(line):
    """Measured values vary with the machine and with Python's text. An ellipsis stands for anything."""
    return re.sub(r"\d+\\\.\d+", r"[\\d.]+", re.escape(line)).replace("…", ".*")


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    script, exit_codes = tmp_path / "train.py", []
    for language, code in blocks("docs/tutorial.md"):
        if language == "console":
            command, *quoted = code.splitlines()
            exit_code, printed = shell(command.removeprefix("$ "), tmp_path)
            assert [line for line in quoted if not re.search(pattern_of(line), printed)] == [], printed
            exit_codes.append(exit_code)
        else:
            script.write_text(code if language == "python" else patched(script.read_text(), code))
    assert exit_codes == [1, 0, 0, 0]

    run = read_run(tmp_path / "lightning_logs")  # what the page says that the dashboard shows
    assert (run.status, run.findings, run.alerts) == ("finished", [], [])
    losses, curve = run.to_pandas("signals")["loss"], run.losses[-1].loss
    assert (losses.iloc[0], losses.iloc[-20:].mean()) == pytest.approx((5.7, 2), abs=0.2)
    assert curve.argmax() == 0
    assert run.counts.trained == run.counts.tokens


@pytest.mark.slow
def test_the_ci_recipe_passes_an_unchanged_script_and_fails_a_changed_one(tmp_path):
    script = patched(block_with("docs/tutorial.md", "class GPT"), block_with("docs/tutorial.md", "+        attended"))
    for name, new, exit_code in (("same", script, 0), ("changed", script.replace("lr=3e-3", "lr=2e-3"), 1)):
        (tmp_path / name / "base").mkdir(parents=True)
        (tmp_path / name / "base/train.py").write_text(script)
        (tmp_path / name / "train.py").write_text(new)
        status, printed = shell(block_with("docs/recipes.md", "set -e"), tmp_path / name)
        assert status == exit_code, printed
        assert (tmp_path / name / "ci/report.html").exists()
        assert read_run(tmp_path / name / "ci/base").status != "failed"


@pytest.mark.slow
def test_the_accelerate_recipe(tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState
    from transformers import LlamaConfig, LlamaForCausalLM

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 50, (32, 12))]
    loader, optimizer = torch.utils.data.DataLoader(samples, batch_size=4), torch.optim.AdamW(model.parameters())
    try:
        exec(block_with("docs/recipes.md", "Accelerator("), {"model": model, "optimizer": optimizer, "loader": loader})
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    run = read_run("runs/accelerate")
    assert (run.findings, list(run.to_pandas("signals").index)) == ([], [0, 1, 2, 3])
    assert run.losses[-1].counts.sum() == 32 * 11
