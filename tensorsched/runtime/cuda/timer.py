"""Times a module's kernels on the GPU alone, by events around CUDA graphs of many calls."""

import ctypes
from collections.abc import Sequence

from tensorsched.driver import library
from tensorsched.runtime.cuda.arrays import DeviceArray
from tensorsched.runtime.cuda.call import DeviceCall
from tensorsched.runtime.cuda.launcher import Launcher
from tensorsched.runtime.cuda.program import DeviceModule

# A graph of this many kernels keeps a GPU busy for far longer than Python takes to launch the next.
_MOST_NODES = 128


class Timer:
    """Called with `n`, it makes that many calls in a row, and gives one call's seconds."""

    def __init__(self, program: DeviceModule, given: Sequence[object]) -> None:
        self._program, self._graphs = program, dict[int, Launcher]()
        with program.gpu.current():
            self._call = DeviceCall(program)
            self._queue = self._call.queue
            self._queue.refuse_capture("a timer waits for the GPU")
            self._results = [DeviceArray(self._queue, each) for each in program.module.outputs]
            self._addresses = self._call.place_inputs(given) + [x.address for x in self._results]
            # The timed calls do not wait to hear of a bad index, so one that does comes first.
            program.launcher_for(self._queue).submit(self._addresses)
            self._queue.wait()

    def __call__(self, calls: int) -> float:
        if calls < 1:
            raise ValueError(f"a timer needs at least one call, got {calls}")
        batch = max(_MOST_NODES // max(len(self._program.launches), 1), 1)
        batch = 1 << batch.bit_length() - 1
        whole, rest = divmod(calls, batch)
        counts = [batch] * whole + [1 << n for n in range(rest.bit_length())[::-1] if rest >> n & 1]
        with self._program.gpu.current():
            graphs = [*map(self._graph_of, counts)]
            start, end = (library.create("cuEventCreate", 0) for _ in range(2))
            try:
                if calls > 1:  # An idle GPU would count the time that the first launch takes here.
                    graphs[0].submit(self._addresses)
                library.call("cuEventRecord", start, self._queue.stream)
                for graph in graphs:
                    graph.submit(self._addresses)
                library.call("cuEventRecord", end, self._queue.stream)
                library.call("cuEventSynchronize", end)
                milliseconds = ctypes.c_float()
                library.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
            finally:
                for event in start, end:
                    library.function("cuEventDestroy_v2")(event)
        return milliseconds.value / 1000 / calls

    def _graph_of(self, calls: int) -> Launcher:
        if calls not in self._graphs:
            loaded, launches = self._program.loaded, self._program.launches * calls
            graph = Launcher(self._queue, loaded, launches, as_graph=True, checks=False)
            graph.submit(self._addresses)  # The first launch also sends the graph to the GPU.
            self._graphs[calls] = graph
        return self._graphs[calls]
