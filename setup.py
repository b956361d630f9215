"""The optional C extensions. pyproject.toml cannot ask NumPy where its headers are."""

import sys
import zlib
from pathlib import Path

import numpy as np
from setuptools import Extension, setup

# No fused multiply-add, so that every processor gives the same bits. The others let loops be
# vectorised, and change no result.
KERNEL_FLAGS = ["-ffp-contract=off", "-O3", "-fno-math-errno", "-fno-trapping-math"]


def extension(name: str, flags: list[str]) -> Extension:
    """The module that is built from the folder `c` beside it."""
    folder = Path(*name.split(".")).with_name("c")
    files = sorted(folder.glob("*.[ch]"))
    # ops/extensions.py computes the same checksum, to notice a build of other sources.
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in files)) >> 1
    return Extension(
        name,
        [(folder / "module.c").as_posix()],
        depends=[path.as_posix() for path in files],
        include_dirs=[np.get_include()],
        define_macros=[("SOURCE_CHECKSUM", str(checksum))],
        extra_compile_args=[] if sys.platform == "win32" else flags,
        optional=True,  # With no compiler, its twin in Python serves.
    )


setup(
    ext_modules=[
        extension("pynative.replay._compiled", []),
        extension("ops._kernels", KERNEL_FLAGS),
    ]
)
