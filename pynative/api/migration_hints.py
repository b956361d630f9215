"""Adds migration hints to the errors for attributes that only other frameworks have."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from ops.errors import DispatchTypeError
from ops.hints import name_hint, no_attribute
from ops.migration_hints import BY_NAME, KEYWORDS
from pynative import tensor
from pynative.api import functions
from pynative.foreign import WAY_TO_TORCH, is_torch_frame
from pynative.tensor import Hints, Parameter, Tensor

_HINTING_METHODS = (
    (Tensor, "__init__"),
    (Parameter, "__init__"),
    (Tensor, "flatten"),
    (Tensor, "squeeze"),
)
_READ_BY_TORCH_MODULES = ("is_nested", "unflatten")


def missing_in_module(module: str, name: str) -> NoReturn:
    """The ``__getattr__`` of one of our namespaces."""
    hint = name_hint(name)
    if module == "pynative" and hint.startswith(f"Write pn.{name},"):  # It has no function.
        hint = f"Write pn.run_op({name!r}, ...)."
    raise no_attribute(f"module {module!r}", name, hint)


class _Hint:
    """A missing attribute of ``Tensor``. A ``__getattr__`` would slow down all the others."""

    def __init__(self, name: str, hint: str) -> None:
        self.name, self.__doc__ = name, hint

    def __get__(self, instance: Tensor | None, owner: type) -> Any:
        later_bases = super(Hints, owner if instance is None else instance)
        if hasattr(later_bases, self.name):
            return getattr(later_bases, self.name)
        hint = WAY_TO_TORCH if is_torch_frame(sys._getframe(1)) else self.__doc__ or ""
        raise no_attribute(f"{owner.__name__!r} object", self.name, hint)


def _without_hints(self: Tensor) -> list[str]:
    """``dir``, which an editor completes names from."""
    names = object.__dir__(self)
    return [name for name in names if name not in vars(Hints) or hasattr(self, name)]


def _uncover_mixins(cls: Any, /, **options: Any) -> None:
    """``__init_subclass__``: a hint must not hide a later base's attribute, such as its setter."""
    super(Hints, cls).__init_subclass__(**options)
    for base in cls.__mro__[cls.__mro__.index(Hints) + 1 :]:
        for name, value in vars(base).items():
            if isinstance(inspect.getattr_static(cls, name), _Hint):
                setattr(cls, name, value)


class _TensorModule(ModuleType):
    """``pn.tensor`` is the module of ``Tensor``, and people call it as they do ``torch.tensor``."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DispatchTypeError(f"pn.tensor is a module. {BY_NAME['tensor']}")


def _hinting(owner: type, name: str) -> Callable[..., Any]:
    """A method that is no op, with a hint for the arguments that do not fit its signature."""
    method = vars(owner)[name]

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except TypeError as error:
            has_run = error.__traceback__ and error.__traceback__.tb_next
            hint: object = BY_NAME.get(name)
            hint = hint or next((each for each in KEYWORDS if each.name in kwargs), None)
            if has_run or hint is None:
                raise
            hint = WAY_TO_TORCH if is_torch_frame(sys._getframe(1)) else hint
            raise DispatchTypeError(f"{error}. {hint}") from None

    call.__module__, call.__qualname__ = owner.__module__, f"{owner.__name__}.{name}"  # For pickle.
    return call


def install(*namespaces: ModuleType) -> None:
    """Give the hints to ``Tensor``, once it has its methods, and to the namespaces under ``pn``."""
    hints = {name: f"It is a function: pn.{name}." for name in vars(functions) if name[0] != "_"}
    hints |= {name: str(hint) for name, hint in BY_NAME.items() if hint.theirs.startswith("x")}
    hints = dict.fromkeys(_READ_BY_TORCH_MODULES, "") | hints
    for name, hint in hints.items():
        if name not in vars(Tensor):
            setattr(Hints, name, _Hint(name, hint))
    Hints.__dir__ = _without_hints  # type: ignore[assignment, method-assign]
    Hints.__init_subclass__ = classmethod(_uncover_mixins)  # type: ignore[assignment, method-assign]
    for owner, name in _HINTING_METHODS:
        setattr(owner, name, _hinting(owner, name))
    tensor.__class__ = _TensorModule
    for each in namespaces:
        vars(each)["__getattr__"] = functools.partial(missing_in_module, each.__name__)
