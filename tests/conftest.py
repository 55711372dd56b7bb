from pathlib import Path

import pytest
import torch

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture
def shared():
    """The folder of public reference data, which is kept beside the project, not in it."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the public reference data are not beside the checkout")
    return SHARED_DATA


def pytest_collection_modifyitems(items):
    """Triton's tests are the longest. Were they last, the other worker would wait for them."""
    items.sort(key=lambda item: item.path.name != "test_triton.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def no_pictures(monkeypatch):
    """They take most of a run's time."""
    for module in ("tensorboard", "pictures"):  # in this order, or the lazy import would bind the stand-in
        monkeypatch.setattr(f"polytorch.report.{module}.pictures", lambda *_: {})


@pytest.fixture
def save(tmp_path):
    def save(text, name="data.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a file of a few hundred rows take the paths of a huge one."""
    for name, size in (("HEAD", 200), ("BLOCK", 1000), ("PIECE", 300)):
        monkeypatch.setattr(f"polytorch.data.files.streams.{name}_CHARACTERS", size)
    monkeypatch.setattr("polytorch.data.files.table.RESIDENT_BYTES", 1000)
