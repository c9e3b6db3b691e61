"""vLLM's own loader builds tiny models, whose MLPs are compared with transformers'. They need no engine."""

import pytest
import torch
from checkpoints import AWQ, COMPRESSED, GPTQ, MODELOPT, MXFP4, NVFP4, OF_EXPERTS, Fp8, write_model
from model_files import mxfp4
from support import error
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsLinearMethod
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.models.qwen3 import Qwen3MLP
from vllm.platforms import current_platform

pytestmark = pytest.mark.usefixtures("worker")

DEVICE = torch.device(current_platform.device_type)
TOLERANCE = 8e-3  # bf16 rounds the hidden values, each expert's result and the sum


class Loaded:
    def __init__(self, folder, expert_parallel=False, **options):
        arguments = EngineArgs(str(folder), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, **options)
        self.config = arguments.create_engine_config()
        self.config.parallel_config.enable_expert_parallel = expert_parallel
        self.loader = get_model_loader(self.config.load_config)
        with set_current_vllm_config(self.config):
            self.model = self.loader.load_model(self.config, self.config.model_config)
        self.batch = None if self.config.model_config.using_transformers_backend() else slice(None)
        self.mlp = self.model.model.layers[0].mlp

    def __call__(self, x):
        with set_current_vllm_config(self.config), set_forward_context(None, self.config, num_tokens=len(x)):
            return self.mlp(x.to(DEVICE)[self.batch]).view(x.shape).cpu().double()

    def reload(self, folder):
        self.config.model_config.model = str(folder)
        with set_current_vllm_config(self.config):
            start_reload(self.model)
            self.model.load_weights(self.loader.get_all_weights(self.config.model_config, self.model))
            finish_reload(self.model, self.config.model_config, DEVICE)


@pytest.fixture(autouse=True)
def without_an_engine(monkeypatch):
    # It would change transformers' classes, which also make the references.
    monkeypatch.setattr(
        "vllm.model_executor.models.transformers.base.support_torch_compile", lambda **_: lambda cls: cls
    )
    monkeypatch.setattr(parallel_state, "_EP", parallel_state.get_tp_group())
    with torch.no_grad():
        yield


def tokens(count):
    return torch.randn(count, 256).bfloat16()


def wanted(reference, x):
    y = reference.model.layers[0].mlp(x.float()[None])
    return (y[0] if isinstance(y, tuple) else y)[0]


def typical_error(got, reference, x):
    """The median over tokens, since a near tie may route one of them otherwise in bf16."""
    return torch.tensor([error(*rows) for rows in zip(got, wanted(reference, x), strict=True)]).median()


@pytest.mark.parametrize(
    ("kind", "layout"),
    [*(("qwen3_moe", layout) for layout in OF_EXPERTS), ("qwen2_moe", AWQ), ("gpt_oss", mxfp4)],
    ids=lambda part: getattr(part, "__name__", str(part)),
)
def test_takes_experts(kind, layout, tmp_path, log):
    folder, reference = write_model(kind, layout, tmp_path)
    model = Loaded(folder)
    assert "mlp.experts, of 4 experts" in " ".join(log())
    for x in (tokens(3), tokens(70)):
        assert typical_error(model(x), reference, x) < TOLERANCE


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tensor_parallel", "expert_parallel"])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [*(("qwen2_moe", layout) for layout in (GPTQ, AWQ, COMPRESSED, NVFP4, MODELOPT, MXFP4)), ("gpt_oss", mxfp4)],
    ids=lambda part: getattr(part, "__name__", str(part)),
)
def test_the_ranks_parts_add_up(kind, layout, expert_parallel, tmp_path, ranks, log):
    """Shards of 192 cut groups of 128, and those of 144 cut gpt-oss's groups of 32."""
    sizes = {"moe_intermediate_size": 384, "shared_expert_intermediate_size": 384} if kind == "qwen2_moe" else {}
    (folder, reference), x = write_model(kind, layout, tmp_path, **sizes), tokens(21)
    total = sum(Loaded(folder, expert_parallel)(x) for _ in ranks(2))
    assert f"mlp.experts, of {2 if expert_parallel else 4} experts" in " ".join(log())
    assert typical_error(total, reference, x) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("llama", COMPRESSED), ("gemma2", MXFP4), *(("qwen3", one) for one in (GPTQ, AWQ, NVFP4, MODELOPT, Fp8("block")))],
    ids=str,
)
def test_the_first_product_takes_the_activation(kind, layout, tmp_path):
    (folder, reference), x = write_model(kind, layout, tmp_path, pad_token_id=0), tokens(5)
    model = Loaded(folder)
    assert torch.nn.Identity in map(type, model.mlp.modules())
    assert error(model(x), wanted(reference, x)) < TOLERANCE


