"""What a call through torch.compile costs beyond the compiled code: python -m benchmarks.pytorch

With `--generate NAME`, a Hugging Face language model's replies instead, beside eager PyTorch's.
"""

import argparse
import resource
import statistics
import time

import numpy as np
import torch

from tensorsched.frontends.torch import calls_of

LAYERS, WIDTH, ROUNDS = 100, 32, 200
# Each with the number of tokens in its reply.
PROMPTS = {
    "What is the capital of France?": 8,
    "Write a short story about a cat who learns to sail.": 20,
    "Hi": 12,
    "Explain in plain words why the sky is blue and why sunsets are red. " * 4: 32,
    "List five fruits.": 48,
}


def medians(functions, between):
    times = [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, own in zip(functions, times, strict=True):
            between()
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1e6 for own in times]


def overhead():
    layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model, x = torch.compile(layers, backend="tensorsched"), torch.ones(1, WIDTH)
    ((jitted, arguments),) = calls_of(model, [x], {})
    # A real model leaves nothing of Python's in the caches.
    ballast = np.ones(64 << 20, np.uint8)
    for caches, between in ("warm", lambda: None), ("cold", ballast.max):
        with torch.no_grad():
            whole, code = medians([lambda: model(x), lambda: jitted(*arguments)], between)
        print(f"{2 * LAYERS} parameters, {caches} caches: {whole - code:.0f} µs beyond {code:.0f}")


def generate(name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    eager, ours = model.forward, torch.compile(model.forward, backend="tensorsched")

    def reply(forward, prompt, count):
        chat = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        model.forward, start = forward, time.perf_counter()
        text = model.generate(**given, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return text, time.perf_counter() - start

    for n, (prompt, count) in enumerate(PROMPTS.items()):
        with torch.compiler.set_stance("default" if n < 2 else "fail_on_recompile"):
            (wanted, before), (found, after) = (reply(x, prompt, count) for x in (eager, ours))
        assert torch.equal(found, wanted)
        speeds = f"{count / after:.1f} tokens a second, beside {count / before:.1f}"
        print(f"{found.shape[1] - count} + {count} tokens: {after:.1f} s, {speeds}")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generate", metavar="NAME")
    if name := parser.parse_args().generate:
        generate(name)
    else:
        overhead()


if __name__ == "__main__":
    main()
