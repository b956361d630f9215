"""The optional C extensions. pyproject.toml cannot ask NumPy where its headers are."""

from pathlib import Path

import numpy as np
from setuptools import Extension, setup

# With no compiler, their twins in Python serve.
options = {"include_dirs": [np.get_include()], "optional": True}
headers = sorted(map(str, Path("pynative/replay/c").glob("*.h")))
setup(
    ext_modules=[
        Extension(
            "pynative.replay._compiled", ["pynative/replay/c/module.c"], depends=headers, **options
        ),
        Extension("ops._halves", ["ops/_halves.c"], **options),
    ]
)
