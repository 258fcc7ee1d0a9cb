"""Keeps BLAS to one thread while blocks run side by side."""

import threading
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _SingleThreadedBlas:
    """The limit is process-wide, so the last user lifts it, on whichever thread that is."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._limit = _blas().limit(limits=1)
                # threadpoolctl heeds only the thread that set a limit, until that one leaves a `with`.
                with _blas().limit(limits=1):
                    pass

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                with self._limit:  # leaving it restores the original limits
                    pass


single_threaded_blas = _SingleThreadedBlas()
