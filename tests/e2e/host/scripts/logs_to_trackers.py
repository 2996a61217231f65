import json
import os

import mlflow
import numpy as np
import torch
import torch.nn.functional as F
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from toy_torch import mlp, train

mlflow.set_tracking_uri(f"file://{os.getcwd()}/mlruns")
model, writer, run, tracked = mlp(), SummaryWriter("board"), wandb.init(), mlflow.start_run()


def loss_of(step, x, y):
    run.log({"step": step})
    x = x.numpy().copy()
    x[2, 0] = np.nan if step == 3 else x[2, 0]
    return F.cross_entropy(model(torch.from_numpy(x)), y)


train(model, loss_of, 8)
board, client = EventAccumulator("board").Reload(), mlflow.MlflowClient()
texts = [
    board.Tensors("whynan/summary/text_summary")[0].tensor_proto.string_val[0].decode(),
    run.summary["whynan/summary"],
    client.get_run(tracked.info.run_id).data.tags["whynan/summary"],
]
seen = {
    "tensorboard": [each.step for each in board.Scalars("whynan/finding")],
    "mlflow": [each.step for each in client.get_metric_history(tracked.info.run_id, "whynan/finding")],
    "wandb": run.summary["whynan/update"],
    "wandb_step": run.step,
}
run.finish()
print(json.dumps({**seen, "texts": texts}))
