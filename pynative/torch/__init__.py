"""Explains, audits and fixes unmodified PyTorch models. This needs the ``torch`` extra.

Inside a wrapped function, torch still runs its own kernels on its own tensors. The bridge sees each
op on both sides of autograd:

- above autograd, ``autocasting.py`` makes the casts that CUDA's autocast would make;
- below autograd, ``calls.py`` takes each op through the five stages, for any interceptors.

Read ``wrapping.py`` and ``bridge.py`` first. ``cuda/`` emulates a GPU on top of them. ``export/``
goes the other way, and makes one of our ops into one of torch's.
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'pn.torch needs PyTorch. Install the torch extra: pip install ".[torch]" in the checkout.',
        name="torch",
    )

from ops.public import set_public_module as _set_public_module
from pynative.torch.cuda.emulation import emulate_cuda
from pynative.torch.export.library import custom_op
from pynative.torch.policies import apply, snippet
from pynative.torch.wrapping import wrap

__all__ = ["apply", "custom_op", "emulate_cuda", "snippet", "wrap"]
_set_public_module(__name__, [apply, custom_op, emulate_cuda, snippet, wrap])
