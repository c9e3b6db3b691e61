"""`generate` through a graph agrees with the plain loop. NYBBLE_ALL_ARCHITECTURES tries every causal model.

On the CPU, a replay is the captured function run again. That tests all but the capture itself and the CUDA kernels.
"""

import copy
import functools
import gc
import os
import threading
import weakref

import peft
import pytest
import torch
import transformers
from architectures import CAUSAL, tiny_architecture
from model_files import QWEN_MOE, awq, tiny_model, write_quantized
from support import error
from test_published_models import download
from transformers.models.llama import modeling_llama

import nybble
from nybble._transformers.generation import cache, graph, steps
from nybble._transformers.joining import join_layers

PROMPT = torch.tensor([[0, 0, 0, 7, 8, 9, 10], [3, 4, 5, 6, 7, 8, 9]])
GREEDY = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": None, "pad_token_id": 0}
SAMPLE = "bloom deepseek_v3 gemma2 gemma3 gpt2 gpt_oss llama4_text mistral mixtral olmo2 opt phi3 qwen2 qwen3"


class Rerunner(graph.Recorder):
    serves = staticmethod(lambda device: True)
    circumstances = staticmethod(lambda device: None)
    may_keep = staticmethod(lambda size, device: True)

    def record(self, step, device):
        outputs = step()
        return lambda: outputs.logits.copy_(step().logits), outputs


@pytest.fixture
def counts(device, monkeypatch):
    """Of captures and replays. Caches grow in small steps."""
    counts = {"captures": 0, "replays": 0}

    class Counting(graph.Recorder if device == "cuda" else Rerunner):
        def record(self, step, device):
            replay, outputs = super().record(step, device)
            counts["captures"] += 1

            def counted():
                counts["replays"] += 1
                replay()

            return counted, outputs

    monkeypatch.setattr(steps, "Recorder", Counting)
    monkeypatch.setattr(cache, "_LEAST_GROWTH", 32)
    monkeypatch.setattr(cache, "_ALIGNMENT", 8)
    return counts


def load(folder, device, kind="llama", options=None, **settings):
    quantized = write_quantized(tiny_model(kind, **settings), awq, folder)[0]
    model = nybble.from_pretrained(quantized, device=device, **{"dtype": torch.float32} | (options or {}))
    if device == "cpu" and "fuse" not in (options or {}):
        join_layers(model)  # as on CUDA
    return model


def generate(model, prompt=PROMPT, **options):
    torch.manual_seed(1)
    prompt = prompt.to(model.device)
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True} | options
    return model.generate(input_ids=prompt, attention_mask=(prompt != 0).long(), **options)


def assert_agrees(model, prompt=PROMPT, **options):
    ours, plain = generate(model, prompt, **options), generate(model, prompt, disable_compile=True, **options)
    assert torch.equal(ours.sequences, plain.sequences)
    assert error(torch.stack(ours.logits), torch.stack(plain.logits)) < 1e-3
    return ours


