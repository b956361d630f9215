"""A process's place in a distributed run."""

import sys
from pathlib import Path

import attrs


@attrs.define
class Rank:
    """A process's place among those of its run. A script that runs alone is rank 0 of 1."""

    index: int = 0
    count: int = 1

    def own_path(self, path: Path) -> Path:
        """Return this rank's file, such as ``report.rank1.json`` for ``report.json``."""
        return path if self.count == 1 else path.with_stem(f"{path.stem}.rank{self.index}")

    def titled(self, report: str) -> str:
        """Return a report under a line that names this rank."""
        return report if self.count == 1 else f"Rank {self.index} of {self.count}:\n{report}"

    def read_process_group(self) -> None:
        """Take the rank from torch's process group, if there is one."""
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self.index, self.count = distributed.get_rank(), distributed.get_world_size()
