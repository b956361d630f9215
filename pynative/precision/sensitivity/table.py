"""What ``sensitivity`` returns: its text, its table for a notebook, and its plan."""

import math

import attrs

from ops.attributes import check_for
from ops.errors import DispatchValueError, errors_of
from ops.recipes import RECIPES
from pynative.debug import markup
from pynative.debug.tables import counted, printable, some_of, table
from pynative.patterns import literal_pattern
from pynative.return_types import return_type

_PRINTED = 20
_UNQUANTIZED_BITS = 16
_HEADER = ("layer", "recipe", "weights", "share", "weight", "input")


@return_type
@attrs.frozen
class LayerShare:
    """One layer's part of the damage. The shares of all layers add up to 1."""

    scope: str
    share: float
    weight: float
    """The part of ``share`` that comes from quantising the weight."""
    input: float
    """The rest, which comes from quantising the input."""
    recipe: str
    size: int
    """The number of elements in its weight."""


@return_type
@attrs.frozen(repr=False)
class Sensitivity:
    """How much a recipe moves a result, and which layers cause that."""

    total: float
    """The measured distance of the quantised result from the clean one."""
    metric: str
    """It is "kl" for logits, in nats for each token, or else "l2", which is relative."""
    layers: tuple[LayerShare, ...]
    """The quantised layers, worst first."""
    kept: tuple[str, ...] = ()
    """The scopes of the layers whose recipe is None."""
    left_out: tuple[str, ...] = ()
    """The weights that no recipe applies to, as those of convolutions."""
    unreached: tuple[str, ...] = ()
    """The scopes of the layers that no gradient reached."""
    notes: tuple[str, ...] = ()

    def plan(self, bits: float) -> dict[str, str | None]:
        """Return a dict for ``recipe=`` whose layers' weights take at most ``bits`` on average.

        Layers rise to "mxfp8" in the order of their share for each added bit. Once all have eight
        bits, they rise to None, which counts as 16.
        """
        with errors_of("plan"):
            budget = check_for(float)("bits", bits)
        names: dict[str, str | None] = {each.scope: each.recipe for each in self.layers}
        size = sum(each.size for each in self.layers)
        used = sum(each.size * _bits_of(each.recipe) for each in self.layers)
        if not budget * size >= used * (1 - 1e-12):
            raise DispatchValueError(
                f"plan: {bits} bits cannot be met, since these layers take {used / size:.4g} as "
                "they are. Allow more bits, or measure a narrower recipe."
            )
        for target in ("mxfp8", None):
            for layer, added in self._by_gain(names, target):
                if used + added <= budget * size * (1 + 1e-12):
                    names[layer.scope], used = target, used + added
            if any(_bits_of(each) < 8 for each in names.values()):
                break
        names |= dict.fromkeys(self.kept)
        # A pattern also covers the scopes below it, so those must come first.
        return {literal_pattern(x): names[x] for x in sorted(names, key=lambda x: -x.count("."))}

    def _by_gain(
        self, names: dict[str, str | None], target: str | None
    ) -> list[tuple[LayerShare, float]]:
        """Return the layers that may rise, with the bits that each would add, best first."""
        gains = {}
        for layer in self.layers:
            now = _bits_of(names[layer.scope])
            if target is None or now < 8:
                # Each bit that a layer has already gained has quartered its squared error.
                share = layer.share / 4 ** (now - _bits_of(layer.recipe))
                added = layer.size * (_bits_of(target) - now)
                gains[layer, added] = share / added if added else math.inf
        return sorted(gains, key=gains.__getitem__, reverse=True)

    def __repr__(self) -> str:
        rows = self._rows()
        lines = [self._headline(), table(_HEADER, rows[:_PRINTED])]
        if rest := self.layers[_PRINTED:]:
            share = _percent(sum(each.share for each in rest)).strip()
            lines.append(f"The other {counted(len(rest), 'layer')} in .layers share {share}.")
        return "\n".join([*lines, *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        rows = [(scope, name, f"{size:,}", *shares) for scope, name, size, *shares in self._rows()]
        body = markup.table(_HEADER, rows, figures=_HEADER[2:])
        notes = "".join(f"<p>{markup.text(each)}</p>" for each in self._notes())
        return markup.without_mathjax(f"<p>{markup.text(self._headline())}</p>{body}{notes}")

    def _headline(self) -> str:
        what = "KL divergence" if self.metric == "kl" else "relative L2 error"
        layers = counted(len(self.layers), "quantised layer")
        return f"The {what} is {self.total:.3g}, from {layers}."

    def _rows(self) -> list[tuple[str, str, int, str, str, str]]:
        return [
            (
                x.scope or "(no scope)",
                x.recipe,
                x.size,
                _percent(x.share),
                _percent(x.weight),
                _percent(x.input),
            )
            for x in self.layers
        ]

    def _notes(self) -> list[str]:
        lists = {
            "These layers were given no recipe": self.kept,
            "No recipe applies to these weights, so they were left out": self.left_out,
            "No gradient reaches these layers, so their share counts as 0": self.unreached,
        }
        return [*(f"{text}: {some_of(x)}." for text, x in lists.items() if x), *self.notes]


def _bits_of(name: str | None) -> float:
    return _UNQUANTIZED_BITS if name is None else RECIPES[name].bits


def _percent(share: float) -> str:
    return f"{share:6.1%}"
