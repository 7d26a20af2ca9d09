"""From words on the command line to a declared computation."""

import ast
import contextlib
import inspect
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import typer

import tensorsched as ts
from autotune.cli.dimensions import Range, ranges_in, refuse_unknown
from autotune.measure.inputs import example_of
from tensorsched import ops
from tensorsched.language.definition import Computation
from tensorsched.language.sizes import is_number
from tensorsched.language.tensor import computation_of

_NUMBER, _TIMES = r"[0-9]{1,20}", r"[xX\u00d7,]"


@dataclass(frozen=True)
class Spec:
    """A workload as the user gave it."""

    words: Sequence[str]
    settings: Sequence[str] = ()
    constants: Sequence[int] = ()
    dtype: str | None = None
    inputs: Sequence[str] = ()
    dims: Sequence[str] = ()
    passes: Sequence[str] = ()
    no_passes: Sequence[str] = ()

    @classmethod
    def of(cls, *given: Any) -> "Spec":
        """From a value or None for each field. Words after a model or an export are inputs too."""
        pairs = zip(fields(cls), given, strict=True)
        spec = replace(cls(()), **{each.name: value for each, value in pairs if value})
        if spec.names_model or spec.names_export:
            return replace(spec, words=spec.words[:1], inputs=[*spec.words[1:], *spec.inputs])
        return spec

    @property
    def names_model(self) -> bool:
        return bool(self.words) and self.words[0].lower().endswith(".onnx")

    @property
    def names_export(self) -> bool:
        """Whether the word is an export's folder. An operator of that name would have operands."""
        is_taken = self.names_model or (self.names_operator and (self.words[1:] or self.settings))
        return (
            bool(self.words) and not is_taken and os.path.isdir(os.path.expanduser(self.words[0]))
        )

    @property
    def model_words(self) -> list[str]:
        """What names the same model in another command."""
        flags = {"--input": self.inputs, "--dim": self.dims}
        flags |= {"--pass": self.passes, "--no-pass": self.no_passes}
        return [*self.words, *(x for flag in flags for value in flags[flag] for x in (flag, value))]

    def refuse_model_options(self) -> None:
        if self.passes or self.no_passes:
            raise usage_error("--pass and --no-pass are for a model.onnx.")
        if self.dims and not self.names_operator:
            raise usage_error("--dim is for a model.onnx, or for the shapes after an operator.")

    def refuse_inputs(self) -> None:
        if self.inputs:
            raise usage_error("this command runs nothing, so it takes --input only for a model.")

    @property
    def names_operator(self) -> bool:
        return bool(self.words) and self.words[0] in ops.__all__

    @property
    def names_function(self) -> bool:
        return bool(self.words) and (".py:" in self.words[0] or self.words[0].endswith(".py"))


def usage_error(message: str) -> Exception:
    return typer.BadParameter(message, param_hint="WORKLOAD")


@contextlib.contextmanager
def explaining_bad_indices() -> Iterator[None]:
    """Around calls of compiled code, which checks the indices that it reads from data."""
    try:
        yield
    except IndexError as error:
        raise ts.Error(f"{str(error).rstrip('.')}. Give valid indices with --input.") from None


def shape_in(word: str, names: Sequence[str] = ()) -> tuple[tuple[Any, ...], str | None] | None:
    """The sizes and the type in a word such as 8x64 or 8x64:int8. A size may be one of `names`."""
    size = "|".join([_NUMBER, *map(re.escape, sorted(names, key=len, reverse=True))])
    found = re.fullmatch(rf"(?:(?i:scalar)|((?:{size})(?:{_TIMES}(?:{size}))*))(?::(\w+))?", word)
    if found is None:
        return None
    sizes = re.findall(rf"({size})(?:{_TIMES}|$)", found[1] or "")
    return tuple(each if each in names else int(each) for each in sizes), found[2]


def declare(spec: Spec) -> Computation:
    spec.refuse_model_options()
    if spec.names_function:
        computation, schedule = from_file(spec)
        if schedule is not None:
            raise usage_error("only `run` and `profile` take a function that returns a schedule.")
        return computation
    word = spec.words[0]
    if spec.names_export:
        raise usage_error(f"{word!r} is a folder. Only `tensorsched run` takes an export.")
    if not spec.names_operator:
        nothing = "no operator" if os.path.exists(word) else "no operator, file or folder"
        raise usage_error(
            f"{word!r} is {nothing}. Give model.onnx, file.py:function, or one of: "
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
    ranges: Mapping[str, Range] = field(default_factory=dict)
    used_names: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, spec: Spec) -> "OperatorCall":
        name, *words = spec.words
        call = cls(getattr(ops, name), ranges=ranges_in(spec.dims))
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
        refuse_unknown(call.ranges, [*dict.fromkeys(call.used_names)])
        for number in set(spec.constants).difference(range(call.tensor_count)):
            message = f"there is no tensor {number}: they count from 0 to {call.tensor_count - 1}."
            raise typer.BadParameter(message, param_hint="--constant")
        return call

    def _convert(self, spec: Spec, parameter: inspect.Parameter, name: str, word: str) -> Any:
        if not _takes_tensor(parameter) or (parameter.default is None and _literal(word) is None):
            return word if parameter.annotation in (str, "str") else _literal(word)
        if (found := shape_in(word, [*self.ranges])) is None:
            raise usage_error(
                f"{name} is {word!r}. Give a shape, such as 64, 8x64 or scalar, or nx64 with "
                "--dim n=1:512."
            )
        sizes, dtype = found
        self.used_names += [each for each in sizes if each in self.ranges]
        shape = [self.ranges[each].extent(each) if each in self.ranges else each for each in sizes]
        tensor = ts.placeholder(shape, dtype or spec.dtype or "float32", name=name)
        self.tensor_count += 1
        if self.tensor_count - 1 in spec.constants:
            if not is_number(*shape):
                raise usage_error(f"{name} is a constant, so its shape can have no range.")
            return ts.constant(example_of(tensor, self.tensor_count), name=name)
        self.placeholders.append(tensor)
        return tensor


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


def from_file(spec: Spec) -> tuple[Computation, ts.Schedule | None]:
    """What the function declares, and its own schedule if it gives one."""
    spec.refuse_model_options()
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
    parts = list(result) if isinstance(result, tuple | list) else []
    schedule = parts.pop() if parts[2:] and isinstance(parts[-1], ts.Schedule) else None
    if len(parts) != 2:
        raise ts.Error(f"{name}() must return (inputs, outputs), as ts.build takes them.")
    return computation_of(*parts), schedule


def _failure(path: Path, error: BaseException) -> str:
    """What went wrong in the user's file, and at which of its lines."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
    return f"{path.name}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
