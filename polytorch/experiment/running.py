"""`run`: from a config to a trained model in a folder of its own."""

from collections.abc import Callable, Sequence
from contextlib import closing

from polytorch.data.dataset import Progress
from polytorch.data.opening import open_source
from polytorch.data.settings import DataSettings
from polytorch.data.source import Source
from polytorch.data.workers import Workers
from polytorch.errors import InputError, warn
from polytorch.experiment.attempt import Attempt, attempting
from polytorch.experiment.config import Config, ConfigSource, load_config
from polytorch.experiment.documents import flattened
from polytorch.experiment.folders import METRICS_FILE, write_json
from polytorch.experiment.group import Group, launched_workers
from polytorch.fitting import fitting
from polytorch.host import CPU
from polytorch.job import Job, choose_device
from polytorch.kernels.rows import Rows
from polytorch.report.loggers import Loggers
from polytorch.report.progress import ProgressBar
from polytorch.report.tensorboard import TensorBoardLogger
from polytorch.result import Result
from polytorch.storage import load
from polytorch.training import train
lazy from polytorch.data.files import TrainingFile
lazy from polytorch.report.pictures import save_pictures

Show = Callable[[Result], None]


def run(config: ConfigSource, *overrides: str, resume: bool = False) -> Result:
    """Train as `polytorch train` does, and keep the run in a new folder, which is the result's `run`.

    Args:
        config: the path of a YAML file, or a mapping with the same keys.
        overrides: changes to it, such as "model.degree=5".
        resume: continue the latest run of this name, if there is one, to the weights of an unbroken run.
    """
    return lead(load_config(config, overrides), config, resume, Workers(), lambda _: None)


def run_as_worker(source: ConfigSource, overrides: Sequence[str], resume: bool, show: Show) -> None:
    """`run`, shared by the workers that torchrun started. Only the first has a folder and shows a result."""
    with launched_workers() as workers:
        config = load_config(source, overrides)  # only once they have met can any report an error
        if workers.rank == 0:
            lead(config, source, resume, workers, show)
        else:
            with fitting():
                _survey(config, workers, Progress())


def lead(
    config: Config,
    source: ConfigSource,
    resume: bool,
    workers: Workers,
    show: Show,
    file: TrainingFile | None = None,
) -> Result:
    """Train in a folder. `config` came from `source`, and `file` is its data if they are open already."""
    with attempting(config, source, resume) as attempt:
        if attempt.finished and workers.count == 1 and not attempt.outdated:
            return _finished(attempt, show)
        recorder = Recorder(attempt, show)
        with closing(recorder), fitting():
            job, checksums = _survey(config, workers, recorder, file)
            attempt.require_same_rows(job, checksums)
            if attempt.finished:
                recorder.close()
                return _finished(attempt, show)
            attempt.attach_checkpoint(job)
            return train(job.with_degree(), recorder)


def open_data(
    data: DataSettings, device: str, workers: Workers | None = None, file: TrainingFile | None = None
) -> Source:
    least_work = data.synthetic.rows * (data.synthetic.width + 1) if data.synthetic else 0
    chosen = choose_device(device, CPU, least_work)  # a wrong one is refused before a long read
    return file.source() if file else open_source(data, chosen, workers)


def _survey(
    config: Config, workers: Workers, progress: Progress, file: TrainingFile | None = None
) -> tuple[Job, list[int]]:
    """The job, and the checksum of each worker's rows. Other workers than the first stay here to the end."""
    settings = config.fit_settings()
    _require_alike(
        workers, flattened(config.model_dump(exclude={"name": True, "output": True, "data": {"path"}}))
    )
    if isinstance(workers, Group):
        settings = settings.model_copy(update={"device": workers.choose_device(settings.device)})
    source = open_data(config.data, settings.device, workers, file)
    _require_alike(workers, {"the number of rows": source.span, "the list of columns": source.schema})
    job = Job.survey(source, settings, progress, workers)
    checksums = workers.gather(source.checksum())
    if isinstance(workers, Group):
        workers.begin(job)
    return job, checksums


def _require_alike(workers: Workers, facts: dict[str, object]) -> None:
    for rank, theirs in enumerate(workers.gather(facts)):
        if key := next((key for key in facts if theirs.get(key) != facts[key]), None):
            raise InputError(
                f"{key} is different on worker {rank}; give every machine the same config and data"
            )


def _finished(attempt: Attempt, show: Show) -> Result:
    warn(f"{attempt.folder} has finished already; leave out --resume to start a new run")
    show(result := load(attempt.folder))
    return result


class Recorder(Loggers):
    """Saves and shows a finished fit before it is drawn, so that no picture can lose it or hold it up."""

    def __init__(self, attempt: Attempt, show: Show) -> None:
        self._attempt, self._show, self._bar = attempt, show, ProgressBar()
        super().__init__(self._bar, TensorBoardLogger(attempt.folder))

    def finish(self, result: Result, sample: Rows) -> None:
        result.run = folder = self._attempt.folder
        result.save(folder, overwrite=True)  # an earlier attempt may have come this far
        write_json(folder / METRICS_FILE, result.to_dict())
        self._bar.close()
        try:
            self._show(result)
        finally:  # a closed pipe leaves the run whole
            self._draw(result, sample)
            self._attempt.finish()

    def _draw(self, result: Result, sample: Rows) -> None:
        try:
            super().finish(result, sample)
            save_pictures(result, sample, self._attempt.folder)
        except Exception as error:
            warn(f"the model is saved in {self._attempt.folder}, but its pictures failed: {error}")
