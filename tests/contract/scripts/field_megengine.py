import megengine as mge
import megengine.functional as F
from field_task import DECAY, FIRST, RATE, X, Y, loss_of
from megengine.autodiff import GradManager
from megengine.optimizer import Adam

weights, average = [mge.Parameter(each) for each in FIRST], FIRST
optimizer, manager = Adam(weights, RATE), GradManager().attach(weights)
for step in range(6):
    with manager:
        manager.backward(loss_of(F, weights, mge.tensor(X[step]), mge.tensor(Y[step])))
    optimizer.step().clear_grad()
    average = [DECAY * kept + 0.1 * weight.numpy() for kept, weight in zip(average, weights)]
    if step % 2:
        mge.save(average, "average")
        print("saved")
