"""From the YAML section `data` to its rows."""

import torch

from polytorch.data.settings import DataSettings
from polytorch.data.source import Source
from polytorch.data.synthetic import Synthetic
from polytorch.data.workers import Workers
from polytorch.host import CPU
lazy from polytorch.data.files import open_file


def open_source(settings: DataSettings, device: torch.device = CPU, workers: Workers | None = None) -> Source:
    """The rows that `settings` describe. Only large synthetic sets are made on `device`."""
    if settings.synthetic is not None:
        return Synthetic(settings.synthetic, device)
    with open_file(settings, workers) as file:
        return file.source()
