"""The Python side of submit.ll: a sequence of launches, as tables for one queue.

Every parameter of every kernel is an offset from some base: an argument, the arena, or 0. When a
base is not where it was at the last call, the native code computes the parameters that count from
it again, and sets only their kernels' nodes in the CUDA graph.
"""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, addressof, c_int64, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

from tensorsched.codegen.module import Launch, TensorMap
from tensorsched.driver import library
from tensorsched.errors import DeviceError
from tensorsched.runtime.cuda.native import DECLINED, NOWHERE, check_status, native
from tensorsched.runtime.cuda.queues import Queue
from tensorsched.runtime.entry import raise_fault

ARENA, ORIGIN = -2, -1  # These two bases follow the arguments.
_MAP_BYTES = 128  # a CUtensorMap's size, and enough for its alignment
_MOST_AXES = 5
_ELEMENT_TYPES = {
    1: library.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: library.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: library.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: library.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}
_SWIZZLES = {
    0: library.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: library.CU_TENSOR_MAP_SWIZZLE_32B,
    64: library.CU_TENSOR_MAP_SWIZZLE_64B,
    128: library.CU_TENSOR_MAP_SWIZZLE_128B,
}


class Place(NamedTuple):
    """Where a tensor is. `base` is an argument's position, `ARENA` or `ORIGIN`."""

    base: int
    offset: int


class Loaded(NamedTuple):
    """What a launcher needs of a module on a GPU."""

    functions: Mapping[str, int]
    places: Sequence[Place]  # of each of the module's tensors
    argument_count: int
    arena_bytes: int
    faults: Sequence[str]


class _Node(ctypes.Structure):
    _fields_ = (("params", library.KernelNodeParams), ("handle", c_void_p), ("is_stale", c_int64))


class _TensorMap(ctypes.Structure):
    _fields_ = (
        ("element_type", c_uint32),
        ("rank", c_uint32),
        ("swizzle", c_uint32),
        ("shape", c_uint64 * _MOST_AXES),
        ("strides", c_uint64 * _MOST_AXES),
        ("box", c_uint32 * _MOST_AXES),
        ("element_strides", c_uint32 * _MOST_AXES),
    )


class _Use(ctypes.Structure):
    _fields_ = (
        ("place", c_void_p),
        ("offset", c_uint64),
        ("node", c_void_p),
        ("map", POINTER(_TensorMap)),
    )


class _Base(ctypes.Structure):
    _fields_ = (("address", c_int64), ("use_count", c_int64), ("uses", POINTER(_Use)))


class _NativeLauncher(ctypes.Structure):
    _fields_ = (
        ("context", c_void_p),
        ("queue", c_void_p),
        ("argument_count", c_int64),
        ("bases", POINTER(_Base)),
        ("node_count", c_int64),
        ("nodes", POINTER(_Node)),
        ("graph", c_void_p),
        ("checks", c_int64),
    )


class Launcher:
    """With `as_graph`, a call is one launch of a CUDA graph. With `checks`, it waits to hear of a
    fault. The module must outlive this."""

    def __init__(
        self,
        queue: Queue,
        loaded: Loaded,
        launches: Sequence[Launch],
        *,
        as_graph: bool,
        checks: bool,
    ) -> None:
        self._faults = loaded.faults
        queue.reserve_arena(self, loaded.arena_bytes)
        nodes = (_Node * len(launches))()
        uses: list[list[_Use]] = [[] for _ in range(loaded.argument_count + 2)]
        self._parameters = [
            _fill_node(node, launch, loaded, queue.native.fault, uses)
            for node, launch in zip(nodes, launches, strict=True)
        ]
        self._uses = uses  # They hold the descriptions of the tensor maps.
        bases = [_Base(NOWHERE, len(each), (_Use * len(each))(*each)) for each in uses]
        self._native = _NativeLauncher(
            context=queue.gpu.handle,
            queue=addressof(queue.native),
            argument_count=loaded.argument_count,
            bases=(_Base * len(bases))(*bases),
            node_count=len(nodes),
            nodes=nodes,
            graph=self._graph(queue, list(nodes)) if as_graph and launches else None,
            checks=checks,
        )
        self.address = addressof(self._native)

    def _graph(self, queue: Queue, nodes: Sequence[_Node]) -> int:
        """A chain, since temporaries share the arena. The first call sets every parameter."""
        graph = library.create("cuGraphCreate", 0)
        # A node is named by its handle in this graph, so that must outlive the executable one.
        queue.gpu.discard_with(self, library.call, "cuGraphDestroy", graph)
        previous: tuple[object, int] = None, 0
        for node in nodes:
            node.handle = library.create(
                "cuGraphAddKernelNode_v2", graph, *previous, addressof(node)
            )
            previous = (c_void_p * 1)(node.handle), 1
        executable = library.create("cuGraphInstantiateWithFlags", graph, 0)
        queue.gpu.discard_with(self, library.call, "cuGraphExecDestroy", executable)
        return executable

    def submit(self, addresses: Sequence[int]) -> None:
        """Start on the inputs and outputs at these addresses."""
        passed, fault = (c_uint64 * len(addresses))(*addresses), c_uint64()
        status = native().submit(self.address, passed, ctypes.byref(fault))
        raise_trouble(self._faults, status, fault.value)


def raise_trouble(faults: Sequence[str], status: int, fault: int) -> None:
    """Raises what the native code reports, if it reports anything."""
    if status == DECLINED:
        raise DeviceError("the stream has begun to capture a CUDA graph, or the GPU has failed")
    check_status(status)
    if fault:
        raise_fault(faults, fault)


def _fill_node(
    node: _Node, launch: Launch, loaded: Loaded, fault: int, uses: Sequence[list[_Use]]
) -> object:
    """Adds the launch's parameters to `uses`, and gives the memory that will hold them."""
    pointers = [*(loaded.places[slot] for slot in launch.slots), Place(ORIGIN, fault)]
    room = np.zeros(_MAP_BYTES * (len(launch.maps) + 1) + 8 * len(pointers), np.uint8)
    first_map = room.ctypes.data + -room.ctypes.data % _MAP_BYTES
    first_pointer = first_map + _MAP_BYTES * len(launch.maps)
    cells = [first_pointer + 8 * n for n in range(len(pointers))]
    cells += [first_map + _MAP_BYTES * n for n in range(len(launch.maps))]
    maps = [None] * len(pointers) + [ctypes.pointer(_native_map(each)) for each in launch.maps]
    places = pointers + [pointers[each.tensor] for each in launch.maps]
    for cell, place, described in zip(cells, places, maps, strict=True):
        uses[place.base].append(_Use(cell, place.offset, addressof(node), described))
    table = (c_void_p * len(cells))(*cells)
    grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
    function = loaded.functions[launch.function]
    node.params = library.KernelNodeParams(
        function, grid, block, launch.shared_bytes, addressof(table)
    )
    return room, table


def _native_map(given: TensorMap) -> _TensorMap:
    kinds = _ELEMENT_TYPES[given.element_bytes], len(given.shape), _SWIZZLES[given.swizzle_bytes]
    axes = given.shape, given.strides, given.box, (1,) * _MOST_AXES
    return _TensorMap(*kinds, *(tuple(map(int, each)) for each in axes))