def test_the_activation_stays_where_the_mlp_does_more_with_the_sums(tmp_path, monkeypatch):
    monkeypatch.setattr(Qwen3MLP, "forward", lambda mlp, x: mlp.down_proj(mlp.act_fn(2 * mlp.gate_up_proj(x)[0]))[0])
    (folder, reference), x = write_model("qwen3", COMPRESSED, tmp_path), tokens(5)
    assert error(Loaded(folder)(x), wanted(reference, 2 * x)) < TOLERANCE


def test_the_activation_stays_where_the_layers_method_may_change_the_sums(tmp_path, monkeypatch):
    class Doubling(CompressedTensorsLinearMethod):
        def apply(self, layer, x, bias=None):
            return super().apply(layer, x, bias) * (2 if "gate_up" in layer.prefix else 1)

    def process(method, layer):
        method.__class__ = Doubling
        layer.scheme.process_weights_after_loading(layer)

    monkeypatch.setattr(CompressedTensorsLinearMethod, "process_weights_after_loading", process)
    (folder, reference), x = write_model("qwen3", COMPRESSED, tmp_path), tokens(5)
    assert error(Loaded(folder)(x), wanted(reference, 2 * x)) < TOLERANCE


def test_padding_reaches_no_ranks_experts(tmp_path, ranks):
    folder, _ = write_model("qwen3_moe", COMPRESSED, tmp_path)
    ids, weights = torch.full((3, 2), -1, dtype=torch.int32, device=DEVICE), torch.ones(3, 2, device=DEVICE)
    for _ in ranks(2):
        experts = Loaded(folder, expert_parallel=True).mlp.experts.routed_experts
        assert not experts.forward_modular(tokens(3).to(DEVICE), weights, ids).any()


def test_the_activation_stays_for_lora(tmp_path):
    folder, _ = write_model("llama", COMPRESSED, tmp_path)
    assert SiluAndMul in map(type, Loaded(folder, enable_lora=True).mlp.modules())


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *(("qwen2_moe", layout) for layout in (GPTQ, AWQ, COMPRESSED, NVFP4, MODELOPT, MXFP4)),
        ("gpt_oss", mxfp4),
        ("llama", Fp8("tensor")),
    ],
    ids=lambda part: getattr(part, "__name__", str(part)),
)
def test_reloads_other_weights_to_the_same_addresses(kind, layout, mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model, x = Loaded(write_model(kind, layout, tmp_path / "first")[0]), tokens(9)
    blobs = {name: one.data_ptr() for name, one in model.mlp.named_parameters() if one.dtype == torch.uint8}
    for name in ("second", "third"):
        folder, reference = write_model(kind, layout, tmp_path / name)
        model.reload(folder)
        assert typical_error(model(x), reference, x) < TOLERANCE
    assert blobs
    assert blobs == {name: model.mlp.get_parameter(name).data_ptr() for name in blobs}


@pytest.mark.parametrize("layout", [GPTQ, AWQ, MODELOPT], ids=str)
def test_keeps_one_copy_of_the_weights(layout, tmp_path):
    folder, reference = write_model("qwen2_moe", layout, tmp_path)
    storages = {one.untyped_storage().data_ptr(): one.untyped_storage() for one in Loaded(folder).mlp.parameters()}
    weights = sum(one.numel() for one in reference.model.layers[0].mlp.parameters())
    assert sum(storage.nbytes() for storage in storages.values()) < 0.66 * weights


def test_serves_the_head_that_vllm_quantizes(tmp_path, log):
    (folder, reference), x = write_model("llama", COMPRESSED, tmp_path), tokens(5)
    model = Loaded(folder, quantization_config={"targets": {"lm_head": {"weight": "int4_per_group_32_asym"}}}).model
    assert "nybble takes lm_head, of 128 outputs and 256 inputs" in log()
    assert 0.05 < error(model.compute_logits(x.to(DEVICE)), reference.lm_head(x.float())) < 0.1  # what 4 bits cost


def test_leaves_experts_with_lora_to_vllm_and_says_so_once(tmp_path, log, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.model_loader.base_loader.process_weights_after_loading", lambda *_: None)
    model = Loaded(write_model("qwen3_moe", COMPRESSED, tmp_path)[0], enable_lora=True)
    assert type(model.mlp.experts.routed_experts.quant_method).__module__.startswith("vllm.")
    assert log() == ["nybble leaves experts to other kernels: they have LoRA adapters"]
