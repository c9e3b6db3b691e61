"""Writes an f16 model of Llama 3.2 1B's shape with random weights, for llama-quantize and llama-bench.

python benchmarks/random_gguf.py OUTPUT.gguf
"""

import sys

import gguf
import numpy as np

LAYERS, HIDDEN, INTERMEDIATE, HEADS, KEY_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 128256
KEYS = HIDDEN // HEADS * KEY_HEADS
MATRICES = {
    "attn_q": (HIDDEN, HIDDEN),
    "attn_k": (KEYS, HIDDEN),
    "attn_v": (KEYS, HIDDEN),
    "attn_output": (HIDDEN, HIDDEN),
    "ffn_gate": (INTERMEDIATE, HIDDEN),
    "ffn_up": (INTERMEDIATE, HIDDEN),
    "ffn_down": (HIDDEN, INTERMEDIATE),
}


def main(path: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INTERMEDIATE)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")

    random = np.random.default_rng(1)
    matrices = {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in MATRICES.items()}
    for name, shape in {"token_embd": (VOCABULARY, HIDDEN), **matrices}.items():
        writer.add_tensor(f"{name}.weight", (0.02 * random.standard_normal(shape, np.float32)).astype(np.float16))
    for name in ["output", *(f"blk.{i}.{part}" for i in range(LAYERS) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(HIDDEN, np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
