"""Every trainer's print format, in every course that a run can take."""

import json
import math

import pytest

from whynan.logs.reader import LogReader

NAN = math.nan
SOUND = [2.31, 2.12, 2.2, 1.97, 1.85, 1.9]
COURSES = {
    "healthy": (SOUND, None),
    "from_start": ([NAN] * 4, 1),
    "sudden_permanent": (SOUND + [NAN] * 3, 7),
    "growth_then_permanent": ([*SOUND, 48.5, 91234.5, math.inf, NAN, NAN], 9),
    "intermittent": ([*SOUND, NAN, 1.8, NAN, NAN, 1.7], 7),
}
# The header, then one step's output.
FORMATS = {
    "pjreddie": ("", "Loaded: 0.000031 seconds\n{n}: {x:f}, {x:f} avg, 0.001000 rate, 0.4 seconds, {n}0 images"),
    "pjreddie classifier": ("", "{n}, 0.013: {x:f}, {x:f} avg, 0.010000 rate, 0.2 seconds, 128 images"),
    "alexeyab": (
        " CUDA-version: 11000 (11020), cuDNN: 8.0.5, GPU count: 1",
        "v3 (iou loss, Normalizer: (iou: 0.07, obj: 1.00, cls: 1.00) Region 30 Avg (IOU: 0.41), count: 3, "
        "class_loss = {x:f}, iou_loss = 0.2, total_loss = {x:f}\n"
        " {n}: {x:f}, {x:f} avg loss, 0.001000 rate, 1.2 seconds, 64 images, 3.1 hours left\n"
        "\x1b[H\x1b[J{n}/6000: loss={x:.1f} hours left=3.1\a",
    ),
    "hank-ai": (
        "",
        "{n}: loss=\x1b[1;36m{x:.3f}\x1b[0m, avg loss={x:.3f}, last=none, best=none, mAP=1000, rate=0.00100000, "
        "load 64=9.1 milliseconds, train=210 milliseconds, 640 images, time remaining=2 hours",
    ),
    "keras 2": ("Epoch 1/5", "\b\b\b\r {n}/500 [=>......] - ETA: 9s - loss: {x:.4f} - accuracy: 0.31"),
    "keras 3": (
        "Epoch 1/5",
        "\x1b[1m {n}/500\x1b[0m \x1b[37m━━━━━━\x1b[0m \x1b[1m3s\x1b[0m 9ms/step - accuracy: 0.3 - loss: {x:.4f}",
    ),
    "keras by epoch": ("", "Epoch {n}/20\n500/500 [======] - 4s 8ms/step - loss: {x:.4f} - val_loss: {x:.4f}"),
    "keras verbose 2": ("", "Epoch {n}/20\n500/500 - 4s - loss: {x:.4f} - 4s/epoch - 8ms/step"),
    "keras 1": ("", "Epoch {n}/20\n - 4s - loss: {x:.4f} - acc: 0.4"),
    "ultralytics by epoch": (
        "",
        "      Epoch    GPU_mem   box_loss   cls_loss   dfl_loss  Instances       Size\n"
        "      {n}/100      2.41G   {x:.4g}   {x:.4g}   1.2   37   640: 100%|████| 8/8 [00:02<00:00,  3.1it/s]\n"
        "   Class   Images  Instances   Box(P   R   mAP50  mAP50-95): 100%|████| 4/4 [00:01<00:00,  2.2it/s]\n"
        "     all      128        929    0.61   0.5   0.6   0.4",
    ),
    "ultralytics bar": (
        "      Epoch    GPU_mem   box_loss   cls_loss   dfl_loss  Instances       Size",
        "      1/100      2.41G   {x:.4g}   {x:.4g}   1.2   37   640: 5% ━╸──── {n}/80 3.1it/s 2.0s<20s",
    ),
    "yolov3": ("", "   0/99   {n}/500   {x:.3g}   1.1   0.4   0.3   {x:.3g}   31   0.2"),
    "hugging face": (
        "",
        " 2%|▏  | {n}/900 [00:10<09:00,  1.5it/s]\r"
        "{{'loss': {x:.4f}, 'grad_norm': 1.25, 'learning_rate': 5e-05, 'epoch': 0.0{n}}}",
    ),
    "hugging face 5": ("", " 2%|▏ | {n}/900 [00:10<09:00, 1.5it/s]{{'loss': '{x:.4g}', 'epoch': '0.0{n}'}}"),
    "hugging face notebook": ("Step\tTraining Loss\tValidation Loss", "{n}\t{x:f}\tNo log"),
    "lightning": ("", "Epoch 0:  4%|▍ | {n}/300 [00:03<01:10,  4.1it/s, v_num=2, train_loss_step={x:.3f}]"),
    "tqdm without a total": ("", "{n}it [00:03,  4.1it/s, loss={x:.3g}]"),
    "tqdm description": ("", "Epoch [1/30] loss: {x:.3f}:  4%|▍ | {n}/300 [00:03<01:10,  4.1it/s]"),
    "mmengine": (
        "    loss_cls=dict(type='FocalLoss', loss_weight=1.0),",
        "05/14 10:02:11 - mmengine - INFO - Epoch(train)  [1][  {n}/900]  lr: 2.0000e-03  eta: 1:02:03  time: 0.2  "
        "memory: 4100  grad_norm: 3.1  loss: {x:.4f}  loss_cls: {x:.4f}",
    ),
    "mmengine by iteration": ("", "05/14 10:02:11 - mmengine - INFO - Iter(train) [ {n}/80000]  decode.loss_ce: {x:f}"),
    "mmcv": ("", "2021-03-02 10:02:11,120 - mmdet - INFO - Epoch [1][{n}/900]\tlr: 2.0e-03, loss: {x:.4f}"),
    "detectron2": (
        "",
        "[05/14 10:02:11 d2.utils.events]:  eta: 1:02:03  iter: {n}  total_loss: {x:.4g}  loss_cls: 0.4  "
        "time: 0.3  data_time: 0.01  lr: 0.0002  max_mem: 2700M",
    ),
    "fairseq": (
        "",
        "2022-01-05 10:02:11 | INFO | train_inner | epoch 001:  {n} / 900 loss={x:.3f}, ppl=inf, wps=9000, "
        "num_updates={n}, lr=0.0005, gnorm=1.2, loss_scale=128, wall=40",
    ),
    "fairseq 0.9": ("", "| epoch {n:03d} | loss {x:.3f} | ppl 9.1 | wps 9000 | lr 0.0005 | gnorm 1.2 | clip 0.000"),
    "megatron": (
        "  loss_scale ...................... None",
        " [2024-02-01 10:02:11] iteration {n:8d}/ 5000 | consumed samples: 64 | elapsed time per iteration (ms): 91.0 "
        "| learning rate: 1.0E-04 | lm loss: {x:E} | loss scale: 4096.0 | grad norm: 1.2 | "
        "number of skipped iterations:   0 | number of nan iterations:   0 |",
    ),
    "deepspeed": (
        "",
        "[2023-04-02 10:02:11,120] [INFO] [logging.py:96:log_dist] [Rank 0] step={n}, skipped=0, lr=[0.0001]\n"
        "steps: {n} loss: {x:.4f} iter time (s): 0.51 samples/sec: 62.1",
    ),
    "caffe": (
        "I0514 10:02:10.1  412 net.cpp:132]     with loss weight 1",
        "I0514 10:02:11.120  412 solver.cpp:218] Iteration {n} (9.1 iter/s, 2.2s/20 iters), loss = {x:g}\n"
        "I0514 10:02:11.121  412 solver.cpp:237]     Train net output #0: loss = {x:g} (* 1 = {x:g} loss)\n"
        "I0514 10:02:11.122  412 sgd_solver.cpp:105] Iteration {n}, lr = 0.01",
    ),
    "paddleocr": ("", "[2023/05/14 10:02:11] ppocr INFO: epoch: [1/50], global_step: {n}, lr: 0.001, loss: {x:x<6f}"),
    "paddledetection": (
        "",
        "[05/14 10:02:11] ppdet.engine INFO: Epoch: [0] [ {n}/900] learning_rate: 0.001 loss: {x:f}",
    ),
    "paddleclas": ("", "ppcls INFO: [Train][Epoch 1/20][Iter: {n}/900]lr(Cosine): 0.01, CELoss: {x:f}, loss: {x:f}"),
    "estimator": ("", "INFO:tensorflow:loss = {x}, step = {n} (0.31 sec)"),
    "object detection": ("", "INFO:tensorflow:Step {n} per-step time 0.3s\nINFO:tensorflow:{{'Loss/total_loss': {x},"),
    "mnist example": ("", "Train Epoch: 1 [{n}/60000 (0%)]\tLoss: {x:.6f}"),
    "imagenet example": ("", "Epoch: [0][ {n}/5005]\tTime  0.3 ( 0.4)\tLoss {x:.4e} ({x:.4e})\tAcc@1   0.39"),
    "cifar tutorial": ("", "[1, {n:5d}] loss: {x:.3f}"),
    "nanogpt": ("", "iter {n}: loss {x:.4f}, time 120.3ms, mfu -100.00%"),
    "epoch and step": ("", "Epoch [1/5], Step [{n}/600], Loss: {x:.4f}"),
    "epoch only": ("", "Epoch [{n}/50], Loss: {x:.4f}"),
    "epoch of": ("", "Epoch {n}/50 - train loss: {x:.4f}, best loss: inf"),
    "tensor": ("", "step {n} loss tensor({x:.4f}, device='cuda:0', grad_fn=<MseLossBackward0>)"),
    "sentence": ("", "After {n} training step(s), loss on training batch is {x:g}."),
    "loss at": ("", "Minibatch loss at step {n}: {x:f}"),
    "cost": ("", "Epoch: {n:04d} cost= {x:.9f}"),
    "counter first": ("", "{n} loss: {x}"),
    "timm": ("", "Train: 0 [ {n:3d}/1251 (  0%)]  Loss: {x:#.3g} ({x:#.3g})  Time: 0.4s  LR: 1.000e-05"),
    "word model": ("", "| epoch   1 |   {n}/ 2983 batches | lr 0.02 | ms/batch 20.1 | loss {x:5.2f} | ppl   400.1"),
    "espnet": ("", "(trainer:732) INFO: 1epoch:train:{n}-{n}batch: iter_time=0.001, loss={x:.3f}"),
    "xgboost": ("", "[{n}]\ttrain-logloss:{x:.5f}"),
    "mxnet": ("", "INFO:root:Epoch[0] Batch [{n}]\tSpeed: 412.1 samples/sec\tcross-entropy={x:f}"),
    "stable-baselines3": ("", "------\n| time/   |   |\n|    iterations  | {n}   |\n|    loss   | {x:.3g} |\n------"),
    "nnu-net": ("", "2023-01-01 10:00:00.1: Epoch {n}\n2023-01-01 10:00:09.1: train_loss {x:.4f}"),
    "full-width punctuation": ("", "epoch\uff1a{n}\uff0c训练loss\uff1a{x:.4f}"),
    "a number after the loss": ("", "step {n} loss {x} 0.25s"),
    "csv": ("step,lr,train_loss,val_loss", "{n},0.001,{x},"),
    "quoted csv": ('"epoch","Train Loss"', '"{n}","{x}"'),
    "printed table": ("  epoch    train_loss    dur\n-------  ------------  -----", "  {n}   {x:.4f}   0.31"),
    "ruled table": ("| step | loss |\n|---|---|", "| {n} | {x:.4f} |"),
    "table with an emptied column": ("  epoch    train_loss    cp     dur", "{n:7d}  {x:12.4f}        0.3100"),
    "table behind srun": ("0:   epoch    train_loss    dur", "0:   {n}   {x:.4f}   0.31"),
    "table behind a logger": (
        "2025-01-01 10:00:00,120 - INFO - step  loss",
        "2025-01-01 10:00:01,120 - INFO - {n}  {x}",
    ),
    "fastai": ("epoch     train_loss  valid_loss  time", "{n:<10}{x:<11g} #na#        00:12"),
    "tensor cells": ("step,loss", "{n},\"tensor({x:.4f}, device='cuda:0', grad_fn=<MeanBackward0>)\""),
    "split column": ("step,split,loss", "{n},train,{x}\n{n},val,2.5"),
    "w&b chart": ('"Step","lr=0.1 - loss","lr=0.1 - loss__MIN"', '"{n}","{j}","{j}"'),
    "w&b chart, step last": ('"owl-7 - loss","owl-7 - loss__MIN","Step"', '"{j}","{j}","{n}"'),
    "mlflow chart": ("run_id,key,value,step", "ab12,train_loss,{j},{n}\nab12,accuracy,0.4,{n}"),
    "mlflow api": ("", '{{"key": "loss", "value": {j}, "step": {n}}}'),
    "nested json": ("", '{{"step": {n}, "loss": {{"box": 0.2, "total": {j}}}}}'),
    "numpy scalar": ("", "{{'step': {n}, 'loss': np.float32({x})}}"),
    "basicsr": ("", "[epoch: 0, iter: {n}] l_g_percep: {x:.4e}"),
    "a term named like a setting": ("", "iter {n}: multi_scale_loss: {x:.3f}"),
    "lightning's rich bar": ("", "Epoch 0/9 ━━━╸━━━ {n}/300 0:00:03 • 0:01:10 4.10it/s train/loss: {x:.3f}"),
    "lightning's checkpoints": ("", "Epoch 0, global step {n}: 'train_loss' reached {x:.5f} (best 1.2), saving model"),
    "stable-baselines3 with several losses": (
        "",
        "------\n|    total_timesteps | {n}  |\n| train/   |   |\n|    entropy_loss | -0.6 |\n"
        "|    explained_variance | nan |\n|    loss   | {x:.3g} |\n------",
    ),
    "json lines": ("", '{{"_step": {n}, "train/loss": {j}, "lr": 0.001}}'),
    "trainer state": ('{\n  "log_history": [', '    {{\n      "loss": {j},\n      "step": {n}\n    }},'),
}