@pytest.mark.parametrize("fuse", [None, False, True])
def test_one_graph_serves_later_calls(fuse, device, counts, tmp_path):
    model = load(tmp_path, device, options={"fuse": fuse})
    first = assert_agrees(model)
    assert counts == {"captures": 1, "replays": 11}
    keys = first.past_key_values.layers[1].keys.clone()
    assert_agrees(model, PROMPT.flip(0)[:, :5])
    assert torch.equal(torch.stack(generate(model).logits), torch.stack(first.logits))
    assert counts == {"captures": 1, "replays": 33}
    assert torch.equal(first.past_key_values.layers[1].keys, keys)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "repetition_penalty": 1.2, "num_return_sequences": 2},
        {"eos_token_id": list(range(10, 30)), "max_new_tokens": 40},
        {"num_beams": 3},
        {"prefill_chunk_size": 3},
        {"prompt_lookup_num_tokens": 2, "prompt": PROMPT[1:]},
        {"guidance_scale": 1.5, "prompt": PROMPT[1:]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_decode(options, device, counts, tmp_path):
    assert_agrees(load(tmp_path, device), **options)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen3_moe", QWEN_MOE),
        ("mistral", {"sliding_window": 11}),
        ("gemma2", {"sliding_window": 11}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_chat_turns_reuse_a_cache_that_grows(kind, settings, device, counts, tmp_path):
    model = load(tmp_path, device, kind, {"attn_implementation": settings.get("attn_implementation")}, **settings)
    ends = []
    for options in ({}, {"disable_compile": True}):
        kept, tokens = transformers.DynamicCache(config=model.config), PROMPT[1:]
        for stops in (None, list(range(10, 30)), None):
            turn = generate(model, tokens, past_key_values=kept, max_new_tokens=30, eos_token_id=stops, **options)
            tokens = torch.cat([turn.sequences.cpu(), PROMPT[1:, :3]], 1)
        ends.append((tokens, kept))
    (tokens, kept), (plain_tokens, plain) = ends
    assert counts["captures"] in (3, 4)
    assert torch.equal(tokens, plain_tokens)
    assert kept.get_seq_length() == plain.get_seq_length()
    for ours, theirs in zip(kept.layers, plain.layers, strict=True):
        assert error(ours.values, theirs.values) < 1e-3


def test_a_streamer_gets_every_token(device, counts, tmp_path):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append(None)

    streamer = Streamer()
    output = generate(
        load(tmp_path, device), PROMPT[1:], streamer=streamer, eos_token_id=list(range(10, 30)), min_new_tokens=4
    )
    assert counts["replays"]
    assert streamer == [*output.sequences[0].tolist(), None]


def test_follows_adapters(device, counts, tmp_path):
    model = load(tmp_path, device)
    seen = [assert_agrees(model).logits[1]]

    def assert_changed():
        replays = counts["replays"]
        seen.append(assert_agrees(model).logits[1])
        assert counts["replays"] > replays
        assert error(seen[-1], seen[-2]) > 0.01

    def config(*targets):
        return peft.LoraConfig(target_modules=targets, init_lora_weights=False)

    model = peft.get_peft_model(model, config("q_proj", "up_proj")).eval()
    assert_changed()
    model.add_adapter("other", config("v_proj", "down_proj"))
    model.set_adapter("other")
    assert_changed()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 2
    assert_changed()
    with model.disable_adapter():
        assert_changed()
    model.merge_adapter()
    assert_changed()
    model.unmerge_adapter()
    model = model.unload()
    assert_changed()
    assert error(seen[-1], seen[0]) < 1e-3


def test_follows_new_weights_and_types(device, counts, tmp_path):
    model = load(tmp_path / "a", device)
    assert_agrees(model)
    model.load_state_dict(load(tmp_path / "b", device).state_dict())
    assert_agrees(model)
    model.model.norm.weight.data = model.model.norm.weight * -1
    assert_agrees(model)
    model.model.layers[0].self_attn.scaling *= 3
    assert_agrees(model)
    with torch.inference_mode():
        assert_agrees(model)
    assert_agrees(copy.deepcopy(model))
    assert counts["captures"] == 6


@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp", "model.layers.1.mlp.up_proj", "model.layers.0.self_attn.k_proj"]
)
def test_hooks_see_every_step(name, device, counts, tmp_path):
    model, calls = load(tmp_path, device), []
    generate(model)
    with model.get_submodule(name).register_forward_hook(lambda *_: calls.append(None)):
        generate(model)
    assert (len(calls), counts["replays"]) == (12, 11)
    assert len(generate(model, output_hidden_states=True).hidden_states) == 12
    generate(model)
    assert counts["replays"] == 22


@pytest.mark.parametrize("callback", ["logits_processor", "prefix_allowed_tokens_fn"])
def test_a_change_during_a_call_counts_from_the_next_step(callback, device, counts, tmp_path):
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load(tmp_path, device), config).eval()

    def switch(length):
        (model.enable_adapter_layers if length < 12 else model.disable_adapter_layers)()

    def process(tokens, scores):
        switch(tokens.shape[1])
        return scores

    def allow(row, tokens):
        switch(len(tokens))
        return list(range(model.config.vocab_size))

    def logits(**options):
        switch(0)
        given = [process] if callback == "logits_processor" else allow
        return torch.stack(generate(model, PROMPT[1:], **{callback: given}, **options).logits)

    assert error(logits(), logits(disable_compile=True)) < 1e-3
    assert counts["replays"] == 5


