"""examples/llama.py beside llama.cpp, each in a process of its own.

python -m benchmarks.llama FOLDER [--prompt 128] [--perplexity]

FOLDER keeps llama.cpp's files. This needs gguf, safetensors, tokenizers, and llama-cpp-python as
pip builds it for this chip. The perplexity needs transformers.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorsched as ts
from benchmarks.llama import peer
from benchmarks.llama.worker import DECODED, OURS, SYSTEMS
from benchmarks.process import Worker
from examples import llama

PHASES = "prompt", "decoding"
PERPLEXITY_TOKENS = 1024


def text_tokens(model, count):
    """The fixed text is a chapter of Python's language reference."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(llama.fetch(model, "tokenizer.json")))
    return tokenizer.encode(topics["compound"]).ids[:count]


def asked(worker, request, **arguments):
    if "error" in (reply := worker.ask(request, **arguments)):
        raise SystemExit(reply["error"])
    return reply


def measured(options, weights, prompt):
    """Each system's best speeds, and our seconds to the first token, cold and cached.

    Those count from the start of the process.
    """
    file = str(peer.file_for(options.model, weights, options.folder))
    given = {"model": options.model, "weights": weights, "file": file, "prompt": prompt[:128]}
    given["room"], workers, firsts = len(prompt) + 2 * DECODED, {}, []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for system in *SYSTEMS, OURS:
                if system in workers:
                    workers[system].close()
                start = time.perf_counter()
                workers[system] = Worker(system, Path(scratch), module="benchmarks.llama.worker")
                firsts.append(asked(workers[system], "prepare", **given))
                firsts[-1]["seconds"] = time.perf_counter() - start
            assert firsts[-1]["token"] in [x["token"] for x in firsts[:-2]], firsts
            rounds = [
                {system: asked(each, "time", prompt=prompt) for system, each in workers.items()}
                for _ in range(options.rounds)
            ]
        finally:
            for worker in workers.values():
                worker.close()
    best = {(x, phase): max(r[x][phase] for r in rounds) for x in SYSTEMS for phase in PHASES}
    return best, [each["seconds"] for each in firsts[-2:]]


def compare_speed(options):
    prompt, gains = text_tokens(options.model, options.prompt), {phase: [] for phase in PHASES}
    print("| Weights | Prompt: llama.cpp | Ours | Speed-up | Decoding: llama.cpp | Ours | Speed-up "
          "| First token, cold | Cached |\n|---|" + "--:|" * 8)  # fmt: skip
    for weights in options.weights:
        best, firsts = measured(options, weights, prompt)
        cells = []
        for phase in PHASES:
            theirs = max(best[system, phase] for system in SYSTEMS if system != OURS)
            gains[phase].append(best[OURS, phase] / theirs)
            cells += [f"{theirs:.0f}", f"{best[OURS, phase]:.0f}", f"{gains[phase][-1]:.2f}"]
        cells += [f"{seconds:.1f} s" for seconds in firsts]
        print(f"| {weights} | {' | '.join(cells)} |", flush=True)
    scores = (f"{statistics.geometric_mean(gains[x]):.2f} on {x}" for x in PHASES)
    print(f"\nSpeeds are in tokens a second. Scores: {', '.join(scores)}.")


def perplexity(logits, ids):
    logits = np.float64(logits[:-1] - logits[:-1].max(-1, keepdims=True))
    chosen = logits[np.arange(len(logits)), ids[1:]]
    return float(np.exp((np.log(np.exp(logits).sum(-1)) - chosen).mean()))


def compare_perplexity(options):
    """PyTorch gets the weights as llama.cpp has rounded them, and computes in float32."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    ids = np.int64(text_tokens(options.model, PERPLEXITY_TOKENS))
    config, tensors = llama.read_checkpoint(options.model)
    reference = LlamaForCausalLM(LlamaConfig(**config)).float()
    print("| Weights | PyTorch | Ours | Difference |\n|---|--:|--:|--:|")
    for weights in options.weights:
        file = peer.file_for(options.model, weights, options.folder)
        rounded = peer.rounded_weights(file, config, tensors)
        reference.load_state_dict({x: torch.tensor(y) for x, y in rounded.items()}, strict=False)
        with torch.no_grad():
            theirs = perplexity(reference(torch.tensor(ids[None])).logits[0].numpy(), ids)
        model = llama.Decoder(config, tensors, weights)
        logits = ts.jit(lambda *args, model=model: model.head.times(model.hidden(*args)))
        ours = perplexity(logits(ids, 0, model.empty_cache(len(ids))), ids)
        print(f"| {weights} | {theirs:.3f} | {ours:.3f} | {ours / theirs - 1:+.2%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--weights", nargs="+", default=llama.WEIGHT_TYPES)
    parser.add_argument("--prompt", type=int, default=128, help="its length in tokens")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    (compare_perplexity if options.perplexity else compare_speed)(options)


if __name__ == "__main__":
    main()
