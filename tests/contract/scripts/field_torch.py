import copy

import torch
from field_task import DECAY, FIRST, RATE, X, Y, loss_of

model = torch.nn.ParameterList(torch.nn.Parameter(torch.tensor(each)) for each in FIRST)
average, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), RATE)
for step in range(6):
    loss = loss_of(torch, model, torch.tensor(X[step]), torch.tensor(Y[step]))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for kept, weight in zip(average, model):
            kept.copy_(DECAY * kept + 0.1 * weight)
    if step % 2:
        torch.save(average.state_dict(), "average")
        print("saved")
