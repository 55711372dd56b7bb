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


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
