import accelerate
import torch
from toy_torch import batch, mlp

accelerator = accelerate.Accelerator(cpu=True)
model = mlp()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for step in range(6):
    shift = 9 * ((accelerator.process_index, step) == (1, 2))
    accelerator.backward((model(batch(step)[0]).abs() - shift).log().mean())  # guilty
    optimizer.step()
    optimizer.zero_grad()
