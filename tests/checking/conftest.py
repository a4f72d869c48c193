import json
import sys
from textwrap import dedent

import pytest

from lightning_hstats import cli


@pytest.fixture
def check(tmp_path, monkeypatch, capfd, pytestconfig):
    """`check(script, *options, command=...)` checks `train.py` in an empty folder, and gives the JSON and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{pytestconfig.rootpath}:{tmp_path}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(script, *options, command=(sys.executable, "train.py")):
        (tmp_path / "train.py").write_text(dedent(script))
        code = cli.main(["check", "--json", *options, "--", *command])
        printed = capfd.readouterr()
        result = json.loads(printed.out)
        assert result["exit_code"] == code
        result["found"] = [finding["check"] for finding in result["findings"]]
        return result, printed.err

    return run
