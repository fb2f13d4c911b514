"""A request, as torch.distributed's asynchronous work."""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradkv.errors import Error, PendingError
from gradkv.request import Request


def as_backend_error(error: Error) -> dist.DistBackendError:
    """PyTorch's programs catch its own errors, which are RuntimeErrors."""
    return dist.DistBackendError(f"gradkv: {error}")


class Work(dist.Work):
    """With no requests it is complete."""

    def __init__(self, requests: Sequence[Request], outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._requests = requests
        self._outputs = outputs
        self._future: torch.futures.Future[Any] | None = None
        self.sender = -1
        self.timeout: datetime.timedelta | None = None  # for a wait that is given none

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        timeout = timeout or self.timeout
        seconds = timeout.total_seconds() if timeout else None
        try:
            for request in self._requests:
                request.wait(seconds)
        except PendingError as error:
            raise as_backend_error(error) from None
        except Error as error:
            raise as_backend_error(error) from error
        return True

    def is_completed(self) -> bool:
        return all(request.done() for request in self._requests)

    def exception(self) -> BaseException | None:
        try:
            _ = self.is_completed() and self.wait()
        except dist.DistBackendError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        return self.sender

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            devices: Any = list({tensor.device for tensor in self._outputs if tensor.is_cuda})
            done: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
            # Only an exception that is raised in then() reaches a waiter in C++.
            self._future = done.then(_result_of(self._requests, self._outputs))
            _when_all(self._requests, lambda: done.set_result(None))
        return self._future


def _result_of(
    requests: Sequence[Request], outputs: list[torch.Tensor]
) -> Callable[[object], list[torch.Tensor]]:
    """It does not refer to the work that has the future, which would keep both alive."""
    return lambda _: Work(requests, outputs).result()


def _when_all(requests: Sequence[Request], then: Callable[[], None]) -> None:
    waiting = [request for request in requests if not request.done()]
    if waiting:
        waiting[-1].add_done_callback(lambda _: _when_all(waiting[:-1], then))
    else:
        then()
