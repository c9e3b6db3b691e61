import subprocess

import pytest
import torch
from library import BUILD, layer_weights

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")


@pytest.mark.parametrize(
    "options", ["--group-size 32", "--group-size 64 --zero-points", "--group-size 128 --ignore o_proj"]
)
def test_transformers_runs_the_output_with_the_same_weights(tmp_path, options):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_hidden_layers": 1}
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))
    original.save_pretrained(tmp_path / "model")
    output = tmp_path / "4bit"
    subprocess.run([BUILD / "nybble", "quantize", tmp_path / "model", "--output", output, *options.split()], check=True)

    for name, module in original.named_modules():
        if name.endswith("_proj") and name.split(".")[-1] not in options:
            module.weight.data = torch.from_numpy(layer_weights(output, tuple(module.weight.shape), name))
    tokens = torch.arange(20)[None]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(output)
    torch.testing.assert_close(loaded(tokens).logits, original(tokens).logits)
