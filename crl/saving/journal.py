"""Checkpoints, from which an interrupted fit goes on to the same result.

All that a fit does between its phases of training is quick and repeatable. So it is simply run again, and
each phase picks up the state that it had reached.
"""

import copy
import time
from pathlib import Path
from typing import Any

from crl.saving import archive

SECONDS_BETWEEN_WRITES = 5.0


class Journal:
    def __init__(self, path: Path, problem: Any, writes: bool) -> None:
        """`problem` is everything on which the fit depends. Of several ranks, one `writes`."""
        self.path, self.writes, self.problem = path, writes, archive.fingerprint(problem)
        self.phases: list[dict[str, Any]] = []
        self.begun, self.written = 0, -SECONDS_BETWEEN_WRITES
        if not path.parent.is_dir():
            raise ValueError(f"The checkpoint's folder {path.parent} does not exist.")
        if path.exists():
            kind, tree = archive.read(path)
            if kind != "checkpoint" or tree["problem"] != self.problem:
                raise ValueError(
                    f"{path} is no checkpoint of this data, these settings and this number of processes. "
                    "Repeat those, or delete it to start again."
                )
            self.phases = tree["phases"]

    def begin(self) -> dict[str, Any] | None:
        """Moves on to the next phase, and returns the state that it had reached, if any."""
        self.begun += 1
        return copy.deepcopy(self.phases[self.begun - 1]) if self.begun <= len(self.phases) else None

    @property
    def due(self) -> bool:
        return self.writes and time.monotonic() - self.written >= SECONDS_BETWEEN_WRITES

    def keep(self, state: dict[str, Any]) -> None:
        self.phases[self.begun - 1 :] = [copy.deepcopy(state)]
        if self.due:
            archive.write(self.path, "checkpoint", {"problem": self.problem, "phases": self.phases})
            self.written = time.monotonic()
