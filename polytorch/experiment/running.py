"""`run`: from a config to a trained model in a folder of its own."""

import shutil
from pathlib import Path

from polytorch.data.opening import open_source
from polytorch.data.settings import DataSettings
from polytorch.data.source import CPU, Source
from polytorch.errors import InputError, warn
from polytorch.experiment.config import ConfigSource, load_config
from polytorch.experiment.folders import METRICS_FILE, claim_folder, home_of, write_json
from polytorch.fitting import fit_source
from polytorch.job import choose_device
from polytorch.kernels.rows import Rows
from polytorch.report.loggers import Loggers
from polytorch.report.pictures import PictureSaver
from polytorch.report.progress import ProgressBar
from polytorch.report.tensorboard import TensorBoardLogger
from polytorch.result import Result
from polytorch.solvers.monitor import Logger


def run(config: ConfigSource, *overrides: str) -> Result:
    """Train as `polytorch train` does, and keep the run in a new folder, which is the result's `run`.

    Args:
        config: the path of a YAML file, or a mapping with the same keys.
        overrides: changes to it, such as "model.degree=5".
    """
    settings = load_config(config, overrides)
    source = open_data(settings.data, settings.device)
    folder = claim_folder(home_of(settings.output, settings.name))
    settings.save(folder)
    recorder = Recorder(folder, ProgressBar(), TensorBoardLogger(folder), PictureSaver(folder))
    try:
        return fit_source(source, settings.fit_settings(), recorder)
    except InputError:
        if not recorder.saved:
            shutil.rmtree(folder)
        raise


def open_data(data: DataSettings, device: str) -> Source:
    least_work = data.synthetic.rows * (data.synthetic.width + 1) if data.synthetic else 0
    return open_source(data, choose_device(device, CPU, least_work))


class Recorder(Loggers):
    """Saves a finished fit before the other loggers hear of it, so no picture or warning can lose it."""

    def __init__(self, folder: Path, *loggers: Logger) -> None:
        super().__init__(*loggers)
        self.folder, self.saved = folder, False

    def finish(self, result: Result, sample: Rows) -> None:
        result.run = self.folder
        result.save(self.folder)
        self.saved = True
        write_json(self.folder / METRICS_FILE, result.to_dict())
        try:
            super().finish(result, sample)
        except Exception as error:
            warn(f"the model is saved in {self.folder}, but its pictures failed: {error}")
