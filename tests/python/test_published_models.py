"""Real models, through `pipeline`."""

import shutil
import subprocess
import sys
import wave

import huggingface_hub
import peft
import pytest
import torch
import transformers
from support import error
from twins import count, dequantized, logits

import nybble


def download(name):
    try:
        return huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"], ignore_patterns="*/*"
        )
    except OSError as problem:
        pytest.skip(f"the model cannot be downloaded: {problem}")


def test_a_real_model_writes_sense(tmp_path):
    original = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    subprocess.run(
        [sys.executable, "-m", "nybble", "quantize", original, "--output", tmp_path / "4bit"],
        check=True,
    )
    model = nybble.from_pretrained(tmp_path / "4bit", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "4bit")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").to(model.device)
    answer = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(answer[0])
    dense = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    assert error(logits(model, answer), logits(dequantized(model, dense), answer)) < 1e-3


def test_lora_lowers_a_real_models_loss_as_it_does_the_dequantized_ones():
    original = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    packed = nybble.from_pretrained(original, dtype=torch.float32)
    dense = dequantized(packed, transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32))
    text = "A nybble is four bits, and two of them make a byte."
    tokens = transformers.AutoTokenizer.from_pretrained(original)(text, return_tensors="pt").input_ids
    losses = [[], []]
    for own, base in zip(losses, (packed, dense), strict=True):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 2e-3)
        for _ in range(5):
            optimizer.zero_grad()
            loss = model(tokens.to(base.device), labels=tokens.to(base.device)).loss
            loss.backward()
            optimizer.step()
            own.append(loss.item())
    assert losses[0][-1] < 0.8 * losses[0][0]
    assert error(*losses) < 5e-3


def through_pipeline(task, name):
    download(name)
    pipeline = transformers.pipeline(task, name, model_kwargs={"quantization_config": nybble.NybbleConfig()})
    assert count(pipeline.model) >= 48
    return pipeline


def test_a_chat_model():
    chat = through_pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
    answer = chat([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=12, do_sample=False)
    assert "Paris" in answer[0]["generated_text"][-1]["content"]


def test_a_model_with_its_inputs_first():
    write = through_pipeline("text-generation", "openai-community/gpt2")
    text = write("Monday, Tuesday, Wednesday,", max_new_tokens=3, do_sample=False, return_full_text=False)
    assert text[0]["generated_text"].startswith(" Thursday")


def test_an_encoder_and_a_decoder():
    download(name := "google/flan-t5-small")
    model, tokenizer = nybble.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt").to(model.device)
    assert "Das Haus ist" in tokenizer.decode(model.generate(**prompt, max_new_tokens=10)[0])


def test_speech(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    listen = through_pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    subprocess.run(["espeak-ng", "-s", "130", "-w", tmp_path / "said.wav", "How are you doing today?"], check=True)
    with wave.open(str(tmp_path / "said.wav")) as file:
        sound = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
        sound = torch.nn.functional.interpolate(
            sound[None, None], scale_factor=16000 / file.getframerate(), mode="linear"
        )
    assert "are you doing today" in listen(sound[0, 0].numpy(), generate_kwargs={"language": "en"})["text"]
