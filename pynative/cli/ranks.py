"""Which rank of a distributed run a script is, so that each rank's report is its own."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from typing import Any

from pynative.rank import Rank

_LONGEST_WAIT = datetime.timedelta(minutes=30)  # As for a collective.


@contextlib.contextmanager
def finding_rank() -> Iterator[Rank]:
    """Yield the rank, which is known once the block has run the script."""
    index, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    rank = Rank(int(index), int(count)) if index.isdecimal() and count.isdecimal() else Rank()
    distributed: Any = sys.modules.get("torch.distributed")
    destroy = getattr(distributed, "destroy_process_group", None)

    def read_and_destroy(*args: Any, **kwargs: Any) -> Any:
        rank.read_process_group()
        return destroy and destroy(*args, **kwargs)

    try:
        if destroy:
            distributed.destroy_process_group = read_and_destroy
        yield rank
        rank.read_process_group()
    finally:
        if destroy:
            distributed.destroy_process_group = destroy


def leave_together(rank: Rank, is_failing: bool) -> None:
    """Before a rank fails a check, wait for the other reports. Torchrun then stops all ranks."""
    if rank.count == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    from torch import distributed

    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    keys = [f"pynative/{attempt}/reported/{each}" for each in range(rank.count)]
    with contextlib.suppress(distributed.DistError):  # The launcher has gone, or a rank hangs.
        store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store.set(keys[rank.index], "")
        if is_failing:
            store.wait(keys, _LONGEST_WAIT)
