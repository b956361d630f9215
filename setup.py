"""The optional C extension. pyproject.toml cannot ask NumPy where its headers are."""

from pathlib import Path

import numpy as np
from setuptools import Extension, setup

replay = Extension(
    "pynative.replay._compiled",
    ["pynative/replay/c/module.c"],
    depends=sorted(map(str, Path("pynative/replay/c").glob("*.h"))),
    include_dirs=[np.get_include()],
    optional=True,  # With no compiler, the Python replay serves.
)
setup(ext_modules=[replay])
