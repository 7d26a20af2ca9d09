"""Prints the manual's page of ONNX operators."""

from onnx import defs

from tensorsched.frontends.onnx import standard
from tensorsched.frontends.onnx.limits import NEWEST_OPSET, OLDEST_OPSET
from tensorsched.frontends.onnx.operators import REFUSED, TRANSLATIONS, translation
from tensorsched.frontends.onnx.values import Unsupported

_HEAD = """\
# ONNX operators

What [`ts.from_onnx`](onnx.md) does with each operator of the standard's main domain. An expanded
operator is compiled from the standard's definition of it by other operators. Of other domains,
only `ai.onnx.preview.FlexAttention` and [ONNX Runtime's operators](#onnx-runtimes-operators) are
supported.

This page is the output of `python -m tensorsched.frontends.onnx.table`.

| Operator | Opsets | How | Notes |
|---|---|---|---|
"""


_RUNTIMES_HEAD = """
## ONNX Runtime's operators

Its quantisers and optimisers write these. All are in the domain `com.microsoft`, except
`SimplifiedLayerNormalization`, which it puts in the main one.

| Operator | Notes |
|---|---|
"""


def _row(name: str) -> str:
    ways: dict[int, str] = {}
    note = REFUSED.get(name, "")
    for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
        try:
            schema = standard.schema_of("", name, opset)
        except Unsupported:
            continue
        if found := translation(name, opset):
            ways[opset] = "translated or expanded" if found.is_partial else "translated"
            note = found.note
        elif name == "Constant":  # which is read as an initializer
            ways[opset] = "translated"
        elif standard.is_function(schema) and name not in REFUSED:
            ways[opset] = "expanded"
    opsets = f"from {min(ways)}" if ways else ""
    return f"| {name} | {opsets} | {ways[max(ways)] if ways else 'refused'} | {note} |\n"


def page() -> str:
    names = sorted({each.name for each in defs.get_all_schemas() if not each.domain})
    others = sorted(
        f"| {name.removeprefix('com.microsoft.')} | {found[0].note} |\n"
        for name, found in TRANSLATIONS.items()
        if name.startswith("com.microsoft.") or name == "SimplifiedLayerNormalization"
    )
    return "".join([_HEAD, *map(_row, names), _RUNTIMES_HEAD, *others])


if __name__ == "__main__":
    print(page(), end="")
