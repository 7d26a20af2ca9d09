"""Which function stands for an operator, by the opset in which it was last changed."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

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

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @property
    def takes_outputs(self) -> bool:
        return "outputs" in self._parameters

    def takes(self, attribute: str) -> bool:
        parameters = self._parameters
        return attribute in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


TRANSLATIONS: defaultdict[str, list[Translation]] = defaultdict(list)

# Operators that are left out for a reason that will not pass.
REFUSED = {
    name: reason
    for reason, names in {
        "the shape of its result depends on data": "ImageDecoder NonMaxSuppression Unique",
        "it draws random numbers": (
            "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
        ),
        "it works on text": (
            "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer"
        ),
        "it is for training": "Adagrad Adam Gradient Momentum",
    }.items()
    for name in names.split()
}


def operator(name: str, *, since: int = 1, note: str = "") -> Callable[[_F], _F]:
    """Registers a function for the operator as it is from the opset `since` on."""

    def register(function: _F) -> _F:
        TRANSLATIONS[name].append(Translation(since, function, note))
        return function

    return register


def translation(name: str, version: int, attributes: Iterable[str]) -> Translation | None:
    fitting = [x for x in TRANSLATIONS.get(name, ()) if x.since <= version <= NEWEST_OPSET]
    found = max(fitting, key=lambda each: each.since, default=None)
    for attribute in attributes:
        if found and not found.takes(attribute):
            raise Unsupported(f"the attribute {attribute} is not supported")
    return found
