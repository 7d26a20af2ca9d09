"""What the client and the workers must agree on."""

import dataclasses
import functools
import importlib.metadata
from typing import Any

from autotune.measure import Outcome
from tensorsched.language import serial
from tensorsched.target import Gpu, Target

# Goes up with any change to the requests or their answers.
PROTOCOL = 2
ENTRY = "autotune.cluster.agent:serve"


class Lost(Exception):
    """The worker is gone, or has forgotten the run. What it was asked can be asked again."""


@functools.cache
def release() -> str:
    try:
        version = importlib.metadata.version("tensorsched")
    except importlib.metadata.PackageNotFoundError:
        version = "from source"
    return f"tensorsched {version} (protocol {PROTOCOL}.{serial.VERSION})"


def target_to_json(target: Target) -> dict[str, Any]:
    return dataclasses.asdict(target) | {"features": sorted(target.features)}


def target_from_json(data: dict[str, Any]) -> Target:
    gpu = data["gpu"] and Gpu(**data["gpu"])
    fields: dict[str, Any] = data | {"features": frozenset(data["features"]), "gpu": gpu}
    return Target(**fields)


def outcome_to_json(outcome: Outcome) -> dict[str, Any]:
    return vars(outcome) | {"rival": None}
