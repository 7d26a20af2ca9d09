"""llama.cpp, through llama-cpp-python: its files, from the same checkpoint, and its tokens."""

import ctypes
import os
from pathlib import Path

import numpy as np

from examples import llama

_FILE_TYPES = {"q4_0": 2, "q8_0": 7}  # llama.cpp's numbers for them


def _pairs_together(weights, heads):
    """llama.cpp rotates neighbouring elements of a head, and the checkpoint its two halves."""
    halves = weights.reshape(heads, 2, -1, weights.shape[-1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def _halves_apart(weights, heads):
    pairs = weights.reshape(heads, -1, 2, weights.shape[-1])
    return pairs.swapaxes(1, 2).reshape(weights.shape)


def _renamed(config, names):
    """For each of the checkpoint's tensors, llama.cpp's name and the heads that it rotates."""
    import gguf

    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    return {x: (table.get_name(x, [".weight"]), heads.get(x.split(".")[-2])) for x in names}


def _write_f16(model, path):
    import gguf

    config, tensors = llama.read_checkpoint(model)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    for name, (theirs, heads) in _renamed(config, tensors).items():
        weights = llama.widened(tensors[name])
        weights = _pairs_together(weights, heads) if heads else weights
        writer.add_tensor(theirs, weights.astype(np.float16 if weights.ndim > 1 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def file_for(model, weights, folder):
    """llama.cpp's own quantiser chooses each tensor's type, and rounds it."""
    path = Path(folder, f"{Path(model).name}.{weights}.gguf")
    if not path.exists() and weights == "f16":
        _write_f16(model, path)
    elif not path.exists():
        import llama_cpp

        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype, source = _FILE_TYPES[weights], file_for(model, "f16", folder)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not write {path}")
    return path


def rounded_weights(path, config, names):
    """The file's tensors in float32, under the checkpoint's names."""
    import gguf

    stored, found = {x.name: x for x in gguf.GGUFReader(path).tensors}, {}
    for name, (theirs, heads) in _renamed(config, names).items():
        weights = np.float32(gguf.dequantize(stored[theirs].data, stored[theirs].tensor_type))
        found[name] = _halves_apart(weights, heads) if heads else weights
    return found


def load(path, room, flash_attention):
    """As `examples.llama.load`. It calls the C interface, so that Python adds next to nothing."""
    import llama_cpp

    threads = len(os.sched_getaffinity(0))
    model = llama_cpp.Llama(
        str(path), n_ctx=room, n_batch=room, n_threads=threads, n_threads_batch=threads,
        flash_attn=flash_attention, verbose=False,
    )  # fmt: skip

    def generate(token_ids, count):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), False)
        for _ in range(count):
            ids = (llama_cpp.llama_token * len(token_ids))(*token_ids)
            if llama_cpp.llama_decode(model.ctx, llama_cpp.llama_batch_get_one(ids, len(ids))):
                raise RuntimeError("llama.cpp could not decode")
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            token_ids = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield token_ids[0]

    return generate
