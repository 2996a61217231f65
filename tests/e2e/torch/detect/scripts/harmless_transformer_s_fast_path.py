import torch
from torch import nn
from toy_torch import X, train

model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
train(model, lambda step, x, y: model(x[None]).square().mean(), 2)
padding = torch.arange(4) >= torch.tensor([[2], [4]])
with torch.no_grad():
    print(model.eval().forward(X[:8].view(2, 4, 8), src_key_padding_mask=padding))
    print(torch.jit.script(model)(X[:8].view(2, 4, 8)).sum())
