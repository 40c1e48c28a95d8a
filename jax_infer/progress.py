"""Progress bars that Ctrl-C cannot leave locked."""

import threading
from typing import Any

from tqdm.auto import tqdm


class Bar(tqdm):
    """tqdm's bars share a lock, even hidden ones, and an interrupt can leave it held for good.

    Here the shared lock is only ever taken by `with`, and each bar draws under one of its own.
    """

    _lock = threading.RLock()

    def __init__(self, *args: Any, **options: Any) -> None:
        self._lock = threading.RLock()
        super().__init__(*args, **options)