def test_a_change_during_a_call_is_not_kept(device, counts, tmp_path):
    model = load(tmp_path, device)

    def change(tokens, scores):
        if tokens.shape[1] == 12:
            model.model.norm.variance_epsilon += 1
        return scores

    before = model.model.norm.variance_epsilon
    generate(model, PROMPT[1:], max_new_tokens=35, logits_processor=[change])
    model.model.norm.variance_epsilon = before
    assert_agrees(model, torch.arange(3, 40)[None])


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama, "apply_rotary_pos_emb"),
        (modeling_llama.LlamaAttention, "forward"),
        (torch.nn.functional, "scaled_dot_product_attention"),
    ],
)
def test_patched_code_runs_at_every_step(owner, name, device, counts, tmp_path, monkeypatch):
    model, theirs, calls = load(tmp_path, device), getattr(owner, name), []
    generate(model)

    @functools.wraps(theirs)
    def patch(*arguments, **options):
        calls.append(None)
        return theirs(*arguments, **options)

    monkeypatch.setattr(owner, name, patch)
    generate(model)
    assert (len(calls), counts["replays"]) == (2 * 12, 11)


def test_a_window_that_only_the_cache_knows_of(device, counts, tmp_path):
    assert_agrees(load(tmp_path, device, sliding_window=9), PROMPT[1:])


def test_rope_that_changes_with_the_length(device, counts, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = load(tmp_path, device, rope_parameters=rope, max_position_embeddings=10)
    assert_agrees(model, do_sample=True)


def test_threads_share_a_model(device, counts, tmp_path):
    model, got = load(tmp_path, device), {}
    prompts = [PROMPT, PROMPT[1:], PROMPT + 1, PROMPT[:, 2:]]
    wanted = [generate(model, prompt, max_new_tokens=40).sequences for prompt in prompts]

    def run(index):
        got[index] = generate(model, prompts[index], max_new_tokens=40).sequences

    threads = [threading.Thread(target=run, args=[index]) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(got[index], wanted[index]) for index in range(4))


def test_a_graph_does_not_keep_its_model(cuda, tmp_path):
    def use(folder):
        model = load(folder, cuda)
        generate(model)
        return weakref.ref(model), weakref.ref(steps._kept[model].graph)

    use(tmp_path / "warm")
    gc.collect()
    before = torch.cuda.memory_allocated()
    references = use(tmp_path / "again")
    gc.collect()
    assert [one() for one in references] == [None, None]
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_long_context(dtype, cuda, tmp_path):
    model = load(tmp_path, cuda, options={"dtype": dtype})
    prompt = torch.randint(1, 96, (2, 1530))
    prompt[0, :700] = 0
    ours = generate(model, prompt)
    assert steps._kept[model].graph.span.start == 1536
    mask = (ours.sequences != 0).index_fill(1, torch.arange(1530, 1542, device=cuda), True)
    with torch.no_grad():
        plain = model(ours.sequences, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, 1529:-1]
    assert error(torch.stack(ours.logits, 1), plain) < max(1e-3, 4 * torch.finfo(dtype).eps)


def test_a_published_model(device, counts):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = nybble.from_pretrained(folder, device=device, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").input_ids
    assert "Paris" in tokenizer.decode(assert_agrees(model, prompt).sequences[0])
    replays = counts["replays"]
    chat = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    assert "Paris" in chat(question, do_sample=False, max_new_tokens=12)[0]["generated_text"][-1]["content"]
    assert counts["replays"] > replays > 0


@pytest.mark.parametrize("kind", CAUSAL if os.environ.get("NYBBLE_ALL_ARCHITECTURES") else SAMPLE.split())
def test_architectures(kind, device, counts, tmp_path, record_property):
    try:
        tiny = tiny_architecture(kind)
        for window in ("sliding_window", "attention_chunk_size"):
            if getattr(tiny.config.get_text_config(), window, None):
                setattr(tiny.config.get_text_config(), window, 10)
        tiny.save_pretrained(tmp_path)
        model = nybble.from_pretrained(tmp_path, device=device)
        join_layers(model)
        generate(model, disable_compile=True)
    except Exception as problem:
        if kind in SAMPLE.split():
            raise
        pytest.skip(f"a tiny one does not generate: {problem!r:.100}")
    assert_agrees(model, prefix_allowed_tokens_fn=lambda row, tokens: [len(tokens) + row])  # random logits may tie
    record_property("replays", counts["replays"])
    assert counts["replays"] or kind not in SAMPLE.split()
