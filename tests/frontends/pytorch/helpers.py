import warnings

import torch

from tensorsched.frontends.torch import backend


def compiled(function, **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def ours(function, *args):
    """The result of a call in which nothing may be left to PyTorch."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tensorsched")
        return function(*args)


def assert_same(found, wanted, **options):
    torch.testing.assert_close(found, wanted, equal_nan=True, **options)


def check(function, *args, **options):
    """Compiles all of it, and compares with eager PyTorch."""
    assert_same(ours(compiled(function), *args), function(*args), **options)


def left_to_pytorch(function, *args):
    """The one warning of two calls, both of which are right."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = compiled(function)
        for _ in range(2):
            torch.manual_seed(0)
            found = model(*args)
            torch.manual_seed(0)
            assert_same(found, function(*args))
    (message,) = [str(each.message) for each in caught if "tensorsched" in str(each.message)]
    return message, model
