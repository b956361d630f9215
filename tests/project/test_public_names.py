"""Programs written against a release keep working, so the public surface only ever grows."""

from public_names import FILE, HAS_TORCH, surface


def test_names_and_signatures_are_those_on_record():
    recorded, now = set(FILE.read_text(encoding="utf-8").splitlines()), set(surface())
    recorded = {each for each in recorded if HAS_TORCH or not each.startswith("pn.torch.")}
    assert recorded - now == set(), "These were public. Keep them working."
    assert now - recorded == set(), (
        "To make these public for good: python tests/support/public_names.py"
    )
