"""The same fault, and the same verdict, however the training loop is written."""

import textwrap

import pytest
from harness import assert_blames, assert_untouched

# From its `bad_from`th call on, the derivative of the root is taken at 0.
MODEL = """
class Net(nn.Module):
    def __init__(self, bad_from=BAD_FROM):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
        self.register_buffer("calls", torch.zeros(()))
        self.bad_from = bad_from
    def forward(self, x):
        self.calls += 1
        out = self.body(x)
        return out + (out.square() * (self.calls < self.bad_from)).sqrt()  # guilty
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
def loss_at(step, net=None):
    x, y = batch(step)
    return F.cross_entropy((model if net is None else net)(x), y)
def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(repr(loss.item()))
"""

STYLES = {
    "accumulation": """
        for step in range(9):
            (loss_at(step) / 3).backward()
            if step % 3 == 2:
                print(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
                optimizer.step()
                optimizer.zero_grad()
    """,
    "manual update": """
        del optimizer
        for step in range(6):
            loss = loss_at(step)
            for p, g in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
                p.data.sub_(0.05 * g)
            print(loss.item())
    """,
    "closure": """
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)
        def closure():
            optimizer.zero_grad()
            loss = loss_at(0)
            loss.backward()
            return loss
        for step in range(4):
            print(optimizer.step(closure).item())
    """,
    "scaler": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        Net.forward = torch.autocast("cpu", dtype=torch.bfloat16)(Net.forward)
        for step in range(8):
            optimizer.zero_grad()
            scaler.scale(loss_at(step).float()).backward()
            scaler.step(optimizer)
            scaler.update()
            print(scaler.get_scale(), model.body[0].weight.sum().item())
    """,
    "two optimizers": """
        head = nn.Linear(3, 3)
        head_optimizer = torch.optim.Adam(head.parameters())
        for step in range(6):
            x, y = batch(step)
            out = model(x)
            head_optimizer.zero_grad()
            F.cross_entropy(head(out.detach()), y).backward()
            head_optimizer.step()
            update(F.cross_entropy(head(out), y))
    """,
    "reentrant checkpoint": """
        from torch.utils.checkpoint import checkpoint
        for step in range(6):
            x, y = batch(step)
            update(F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=True), y))
    """,
    "inner checkpoint": """
        from torch.utils.checkpoint import checkpoint
        class Outer(nn.ModuleList):
            def forward(self, x):
                return checkpoint(self[0], x, use_reentrant=False)
        outer = Outer([model])
        for step in range(6):
            update(loss_at(step, outer))
    """,
    "custom function": """
        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.view_as(x)
            @staticmethod
            def backward(ctx, grad):
                return -0.5 * grad
        for step in range(6):
            update(loss_at(step, lambda x: Reverse.apply(model(x))))
    """,
    "compiled module": """
        compiled = torch.compile(model, backend="aot_eager")
        for step in range(6):
            update(loss_at(step, compiled))
    """,
    "compiled function": """
        compiled = torch.compile(backend="aot_eager")(lambda x: model(x) * 2)
        for step in range(6):
            update(loss_at(step, compiled))
    """,
    "compiled step": """
        @torch.compile(backend="aot_eager")
        def whole_step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss
        for step in range(6):
            print(whole_step(*batch(step)).item())
    """,
    "forward called directly": """
        for step in range(6):
            update(loss_at(step, model.forward))
    """,
    "loss left on an attribute": """
        class Router(nn.ModuleList):
            def forward(self, x):
                self.penalty = self[0](x).square().mean()
                return self[1](x)
        router = Router([model, mlp()])
        for step in range(6):
            update(loss_at(step, router) + router.penalty)
    """,
    "features taken by a hook": """
        outer, features = nn.Sequential(model, nn.Tanh()), {}
        model.register_forward_hook(lambda module, inputs, out: features.update(last=out))
        for step in range(6):
            outer(batch(step)[0])
            update(features["last"].square().mean())
    """,
    "writes through views": """
        for step in range(6):
            x, y = batch(step)
            out = model(x)
            scores = torch.zeros(8, 3)
            first = scores[:, 0]
            scores[:, 1:] = out[:, 1:]
            scores[:, 0].add_(out[:, 0])
            update(F.cross_entropy(scores, y) + first.mean())
    """,
    "gradient penalty": """
        for step in range(6):
            x = batch(step)[0].requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            update(slope.square().mean())
    """,
    "thread": """
        import threading
        worker = threading.Thread(target=lambda: [update(loss_at(step)) for step in range(6)])
        worker.start()
        worker.join()
    """,
    "lightning": """
        import lightning
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, pair, index):
                loss = F.cross_entropy(self.net(pair[0]), pair[1])
                self.log("loss", loss)
                print(loss.item())
                return loss
            def configure_optimizers(self):
                return optimizer
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 8)
        lightning.Trainer(max_steps=6, logger=False, enable_progress_bar=False, enable_model_summary=False,
                          gradient_clip_val=1.0, accelerator="cpu").fit(Task(), loader)
    """,
    "accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X[:64], Y[:64]), 8)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = F.cross_entropy(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                print(loss.item())
    """,
    "trainer": """
        from transformers import Trainer, TrainingArguments
        class Task(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
            def forward(self, x, labels):
                return {"loss": F.cross_entropy(self.net(x), labels)}
        options = TrainingArguments("out", max_steps=6, report_to="none", disable_tqdm=True, use_cpu=True)
        trainer = Trainer(Task(), options, train_dataset=[{"x": x, "labels": y} for x, y in zip(X, Y)])
        trainer.callback_handler.callbacks = trainer.callback_handler.callbacks[:1]
        print(trainer.train().training_loss)
    """,
}


def script(style, bad_from):
    return MODEL.replace("BAD_FROM", str(bad_from)) + textwrap.dedent(STYLES[style])


@pytest.mark.parametrize("style", STYLES)
def test_fault_is_explained(job, style):
    assert_blames(job.run(script(style, bad_from=5)), "math", "sqrt", fix=style != "closure", weights_hit=False)


@pytest.mark.parametrize("style", STYLES)
def test_healthy_run_is_untouched(job, style):
    assert_untouched(job, script(style, bad_from=999).replace("out.square() *", "(out.square() + 1) *"))
