"""Stable-Baselines3's DQN on CartPole, with its callback for evaluation."""

import gymnasium
from kit import DEVICE
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor

PROGRAM = {
    "source": "stable-baselines3",
    "device": "sim",
    "traits": ["rollouts", "evaluates", "logs"],
}

model = DQN(
    "MlpPolicy",
    "CartPole-v1",
    batch_size=64,
    policy_kwargs={"net_arch": [128, 128]},
    tensorboard_log="logs",
    verbose=1,
    seed=0,
    device=DEVICE,
)
evaluation = EvalCallback(Monitor(gymnasium.make("CartPole-v1")), n_eval_episodes=3, eval_freq=2000)
model.learn(1_000_000, callback=evaluation)
