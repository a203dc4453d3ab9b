"""A process's peak of memory, from Linux's high-water mark."""

import re
from pathlib import Path


class Peak:
    def __init__(self, pid):
        self._process = Path("/proc", str(pid))
        (self._process / "clear_refs").write_text("5")
        self._before = self._mark()

    def growth(self):
        """In bytes, since this was made."""
        return self._mark() - self._before

    def _mark(self):
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (self._process / "status").read_text())[1])
