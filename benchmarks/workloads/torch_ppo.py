"""Stable-Baselines3's PPO on CartPole. A step is a rollout of 256 actions and its 40 updates."""

import timing
import torch
from stable_baselines3 import PPO

torch.autograd.set_detect_anomaly(timing.WAY == "peer")
agent = PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device=timing.DEVICE)
timing.run(lambda: agent.learn(256, reset_num_timesteps=False))
