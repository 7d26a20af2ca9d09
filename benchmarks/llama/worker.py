"""One system's process, which loads the model and times its tokens."""

import sys
import time

from benchmarks.replies import serve

OURS = "tensorsched"
SYSTEMS = "llama.cpp", "llama.cpp, flash attention", OURS
DECODED = 64


class Runner:
    def __init__(self, system):
        self._system = system

    def prepare(self, model, weights, file, room, prompt):
        """Gives the first token."""
        if self._system == OURS:
            from examples.llama import load

            self._generate = load(model, weights)
        else:
            from benchmarks.llama.peer import load

            self._generate = load(file, room, "flash" in self._system)
        return {"token": next(self._generate(prompt, 1))}

    def time(self, prompt):
        tokens, start = self._generate(prompt, 1 + DECODED), time.perf_counter()
        next(tokens)
        middle = time.perf_counter()
        count = len(list(tokens))
        return {
            "prompt": len(prompt) / (middle - start),
            "decoding": count / (time.perf_counter() - middle),
        }


if __name__ == "__main__":
    serve(Runner(sys.argv[1]))
