"""A line on the terminal that says what a slow command is doing."""

from __future__ import annotations

import os
import sys
import threading
import time

_QUIET_SECONDS = 2.0


class Progress:
    """Within `with`, shows the current step once the work has taken a while. Shows nothing off a terminal."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._step = ""
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __call__(self, step: str) -> None:
        self._step = step

    def __enter__(self) -> Progress:
        if sys.stderr.isatty() and not self._quiet and os.environ.get("TERM") != "dumb":
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show(self) -> None:
        start = time.monotonic()
        if self._finished.wait(_QUIET_SECONDS):
            return
        while not self._finished.wait(0.2):
            print(f"\r\033[K{time.monotonic() - start:3.0f} s  {self._step}", end="", file=sys.stderr, flush=True)
        print("\r\033[K", end="", file=sys.stderr, flush=True)