def printed(trainer, losses):
    header, step = FORMATS[trainer]
    return "\n".join([header, *(step.format(n=n, x=x, j=json.dumps(x)) for n, x in enumerate(losses, 1)), ""])


def diagnosed(text):
    reader = LogReader()
    reader.feed(text)
    return reader.diagnosis()


@pytest.mark.parametrize("trainer", FORMATS)
def test_each_course_is_read_in_each_format(trainer):
    for pattern, (losses, first_bad_step) in COURSES.items():
        result = diagnosed(printed(trainer, losses))
        status = "healthy" if pattern == "healthy" else "nonfinite"
        found = result["status"], result["first_bad_step"], result["pattern"], result["steps_read"]
        assert found == (status, first_bad_step, pattern, len(losses))
        if pattern == "growth_then_permanent":
            assert result["suspects"][0]["cause"] == "divergence"


@pytest.mark.parametrize("trainer", FORMATS)
def test_prose_and_quoting_change_nothing(trainer):
    log = "".join(f"> {line}\n" for line in printed(trainer, SOUND).split("\n"))
    before = "Loss is NaN?\nHi, I get loss: nan at step 3 on my other machine.\nThe loss becomes nan after a while.\n"
    result = diagnosed(f"{before}```\n{log}```\nWhy is the loss nan there? We tried lr=0.1 and then loss = nan.\n")
    assert (result["status"], result["steps_read"]) == ("healthy", len(SOUND))
