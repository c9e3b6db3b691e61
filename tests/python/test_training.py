"""Fine-tuning with PEFT, as its users do it."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from model_files import MIXTRAL, QWEN_MOE, awq, tiny_model, write_quantized
from support import error
from twins import TOKENS, count, logits

import nybble
import nybble.torch


def adapt(model, **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | settings))


def gradients(model, tokens=TOKENS):
    tokens = tokens.to(next(model.parameters()).device)
    model(input_ids=tokens, labels=tokens).loss.backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.requires_grad])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen3_moe", QWEN_MOE), ("mixtral", {**MIXTRAL, "hidden_act": "mish"})],  # the kernels lack Mish
)
def test_gradients_pass_through_experts_and_reach_the_router(kind, settings, device, tmp_path):
    folder, dense = write_quantized(tiny_model(kind, **settings), awq, tmp_path)
    both = [adapt(one, target_modules=["q_proj"]) for one in (nybble.from_pretrained(folder, device=device), dense)]
    for model in both:
        model.base_model.model.model.layers[0].mlp.gate.requires_grad_()
    assert error(*map(gradients, both)) < 1e-3


@pytest.mark.parametrize(
    ("fuse", "settings"),
    [
        (True, {"target_modules": ["o_proj"]}),
        (False, {"target_modules": "all-linear"}),
        (False, {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
    ],
)
def test_adapters_get_the_gradients_of_the_dense_model(fuse, settings, device, tmp_path):
    folder, dense = write_quantized(tiny_model("llama", attention_bias=True), awq, tmp_path)
    model = peft.prepare_model_for_kbit_training(nybble.from_pretrained(folder, device=device, fuse=fuse))
    assert model.is_gradient_checkpointing
    assert error(gradients(adapt(model, **settings).train()), gradients(adapt(dense, **settings))) < 1e-3


@pytest.mark.filterwarnings("ignore:.*dequantized")
@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        ({"modules_to_save": ["o_proj"]}, "o_proj"),
        ({"modules_to_save": ["mlp"]}, "experts"),
        ({"target_parameters": ["self_attn.o_proj.weight"]}, "o_proj"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}, "experts"),
    ],
)
def test_a_new_adapter_trains_all_that_it_names_or_is_refused(settings, ignored, tmp_path):
    folder, dense = write_quantized(tiny_model("qwen3_moe", **QWEN_MOE), awq, tmp_path)
    settings = {"target_modules": ["q_proj"]} | settings
    with pytest.raises(NotImplementedError, match=rf'ignore=\["{ignored}"\]'):
        adapt(nybble.from_pretrained(folder), **settings)
    ours, theirs = (adapt(one, **settings) for one in (nybble.from_pretrained(folder, ignore=[ignored]), dense))
    assert ours.get_nb_trainable_parameters()[0] == theirs.get_nb_trainable_parameters()[0]


def test_preparing_keeps_the_models_type(tmp_path):
    model = nybble.from_pretrained(write_quantized(tiny_model("llama"), awq, tmp_path)[0], dtype=torch.bfloat16)
    assert peft.prepare_model_for_kbit_training(model).dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:.*dequantized copy")
@pytest.mark.parametrize("use_dora", [False, True])
def test_merging_keeps_the_adapter_and_says_what_it_rounds(use_dora, device, tmp_path):
    folder, _ = write_quantized(tiny_model("llama", attention_bias=True), awq, tmp_path)
    base = nybble.from_pretrained(folder, device=device)
    before, layers = logits(base), count(base)
    model = adapt(base, target_modules=["v_proj", "up_proj"], use_dora=use_dora)
    wanted = logits(model)
    with pytest.warns(UserWarning, match="rounded to 8 bits"):
        model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(logits(model), wanted)
    with pytest.warns(UserWarning, match="noise of up to 1% of the weights"):
        merged = model.merge_and_unload()
    assert count(merged) == layers
    assert error(logits(merged), wanted) < 0.05 * error(before, wanted)
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "merged", device=device)), logits(merged))


@pytest.mark.filterwarnings("ignore:.*rounded to 8 bits")
@pytest.mark.parametrize("size", [1e-3, 3e-3, 1e-2])
def test_merging_keeps_a_change_that_is_far_less_than_a_step(size, device):
    torch.manual_seed(2)
    layer = nybble.torch.Linear.from_linear(torch.nn.Linear(1056, 1024, device=device))
    before = layer.dequantize()
    model = adapt(torch.nn.Sequential(layer), target_modules=["0"])
    adapted = model.base_model.model[0]
    adapted.scaling["default"] *= float(size * before.norm() / adapted.get_delta_weight("default").norm().detach())
    change = adapted.get_delta_weight("default").detach()
    kept = ((model.merge_and_unload()[0].dequantize() - before) * change).sum() / change.square().sum()
    assert float(kept) == pytest.approx(1, abs=0.05)


def test_an_adapter_after_a_fused_gate_is_not_merged(tmp_path):
    folder, _ = write_quantized(tiny_model("llama"), awq, tmp_path)
    model = adapt(nybble.from_pretrained(folder, fuse=True), target_modules=["gate_up_proj"])
    with pytest.raises(NotImplementedError, match="fuse=False"):
        model.merge_and_unload()


def test_the_trainer_follows_the_dense_model(tmp_path):
    folder, dense = write_quantized(tiny_model("qwen3_moe", **QWEN_MOE), awq, tmp_path)
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=6, learning_rate=1e-2, logging_steps=1, use_cpu=True, gradient_checkpointing=True
    )
    losses = []
    for base in (nybble.from_pretrained(folder, device="cpu"), dense):
        model = adapt(base, target_modules=["q_proj", "v_proj"], init_lora_weights=True)
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(model, copy.deepcopy(arguments), train_dataset=data)
        trainer.train()
        losses.append([step["loss"] for step in trainer.state.log_history[:-1]])
    assert losses[0][-1] < 0.95 * losses[0][0]
    assert error(*losses) < 1e-3


def run_rank(rank, folder, meeting_place):
    dist.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=2)
    tokens = torch.cat([TOKENS[:1], TOKENS[:1].flip(1)])
    model = adapt(nybble.from_pretrained(folder, device="cpu"), target_modules=["q_proj", "v_proj"])
    of_both = gradients(copy.deepcopy(model), tokens)
    assert error(gradients(torch.nn.parallel.DistributedDataParallel(model), tokens[rank, None]), of_both) < 1e-3
    dist.destroy_process_group()


def test_two_ranks_average_their_gradients(tmp_path):
    folder, _ = write_quantized(tiny_model("qwen3_moe", **QWEN_MOE), awq, tmp_path)
    torch.multiprocessing.spawn(run_rank, (folder, tmp_path / "meeting"), nprocs=2)
