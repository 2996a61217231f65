import megengine.functional as F
from megengine import amp
from megengine.autodiff import GradManager
from megengine.optimizer import SGD
from toy_megengine import batch, mlp

model = mlp()
gm, optimizer = GradManager().attach(model.parameters()), SGD(model.parameters(), 1e-9)
scaler = amp.GradScaler()
for step in range(8):
    with gm, amp.autocast():
        out = model(batch(step)[0]) * (300 if step == 4 else 1)
        scores = F.matmul(out, out, transpose_b=True)  # guilty
        scaler.backward(gm, scores.mean() / 1000)
    optimizer.step().clear_grad()
