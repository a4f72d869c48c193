import pytest

from benchmarks.tab import board


@pytest.fixture(scope="module")
def chromium():
    with board.browser() as launched:
        yield launched


@pytest.fixture
def page(chromium):
    page = board.new_page(chromium)
    yield page
    page.close()
    assert page.errors == []
