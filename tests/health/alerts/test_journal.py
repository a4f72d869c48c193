"""The journal after a write that was cut short."""

import json

import fsspec
import pytest

from lightning_hstats import Alert
from lightning_hstats.outputs.journal import Journal
from lightning_hstats.records.base import Origin


@pytest.mark.parametrize("store", ["", "memory://"])
@pytest.mark.parametrize("earlier", [[], [b'{"step": 1}\n'], [b'{"step": 1}\n', b'{"st']])
def test_an_alert_starts_on_a_line_of_its_own(tmp_path, store, earlier):
    files, path = fsspec.url_to_fs(f"{store}{tmp_path}/alerts.jsonl")
    files.pipe_file(path, b"".join(earlier))
    Journal(f"{store}{tmp_path}", Origin(run_id="r", branch="b")).add(Alert(step=7, kind="spike", signal="loss"))
    *kept, added = files.cat_file(path).splitlines()
    assert kept == [line.strip() for line in earlier]
    assert json.loads(added)["step"] == 7
