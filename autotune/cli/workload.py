"""From words on the command line to a declared computation."""

import ast
import contextlib
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import typer

import tensorsched as ts
from autotune.inputs import example_inputs
from tensorsched import ops
from tensorsched.compute.definition import Computation
from tensorsched.compute.tensor import arrays_of, computation_of

_SHAPE = re.compile(r"(scalar|[0-9]{1,20}(?:[x\u00d7,][0-9]{1,20})*)(?::(\w+))?", re.IGNORECASE)


@dataclass(frozen=True)
class Spec:
    """A workload as the user gave it."""

    words: Sequence[str]
    settings: Sequence[str] = ()
    constants: Sequence[int] = ()
    dtype: str | None = None

    @property
    def names_operator(self) -> bool:
        return bool(self.words) and self.words[0] in ops.__all__

    @property
    def names_function(self) -> bool:
        return bool(self.words) and (".py:" in self.words[0] or self.words[0].endswith(".py"))


def usage_error(message: str) -> Exception:
    return typer.BadParameter(message, param_hint="WORKLOAD")


def declare(spec: Spec) -> Computation:
    if spec.names_function:
        return _from_file(spec)
    if not spec.names_operator:
        raise usage_error(
            f"{spec.words[0]!r} is no operator. Give file.py:function, or one of: "
            f"{', '.join(ops.__all__)}."
        )
    call = OperatorCall.of(spec)
    return computation_of(call.placeholders, call.function(*call.arguments, **call.options))


def _settings(spec: Spec) -> dict[str, str]:
    for setting in spec.settings:
        if "=" not in setting:
            raise typer.BadParameter(f"{setting!r} is not NAME=VALUE.", param_hint="--set")
    return dict(setting.split("=", 1) for setting in spec.settings)


def _literal(text: str) -> Any:
    """A number, a boolean, a tuple and so on where the text spells one, else the text."""
    spelled = {"true": "True", "false": "False", "none": "None"}.get(text.lower(), text)
    if re.fullmatch(r"\d+(x\d+)+", text):
        spelled = text.replace("x", ",")
    try:
        return ast.literal_eval(spelled)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        with contextlib.suppress(ValueError):
            return float(text)  # inf and nan
        return text


@dataclass
class OperatorCall:
    """An operator with its arguments. Its annotations say which of them are tensors."""

    function: Callable[..., Any]
    arguments: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    placeholders: list[ts.Tensor] = field(default_factory=list)
    tensor_count: int = 0

    @classmethod
    def of(cls, spec: Spec) -> "OperatorCall":
        name, *words = spec.words
        call = cls(getattr(ops, name))
        signature, settings = inspect.signature(call.function), _settings(spec)
        try:
            bound = signature.bind(*words, **settings)
        except TypeError as error:
            raise usage_error(f"{error}. The form is: {_synopsis(name, signature)}") from None
        for label, given in bound.arguments.items():
            parameter = signature.parameters[label]
            if isinstance(given, tuple):
                for n, word in enumerate(given):
                    call.arguments.append(call._convert(spec, parameter, f"{label}{n}", word))
            elif label in settings:
                call.options[label] = call._convert(spec, parameter, label, given)
            else:
                call.arguments.append(call._convert(spec, parameter, label, given))
        for number in set(spec.constants).difference(range(call.tensor_count)):
            message = f"there is no tensor {number}: they count from 0 to {call.tensor_count - 1}."
            raise typer.BadParameter(message, param_hint="--constant")
        return call

    def _convert(self, spec: Spec, parameter: inspect.Parameter, name: str, word: str) -> Any:
        if not _takes_tensor(parameter) or (parameter.default is None and _literal(word) is None):
            return word if parameter.annotation in (str, "str") else _literal(word)
        found = _SHAPE.fullmatch(word)
        if found is None:
            raise usage_error(f"{name} is {word!r}. Give a shape, such as 64, 8x64 or scalar.")
        shape = [int(size) for size in re.findall(r"\d+", found[1])]
        tensor = ts.placeholder(shape, found[2] or spec.dtype or "float32", name=name)
        self.tensor_count += 1
        if self.tensor_count - 1 in spec.constants:
            return ts.constant(example_of(tensor, self.tensor_count), name=name)
        self.placeholders.append(tensor)
        return tensor


def example_of(tensor: ts.Tensor, seed: int) -> Any:
    """Random contents of this tensor's shape and type."""
    like = ts.placeholder(tensor.shape, tensor.dtype)
    return example_inputs(Computation(arrays_of(like, "inputs"), []), seed)[0]


def _takes_tensor(parameter: inspect.Parameter) -> bool:
    return "Tensor" in str(parameter.annotation)


def _synopsis(name: str, signature: inspect.Signature) -> str:
    words = [name]
    for each in signature.parameters.values():
        if each.name == "name":
            continue
        word = each.name.upper() + "_SHAPE" * _takes_tensor(each)
        if each.kind is each.KEYWORD_ONLY:
            word = f"--set {each.name}={'...' if each.default is each.empty else each.default}"
        word += "..." * (each.kind is each.VAR_POSITIONAL)
        words.append(word if each.default is each.empty else f"[{word}]")
    return " ".join(words)


def _from_file(spec: Spec) -> Computation:
    file, _, name = spec.words[0].rpartition(":")
    if not file.endswith(".py"):
        raise usage_error(f"name the function too, as in {spec.words[0]}:function.")
    if spec.constants or spec.dtype:
        raise usage_error("--constant and --dtype are for operators. Use --set with a function.")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise ts.Error(f"there is no file {str(path)!r}.")
    arguments = [_literal(word) for word in spec.words[1:]]
    options = {label: _literal(text) for label, text in _settings(spec).items()}
    sys.path.insert(0, str(path.parent))  # as Python does for a script
    try:
        with contextlib.redirect_stdout(sys.stderr):
            namespace = runpy.run_path(str(path), run_name="tensorsched_workload")
            function = namespace.get(name)
            result = function(*arguments, **options) if callable(function) else None
    except (Exception, SystemExit) as error:
        raise ts.Error(_failure(path, error)) from error
    if not callable(function):
        raise ts.Error(f"{file} has no function {name!r}.")
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ts.Error(f"{name}() must return (inputs, outputs), as ts.build takes them.")
    return computation_of(*result)


def _failure(path: Path, error: BaseException) -> str:
    """What went wrong in the user's file, and at which of its lines."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
    return f"{path.name}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
