"""Which function stands for an operator, by the opset in which it was last changed."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorsched.caching import cached_property
from tensorsched.frontends.onnx.limits import NEWEST_OPSET
from tensorsched.frontends.onnx.values import Unsupported

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Translation:
    """`function` takes a node's inputs by position and its attributes by name, so one parameter
    serves where an attribute has become an input. It gives one value or a tuple. With a
    parameter `outputs`, it gets the names of the node's outputs, of which some may be empty.
    """

    since: int
    function: Callable[..., Any]
    note: str
    # Where it gives NotImplemented, the operator is expanded from its definition.
    is_partial: bool

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def arguments(
        self, inputs: Sequence[str], outputs: Sequence[str], attributes: dict[str, Any]
    ) -> dict[str, Any]:
        """What `function` gets by name for such a node."""
        if "outputs" in self._signature.parameters:
            attributes = attributes | {"outputs": outputs}
        try:
            self._signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise Unsupported(f"not with these inputs and attributes: {error}") from None
        return attributes


TRANSLATIONS: defaultdict[str, list[Translation]] = defaultdict(list)

# Operators that are left out for a reason that will not pass.
REFUSED = {
    name: reason
    for reason, names in {
        "it decodes a file": "ImageDecoder",
        "it works on text": (
            "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer"
        ),
    }.items()
    for name in names.split()
}


def operator(
    name: str, *, since: int = 1, note: str = "", is_partial: bool = False
) -> Callable[[_F], _F]:
    """Registers a function for the operator as it is from the opset `since` on."""

    def register(function: _F) -> _F:
        TRANSLATIONS[name].append(Translation(since, function, note, is_partial))
        return function

    return register


def translation(name: str, opset: int) -> Translation | None:
    fitting = [each for each in TRANSLATIONS.get(name, ()) if each.since <= opset <= NEWEST_OPSET]
    return max(fitting, key=lambda each: each.since, default=None)
