import torch
import torch.nn.functional as F
from toy_torch import X, mlp

seen = []


class Noting(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        seen.append(func.__name__)
        return func(*args, **kwargs or {})


class Marked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        seen.append(func in (F.softmin, torch.Tensor.__len__, torch.Tensor.backward))
        return super().__torch_function__(func, types, args, kwargs)


model = mlp()
marked = model(X).sum(1).as_subclass(Marked)
print(type(F.softmin(marked, 0)).__name__, len(marked), seen.count(True))
marked.sum().backward()
print(seen.count(True))
loss = model(X)
with Noting():
    F.softmin(loss, 0).sum().backward()
print([name for name in seen if isinstance(name, str)])
