"""Explains, audits and fixes unmodified PyTorch models. This needs the ``torch`` extra.

Inside a wrapped function, torch still runs its own kernels on its own tensors. The bridge sees each
op on both sides of autograd:

- above autograd, ``autocasting.py`` makes the casts that CUDA's autocast would make;
- below autograd, ``calls.py`` takes each op through the five stages, for any interceptors.

Read ``wrapping.py`` and ``bridge.py`` first. ``cuda/`` emulates a GPU on top of them. ``export/``
goes the other way, and makes one of our ops into one of torch's. ``watching/`` saves a real run's
failed step.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ops.public import set_public_module

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'pn.torch needs PyTorch. Install the torch extra: pip install ".[torch]" in the checkout.',
        name="torch",
    )

__all__ = ["apply", "custom_op", "emulate_cuda", "replay", "snippet", "watch", "wrap"]

# Each is imported on first use, so that `watch` works on a torch that the bridge does not know.
_MODULES = {
    "apply": "policies",
    "custom_op": "export.library",
    "emulate_cuda": "cuda.emulation",
    "replay": "watching.replaying",
    "snippet": "policies",
    "watch": "watching.watcher",
    "wrap": "wrapping",
}

if TYPE_CHECKING:
    from pynative.torch.cuda.emulation import emulate_cuda
    from pynative.torch.export.library import custom_op
    from pynative.torch.policies import apply, snippet
    from pynative.torch.watching.replaying import replay
    from pynative.torch.watching.watcher import watch
    from pynative.torch.wrapping import wrap
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        set_public_module(__name__, [value])
        return value

    def __dir__() -> list[str]:
        return __all__
