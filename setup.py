"""The optional C extensions. pyproject.toml cannot ask NumPy where its headers are."""

import sys
import zlib
from pathlib import Path

import numpy as np
from setuptools import Extension, setup

# With no compiler, their twins in Python serve.
options = {"include_dirs": [np.get_include()], "optional": True}
headers = sorted(map(str, Path("pynative/replay/c").glob("*.h")))
kernel_files = sorted(Path("ops/c").glob("*.[ch]"))
# ops/extensions.py computes the same checksum, to notice a build of other sources.
checksum = zlib.crc32(b"".join(path.read_bytes() for path in kernel_files)) >> 1
# No fused multiply-add, so that every processor gives the same bits. The others let loops be
# vectorised, and change no result.
kernel_flags = ["-ffp-contract=off", "-O3", "-fno-math-errno", "-fno-trapping-math"]
setup(
    ext_modules=[
        Extension(
            "pynative.replay._compiled", ["pynative/replay/c/module.c"], depends=headers, **options
        ),
        Extension(
            "ops._kernels",
            ["ops/c/module.c"],
            depends=list(map(str, kernel_files)),
            define_macros=[("SOURCE_CHECKSUM", str(checksum))],
            extra_compile_args=[] if sys.platform == "win32" else kernel_flags,
            **options,
        ),
    ]
)
