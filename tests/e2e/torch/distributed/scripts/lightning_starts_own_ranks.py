import lightning
import torch
from toy_torch import X, mlp


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, step):
        return (self.net(batch).abs() - 9 * ((self.global_rank, step) == (1, 2))).log().mean()  # guilty

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(Task(), torch.utils.data.DataLoader(X, 8))
