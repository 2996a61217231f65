import math

from toy_torch import batch, mlp

model = mlp()
for step in range(6):
    loss = (model(batch(step)[0]).abs() - 9 * (step == 2)).log().mean()  # guilty
    assert math.isfinite(loss.item())
    (loss / 4).backward()
