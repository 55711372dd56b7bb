"""Workers that torchrun has started, joined by torch.distributed: gloo, and NCCL for tensors on GPUs."""

import io
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from threading import current_thread, main_thread
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from polytorch.data.workers import Workers
from polytorch.errors import InputError, PolytorchError
from polytorch.host import CPU
from polytorch.job import Job
from polytorch.kernels.reference import Kernels
from polytorch.solvers.problem import Problem


@contextmanager
def launched_workers() -> Iterator[Group]:
    """The group that the environment describes.

    An error on any worker is raised on the first. The others say nothing, and exit with status 1.
    """
    try:
        _join()
    except (ValueError, RuntimeError) as error:
        raise PolytorchError(f"cannot join the other workers: {str(error).splitlines()[0]}") from None
    group = Group()
    try:
        with warnings.catch_warnings(action="ignore" if group.rank else None):
            yield group
        if group.rank == 0:
            group.dismiss()
    except BaseException as error:
        if isinstance(error, Exception):
            group.fail(error)
        if group.rank:
            raise SystemExit(1) from None
        raise
    finally:
        dist.destroy_process_group()


def _join() -> None:
    """Python's own handlers cannot run while torch waits for the others, so a signal must end the process."""
    with ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ():
            handlers.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        dist.init_process_group("gloo")


class Group(Workers):
    """Every exchange begins with the same small message, so a worker that fails can join any to say why."""

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._known: list[Any] = []  # what every worker has its own of, and is sent as a place in this list
        self._open = True

    def sum(self, values: Tensor) -> Tensor:
        values = values.contiguous()
        self._exchange(b"")
        with self._connection():
            dist.all_reduce(values, group=self._gpus if values.is_cuda else None)
        return values

    def first(self, values: Tensor) -> Tensor:
        values = values.contiguous()
        self._exchange(b"")
        with self._connection():
            dist.broadcast(values, 0, group=self._gpus if values.is_cuda else None)
        return values

    def gather[T](self, part: T) -> list[T]:
        return [self._unpack(message) for message in self._exchange(self._pack(part))]

    def order(self, work: Callable[..., Any], *arguments: Any) -> None:
        if self.rank == 0:
            self._exchange(self._pack((work, arguments)))
            self._learn(arguments)

    def choose_device(self, name: str) -> str:
        """The `device` setting that lets every worker take the same kind. A GPU is LOCAL_RANK's."""
        if name.startswith("cuda:"):
            raise InputError(f"device is {name}, but each worker takes a GPU of its own; use device: cuda")
        own = int(os.environ.get("LOCAL_RANK", "0"))
        if all(self.gather(name != "cpu" and own < torch.cuda.device_count())):
            torch.cuda.set_device(own)
            return name
        if name == "cuda":
            raise InputError(
                "device is cuda, but not every worker has a GPU; start fewer, or use device: cpu"
            )
        return "cpu"

    def begin(self, job: Job) -> None:
        """From here on the first worker leads, and the others return only once it has finished."""
        training = job.selection.training
        self._known += [training.data, training.survey, job.coverage, job.selection.validation or training]
        training.data.rows_read = sum(self.gather(training.data.rows_read))
        while self.rank and (message := self._exchange(b"")[0]):
            work, arguments = self._unpack(message)
            self._learn(arguments)
            work(*arguments)

    def dismiss(self) -> None:
        """Let the others go. The fit is whole by now, so it does not matter if one has gone already."""
        with suppress(PolytorchError):
            self._exchange(b"")

    def fail(self, error: Exception) -> None:
        if self._open:
            own = isinstance(error, PolytorchError)
            reported = error if own else PolytorchError(f"worker {self.rank} failed: {error!r}")
            with suppress(PolytorchError):
                self._exchange(pickle.dumps(reported), failed=True)

    def _exchange(self, message: bytes, failed: bool = False) -> list[bytes]:
        """Every worker's message. If any have failed, this raises the error of the earliest rows."""
        heads = torch.zeros(self.count, 2, dtype=torch.int64)
        messages = [b""] * self.count
        with self._connection():
            dist.all_gather(list(heads), torch.tensor([len(message), failed]))
            sizes, failures = heads.T.tolist()
            for rank, size in enumerate(sizes):
                if size:
                    buffer = bytearray(message if rank == self.rank else size)
                    dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), rank)
                    messages[rank] = bytes(buffer)
        if any(failures):
            self._open = False
            raise pickle.loads(messages[failures.index(1)])
        return messages

    @contextmanager
    def _connection(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._open = False
            raise PolytorchError(
                "a worker has died or stopped answering; start the job again with --resume"
            ) from error

    @cached_property
    def _gpus(self) -> Any:
        return dist.new_group(backend="nccl")

    def _learn(self, arguments: tuple[Any, ...]) -> None:
        known = set(map(id, self._known))
        self._known += [
            each for each in arguments if isinstance(each, Problem | Kernels) and id(each) not in known
        ]

    def _pack(self, value: Any) -> bytes:
        stream = io.BytesIO()
        _Packer(stream, self._known).dump(value)
        return stream.getvalue()

    def _unpack(self, message: bytes) -> Any:
        return _Unpacker(message, self._known).load()


class _Packer(pickle.Pickler):
    """Leaves out which GPU a tensor is on, what a view does not show, and what kernels have compiled."""

    def __init__(self, stream: io.BytesIO, known: list[Any]) -> None:
        super().__init__(stream)
        self._places = {id(value): place for place, value in enumerate(known)}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.cpu().numpy(), value.device.type
        return value.type if isinstance(value, torch.device) else self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        return (type(value), (value.basis,)) if isinstance(value, Kernels) else NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, message: bytes, known: list[Any]) -> None:
        super().__init__(io.BytesIO(message))
        self._known = known

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, tuple):
            return torch.tensor(reference[0], device=_own_device(reference[1]))
        return _own_device(reference) if isinstance(reference, str) else self._known[reference]


def _own_device(kind: str) -> torch.device:
    return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else CPU
