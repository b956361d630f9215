"""Patterns of scopes and what they find, for both ``calls.filter`` and the page's filter."""

import pynative as pn

UP, MLP, INNER_NORM = "model.layers.0.mlp.up", "model.layers.1.mlp", "model.layers.1.norm"
SCOPES = [UP, MLP, INNER_NORM, "model.mlp_out", "norm", "heads.a[0]", "heads.my (b+)"]

SCOPE_PATTERNS = {
    "model.layers.1": [MLP, INNER_NORM],
    "mlp": [UP, MLP],
    "layers.*.mlp": [UP, MLP],
    "layers.?.mlp.up": [UP],
    "layers.[!0].mlp": [MLP],
    "mlp*": [UP, MLP, "model.mlp_out"],
    "norm": ["norm"],
    "*norm": [INNER_NORM, "norm"],
    "a[0]": ["heads.a[0]"],
    "my (b+)": ["heads.my (b+)"],
    "ml": [],
    "lp": [],
    "layers.mlp": [],
    "[9-0]": [],
}


def in_scopes():
    """A recording with one call in each of the scopes."""
    with pn.record() as calls:
        for name in SCOPES:
            with pn.scope(name):
                pn.ones(1)
    return calls
