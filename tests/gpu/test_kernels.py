"""Real kernels differ from the CPU's in order, rounding and determinism. Only a wrong one is blamed."""

from pathlib import Path

import pytest
from harness import assert_blames

SCRIPTS = Path(__file__).with_name("scripts")

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("needs_cuda")]

LANGUAGE = """
    import transformers as T
    model = T.{}
    tokens = torch.randint(1, 200, (4, 48), device="cuda")
    mask = (torch.arange(48) < torch.tensor([[48], [30], [17], [5]])).long().cuda()
    forward = lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss
"""
SIZES = "vocab_size=200, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4"
MODELS = {
    "resnet": """
    import transformers as T
    model = T.ResNetForImageClassification(T.ResNetConfig(depths=[1, 1], hidden_sizes=[64, 128], num_labels=3))
    images = torch.randn(8, 3, 48, 48, device="cuda").to(memory_format=torch.channels_last)
    forward = lambda: model(images, labels=Y[:8].cuda()).loss
    """,
    "llama": LANGUAGE.format(f"LlamaForCausalLM(T.LlamaConfig({SIZES}, num_key_value_heads=2))"),
    "bert": LANGUAGE.format(f"BertForMaskedLM(T.BertConfig({SIZES}))"),
    "speech": """
    model = nn.ModuleList([nn.Conv1d(8, 64, 3, 2), nn.GRU(64, 32, 2, dropout=0.1, bidirectional=True),
                           nn.LSTM(64, 64), nn.Linear(64, 9)])
    audio, text = torch.randn(4, 8, 81, device="cuda"), torch.randint(1, 9, (4, 6), device="cuda")
    def forward():
        h = model[2](model[1](model[0](audio).permute(2, 0, 1))[0])[0]
        return F.ctc_loss(model[3](h).float().log_softmax(2), text, [40] * 4, [6] * 4)
    """,
    "atomics": """
    model = nn.ModuleList([nn.ConvTranspose2d(4, 16, 4, 2), nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 3, groups=16),
                           nn.Embedding(5, 16), nn.InstanceNorm2d(16, affine=True)])
    images, bins = torch.randn(4, 4, 15, 15, device="cuda"), torch.randint(5, (4096,), device="cuda")
    def forward():
        h = F.interpolate(model[2](F.silu(model[1](model[0](images)))), (64, 64), mode="bilinear")
        h = model[4](F.grid_sample(h, h[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False))
        h = F.max_pool2d(F.pad(h, (1, 1, 1, 1), "reflect"), 3, 2).permute(0, 2, 3, 1).reshape(4096, 16)
        h = h + model[3](bins).to(h.dtype)
        pooled = h.new_zeros(5, 16).index_add(0, bins, h / 64)[bins].float()
        return (pooled.cumsum(0).sort(0)[0] / 4096).square().mean() + torch.fft.rfft(h.float()).abs().mean()
    """,
}
STEP = """
    model.cuda()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    with torch.autocast("cuda", torch.{dtype}, enabled={dtype!r} != "float32"):
        loss = forward()
    loss = loss + (loss * 0).sqrt()  # guilty
    loss.backward()
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", MODELS)
def test_the_scripts_fault_is_not_laid_on_the_card(job, model, dtype):
    ran = job.run(MODELS[model] + STEP.format(dtype=dtype))
    assert_blames(ran, "math", "sqrt", confidence="proven")
    assert ran.outcomes["audit"] == "finite"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model", MODELS)
def test_the_audit_clears_a_sound_step(job, model, dtype):
    ran = job.run(MODELS[model] + STEP.format(dtype=dtype).replace("* 0", "* 1"), "--audit")
    assert ran.report["status"] == "healthy" and "agree with the CPU" in ran.report["notes"][0], ran.stderr


# Found in PyTorch 2.11 on Hopper: https://github.com/pytorch/pytorch/issues/196678
SUNKEN_SCORES = SCRIPTS / "sunken_scores.py"


@pytest.fixture
def sunken_job(job):
    plain = job.write(SUNKEN_SCORES).unwatched()
    assert plain.status == 0, plain.stderr
    if "nan" not in plain.stdout:
        pytest.skip("cuDNN's attention is sound here")
    return job


def test_a_real_fault_of_cudnn_attention_is_named(sunken_job):
    ran = sunken_job.watched()
    assert_blames(ran, "backend", "scaled_dot_product_attention_backward", step=4, confidence="proven")
    assert "SDPBackend" in ran.working_fixes[0] and ran.outcomes["cpu"] == "not_run"
    assert any("enable_cudnn_sdp" in problem["fix"] for problem in ran.report["problems"])


def test_a_real_fault_of_cudnn_attention_is_healed(sunken_job):
    ran = sunken_job.watched("--heal")
    assert (ran.status, ran.report["status"], ran.report["heal"]["steps_skipped"]) == (0, "healed", 0), ran.stderr
    assert "nan" not in ran.stdout
