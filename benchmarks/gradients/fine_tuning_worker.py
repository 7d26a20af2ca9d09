"""One system's process, which takes steps of fine-tuning."""

import resource
import sys
import time
import warnings

import torch
import transformers

from benchmarks.models.zoo import MODELS
from benchmarks.replies import serve

BATCH, TOKENS = 16, 64


class Trainer:
    def __init__(self, system):
        transformers.logging.set_verbosity_error()
        warnings.filterwarnings("error", "tensorsched")  # Nothing may be left to PyTorch.
        torch.manual_seed(0)
        config = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        # The first call would otherwise set this, and Dynamo would capture the model again.
        config["problem_type"] = "single_label_classification"
        load = transformers.AutoModelForSequenceClassification.from_pretrained
        self.model = model = load(MODELS["minilm"].repository, **config).train()
        self._optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
        self._draws = torch.Generator().manual_seed(0)
        if system == "tensorsched":
            from tensorsched.frontends.torch import backend

            self.model = torch.compile(model, backend=backend, options={"log": False})
        elif system == "inductor":
            self.model = torch.compile(model)

    def batch(self):
        """Padded sequences of random tokens, whose class tells which half of the words they use."""
        labels = torch.randint(2, (BATCH,), generator=self._draws)
        tokens = torch.randint(2000, 12000, (BATCH, TOKENS), generator=self._draws)
        lengths = torch.randint(TOKENS // 2, TOKENS + 1, (BATCH, 1), generator=self._draws)
        mask = (torch.arange(TOKENS) < lengths).long()
        tokens = (tokens + 10000 * labels[:, None]) * mask
        return {"input_ids": tokens, "attention_mask": mask, "labels": labels}

    def step(self):
        batch, start = self.batch(), time.perf_counter()
        loss = self.model(**batch).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        return {"seconds": seconds, "loss": loss.item(), "megabytes": peak.ru_maxrss / 1024}


if __name__ == "__main__":
    serve(Trainer(sys.argv[1]))
