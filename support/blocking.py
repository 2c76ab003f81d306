"""Calls into the kernel that may never return, such as a read of a hung driver's file."""

import errno
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Calls = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

# The wait is counted in slices, so that a pause of this whole process uses up only one of them.
_SLICE_S = 0.05
_SLICES = 10

_idle_threads: list[_Calls] = []
_unanswered: dict[Hashable, Future[Any]] = {}
os.register_at_fork(after_in_child=_idle_threads.clear)


def call_or_give_up(key: Hashable, call: Callable[[], T]) -> T:
    """Run `call` on another thread, and raise `TimeoutError` if it takes over half a second.

    Until that call has returned, others with the same key are given up at once.
    """
    if key not in _unanswered:
        answer: Future[T] = Future()
        _idle_thread().put((call, answer))
        if any(wait([answer], _SLICE_S).done for _ in range(_SLICES)):
            return answer.result()
        _unanswered[key] = answer
        answer.add_done_callback(lambda _: _unanswered.pop(key, None))
    raise TimeoutError(errno.ETIMEDOUT, "the kernel does not answer")


def _idle_thread() -> _Calls:
    try:
        return _idle_threads.pop()
    except IndexError:
        calls = _Calls()
        threading.Thread(target=_serve, args=(calls,), name="kernel", daemon=True).start()
        return calls


def _serve(calls: _Calls) -> None:
    while True:
        call, answer = calls.get()
        try:
            result = call()
        except Exception as error:
            _idle_threads.append(calls)
            answer.set_exception(error)
        else:
            _idle_threads.append(calls)
            answer.set_result(result)
