"""One process with several devices."""

from harness import assert_blames, assert_untouched, on_faulty_device

IN_THREADS = """
    import copy, threading
    from machine import device
    class Replicated(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module, self.copies = module, [copy.deepcopy(module) for _ in range(2)]
        def forward(self, x):
            results = {}
            def work(number, place, shard):
                weights = {name: weight.to(place) for name, weight in self.module.named_parameters()}
                results[number] = torch.func.functional_call(self.copies[number], weights, shard.to(place))
            parts = zip(range(2), (torch.device("cpu"), device), x.split(4) if len(x) > 4 else (x, x[:0]))
            workers = [threading.Thread(target=work, args=part) for part in parts]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            return torch.stack([results[number].cpu() for number in range(2)])
    class Net(nn.Linear):
        def forward(self, x):
            h = super().forward(x).tanh()
            return h.std(0).mean()
    model = Replicated(Net(8, 24))
    train(model, lambda step, x, y: model(x[:SIZE if step == 4 else 8]).mean())
"""


def test_healthy_replicas_are_untouched(job):
    source = IN_THREADS.replace("SIZE", "8")
    assert_untouched(on_faulty_device(job, "pass", source=source), source, steps=12)


def test_replica_with_one_sample_or_none(job):
    for size, remark in ((5, "one sample"), (4, "no samples")):
        source = IN_THREADS.replace("SIZE", str(size))
        ran = on_faulty_device(job, "pass", "return h.std(0).mean()", source).watched()
        assert ran.finding["cause"] in ("math", "data") and ran.finding["source"].endswith("# guilty"), ran.stderr
        assert (ran.finding["replica"], ran.finding["remarks"][0]) == (1, f"Replica 1 got {remark} of this batch.")
        assert ran.outcomes["links"] == "finite" and "short batch" in ran.stderr


def test_wrong_kernel_on_one_replica_is_not_blamed_on_the_link(job):
    fault = "if name == 'tanh': outputs[0][0] = math.nan"
    ran = on_faulty_device(job, fault, "h = super().forward(x).tanh()", IN_THREADS.replace("SIZE", "8")).watched()
    assert_blames(ran, "backend", "tanh", replica=1, device="npu:0")


def test_model_split_across_a_link_that_delivers_zeros(job):
    source = """
        from machine import device
        class Split(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(8, 40), nn.Linear(40, 3).to(device)
            def forward(self, x):
                h = self.first(x).to(device)
                return self.second(h / h.norm(dim=1, keepdim=True)).cpu()
        model = Split()
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """
    fault = "if name == 'transfer' and outputs[0].numel() >= 320: outputs[0].zero_()"
    ran = on_faulty_device(job, fault, "h = self.first(x).to(device)", source).watched()
    assert_blames(ran, "distributed", "to_copy", confidence="proven")
    assert "IOMMU" in ran.stderr and "whynan burn" in ran.stderr
