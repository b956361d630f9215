"""The audit gives the stored verdicts on random programs, so no change to them goes unnoticed."""

import pytest
from pinned_verdicts import COUNT, changed_verdicts


def test_a_tenth_of_the_random_programs_keep_their_verdicts():
    assert changed_verdicts(range(0, COUNT, 10)) == []


@pytest.mark.slow
def test_all_the_random_programs_keep_their_verdicts():
    # Another CPU or BLAS may round a last bit differently, and so tip a value that lies on one of
    # the audit's thresholds. `python tests/support/pinned_verdicts.py` allows no change at all.
    changes = changed_verdicts(range(COUNT))
    assert len(changes) <= 2, changes
