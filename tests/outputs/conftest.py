import io

import pytest
from PIL import Image

from lightning_hstats.outputs import images

_DRAW = images.draw


@pytest.fixture
def real_figures(monkeypatch):
    monkeypatch.setattr(images, "draw", _DRAW)


@pytest.fixture
def drawn(monkeypatch):
    """The subjects that were drawn, each as a blank picture."""
    subjects, blank = [], io.BytesIO()
    Image.new("RGB", (4, 3)).save(blank, "png")
    monkeypatch.setattr(images, "draw", lambda subject: subjects.append(subject) or blank.getvalue())
    return subjects
