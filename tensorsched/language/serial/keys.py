"""Hashes that say when two computations are the same, or the same but for their sizes."""

import hashlib
from typing import Any

from tensorsched.language.definition import Computation
from tensorsched.language.serial.encode import Json, Reference, to_json

# Nodes of these kinds have one attribute between their kind and their operands.
_WITH_ATTRIBUTE = ("const", "linear", "read", "cast", "bitcast")


def key_of(computation: Computation) -> str:
    """Covers structure, shapes, types, literals and which tensors are constant; no names.

    It leaves out the ranges of the sizes, so that a record serves whatever range is declared.
    """
    return _hash_computation(to_json(computation), sized=True)


def family_of(computation: Computation) -> str:
    """The key without sizes, and without literals, any of which may derive from a size."""
    return _hash_computation(to_json(computation), sized=False)


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def _hash_computation(data: Json, sized: bool) -> str:
    given = [[_type(text, sized) for _, text in data[role]] for role in ("inputs", "constants")]
    stages = [_hash_stage(stage, sized) for stage in data["stages"]]
    extents = [_hash_stage(data["extents"] | {"types": []}, sized)] if "extents" in data else []
    return _hash(given, stages, data["outputs"], *extents * sized)


def _type(text: str, sized: bool) -> object:
    return text if sized else (text.partition("[")[0], text.count(",") + ("[]" not in text))


def _hash_stage(stage: Json, sized: bool) -> str:
    hashes: list[str] = []

    def resolve(references: list[Reference]) -> list[str]:
        return [hashes[each] if isinstance(each, int) else each for each in references]

    for kind, *rest in stage["nodes"]:
        attribute: Any = rest.pop(0) if kind in _WITH_ATTRIBUTE else None
        if kind == "const":
            hashes.append(_hash(kind, attribute, rest if sized else None))
        elif kind == "linear":
            # The order of a sum's terms depends on the history of the process.
            *factors, offset = attribute if sized else [None] * len(attribute)
            terms = sorted(zip(resolve(rest), factors, strict=True), key=lambda term: term[0])
            hashes.append(_hash(kind, terms, offset))
        else:
            hashes.append(_hash(kind, attribute, resolve(rest)))
    parts: list[object] = [[_type(text, sized) for text in stage["types"]], stage.get("state")]
    if reduce := stage.get("reduce"):
        parts.append([extent if sized else None for _, extent in reduce["axes"]])
        parts += [resolve(reduce[role]) for role in ("terms", "combine", "identity")]
    if scan := stage.get("scan"):
        parts += [scan["axis"], resolve(scan["initial"])]
    if update := stage.get("update"):
        parts += [update["base"], update["extents"] if sized else len(update["extents"])]
        parts += [resolve(update[role]) for role in ("mask", "target", "combine", "identity")]
    return _hash(parts, resolve(stage["results"]))
