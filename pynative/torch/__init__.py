"""PyTorch models as they are: explained, audited and cured. It needs the ``torch`` extra.

Inside a wrapped function torch still runs its own kernels on its own tensors, and we see each op
from two sides of autograd:

- above it, ``autocasting.py`` makes the casts that CUDA's autocast would make;
- below it, ``calls.py`` takes each op through the five stages, for whoever observes.

Read ``bridge.py`` first.
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'pn.torch needs PyTorch. Install the torch extra: pip install ".[torch]" in the checkout.',
        name="torch",
    )

from pynative.torch.bridge import wrap
from pynative.torch.policies import apply, snippet

__all__ = ["apply", "snippet", "wrap"]
