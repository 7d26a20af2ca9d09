"""Where a graph's tensors are. A graph runs on the processor, or on one GPU."""

from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves


def gpu_of(graph: Graph) -> Any:
    """The GPU on which most of a graph's operators leave their results, or None."""
    made = (x for node in graph.nodes if node.op == "call_function" for x in _results(node))
    counts = Counter(x.device for x in made if isinstance(x, torch.Tensor) and x.is_cuda)
    # PyTorch's build for AMD's GPUs calls those "cuda" too.
    return counts.most_common(1)[0][0] if counts and not torch.version.hip else None


def wrong_device(node: Node, value: Any, gpu: Any) -> str | None:
    """A kernel on a GPU may read this machine's tensors. It makes none there but constants, and
    scalars that only the GPU reads, as Dynamo makes of Python's floats."""
    if value.is_cpu and gpu is not None:
        is_result = any(value is each for each in _results(node))
        is_constant = all(each.op == "get_attr" for each in node.all_input_nodes)
        if is_result and not is_constant and not (value.ndim == 0 and _is_read_on(gpu, node)):
            return f"its result is on the CPU, and the graph runs on {gpu}"
    return None if value.is_cpu or value.device == gpu else f"a tensor is on {value.device}"


def _is_read_on(gpu: Any, node: Node) -> bool:
    """Whether only operators on the GPU read it, or conversions that they read."""
    return all(
        _is_read_on(gpu, user)
        if user.target is torch.ops.prims.convert_element_type.default
        else user.op != "output" and any(getattr(x, "device", None) == gpu for x in _results(user))
        for user in node.users
    )


def _results(node: Node) -> list[Any]:
    return list(tree_leaves(node.meta.get("val")))
