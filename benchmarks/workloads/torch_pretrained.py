"""Fine-tunes a pretrained model, which is downloaded on first use. The way "faulty" plants a fault at step 2.

On CUDA the batch is larger and runs in bfloat16, and the weights are random, so that no network is needed.
"""

import sys
import time

import timing
import torch
import transformers

ON_CUDA = timing.DEVICE == "cuda"


def load(kind, name, **settings):
    return kind(kind.config_class(**settings)) if ON_CUDA else kind.from_pretrained(name)


torch.manual_seed(0)
with torch.device(timing.DEVICE):
    if sys.argv[2] == "gpt2":
        model = load(transformers.GPT2LMHeadModel, "openai-community/gpt2")
        tokens = torch.randint(50000, (16, 1024) if ON_CUDA else (2, 128))
        batch, victim = {"input_ids": tokens, "labels": tokens}, model.transformer.h[9].mlp
    else:
        model = load(transformers.ResNetForImageClassification, "microsoft/resnet-50", num_labels=1000)
        size = 256 if ON_CUDA else 8
        batch = {"pixel_values": torch.randn(size, 3, 224, 224), "labels": torch.randint(1000, (size,))}
        victim = model.resnet.encoder.stages[2].layers[1].layer[2]
optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)


def step():
    with torch.autocast(timing.DEVICE, torch.bfloat16, enabled=ON_CUDA):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


if timing.WAY == "faulty":
    step(), step()
    if sys.argv[3] == "forward":
        victim.register_forward_hook(lambda module, inputs, output: output.sqrt().clone())
    else:
        victim.register_forward_hook(lambda module, inputs, output: (output * (output > 0)).sqrt().clone())
    print(time.time(), timing.peak(), flush=True)
    step()
    print(timing.peak())
else:
    timing.run(step)
