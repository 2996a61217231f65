import gc
import weakref

from torch import nn
from toy_torch import X, train


class Remembering(nn.Linear):
    def forward(self, x):
        self.scores = super().forward(x)
        return self.scores


weights = []
for fold in range(4):
    model = Remembering(8, 3)
    weights.append(weakref.ref(model.weight))
    train(model, lambda step, x, y: model(x).mean(), 2)
    model(X).argmax(1)
gc.collect()
print([weight() is not None for weight in weights])
