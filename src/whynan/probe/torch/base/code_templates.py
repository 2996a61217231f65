"""How PyTorch spells the parts of a fix."""

from __future__ import annotations

from ...core.replay.templates import CodeTemplates


def templates(device_type: str = "cpu") -> CodeTemplates:
    no_autocast = f'with torch.autocast("{device_type}", enabled=False): ...'
    return CodeTemplates(
        at_least="{x}.clamp(min={low})",
        at_most="{x}.clamp(max={high})",
        between="{x}.clamp({low}, {high})",
        ridge="({x} + 1e-4 * torch.diag(torch.linspace(1, 2, {x}.shape[-1])).to({x}))",
        finite_mask="x.masked_fill(mask, -1e9)  # -1e4 in float16",
        fill_missing="x = torch.nan_to_num(x, 0.0, 0.0, 0.0)",
        on_cpu="{op}(x.cpu()).to(x.device)  # with that layer's weights on the CPU too",
        part_in={
            "float32": f"x.float()  # each operand, and under autocast: {no_autocast}",
            "float64": "x.double()  # each operand",
        },
        all_in={
            "bfloat16": f'torch.autocast("{device_type}", dtype=torch.bfloat16)  # or model.to(torch.bfloat16)',
            "float32": "model.float()  # and no autocast",
            "float64": "model.double()  # and no autocast",
        },
        promotes=True,
        modules={"torch": "torch", "F": "torch.nn.functional"},
        stable={
            "softplus": "F.softplus",
            "log_sigmoid": "F.logsigmoid",
            "log_softmax": "torch.log_softmax",
            "logsumexp": "torch.logsumexp",
        },
        zero_as_infinity="{x}.masked_fill({x} == 0, torch.inf)",
        cast={"float32": "{x}.float()"},
    )
