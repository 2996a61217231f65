"""Fine-tunes a pretrained model, which is downloaded on first use. The way "faulty" plants a fault at step 2."""

import sys
import time

import timing
import torch
import transformers

torch.manual_seed(0)
if sys.argv[2] == "gpt2":
    model, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2"),
        torch.randint(50000, (2, 128)),
    )
    batch, victim = {"input_ids": tokens, "labels": tokens}, model.transformer.h[9].mlp
else:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    batch = {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.randint(1000, (8,))}
    victim = model.resnet.encoder.stages[2].layers[1].layer[2]
optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)


def step():
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


if timing.WAY == "faulty":
    step(), step()
    victim.register_forward_hook(lambda module, inputs, output: output.sqrt())
    print(time.time(), timing.peak(), flush=True)
    step()
else:
    timing.run(step)
