"""The picture and the debug mode."""

from xml.etree import ElementTree

import numpy as np
import pytest

import tensorsched as ts


def test_the_picture_has_operators_and_kernels(normal):
    def f(x, w):
        own = ts.compute(x.shape, lambda i, j: x[i, j] + 1, name="<b>&")
        return np.cumsum(np.maximum(own @ w, 0), 0)

    svg = ElementTree.fromstring(ts.jit(f).graph(normal(32, 32), normal(32, 32)).source("svg"))
    texts = [each.text for each in svg if each.tag.endswith("text")]
    before, after = (
        " ".join(x) for x in np.split(texts, [texts.index("Kernels, after the passes")])
    )
    assert all(name in side for name in ("<b>&", "matmul", "cumsum") for side in (before, after))
    assert sum(each.get("fill") == "#d0ebff" for each in svg) == 1  # the one fused group


def test_an_unknown_source_lists_the_known(normal):
    graph = ts.jit(np.exp).graph(normal(4))
    assert "ts_run" in graph.source("llvm") and "ts_run" in graph.source("asm")
    with pytest.raises(ValueError, match="Ask for: traced, graph, svg"):
        graph.source("dot")


def test_debugging_names_the_first_operator_to_make_a_nan():
    @ts.jit(debug=True)
    def f(x):
        scaled = x * 2
        root = np.sqrt(scaled)
        return (np.log(root - 1) + 1).sum()

    assert np.isfinite(f(np.array([1.0, 2.0])))
    line = f.__wrapped__.__code__.co_firstlineno + 3
    with pytest.raises(FloatingPointError, match=rf"is sqrt \(test_seeing.py:{line}\), at \[1\]"):
        f(np.array([1.0, -2.0]))
    with pytest.raises(FloatingPointError, match="already in x"):
        f(np.array([1.0, np.nan]))


def test_a_masked_nan_is_not_blamed():
    f = ts.jit(lambda x: np.log(np.where(x > 0, np.sqrt(x), x)), debug=True)
    with pytest.raises(FloatingPointError, match="make it is log"):
        f(np.array([-1.0]))
