"""PPO with an LSTM policy on a pendulum, with evaluation and checkpoint callbacks."""

from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

PROGRAM = {
    "source": "sb3-contrib",
    "needs": ["sb3-contrib"],
    "traits": ["rollouts", "evaluates", "saves", "logs"],
}

model = RecurrentPPO(
    "MlpLstmPolicy",
    make_vec_env("Pendulum-v1", n_envs=4),
    policy_kwargs={"lstm_hidden_size": 64},
    tensorboard_log="logs",
    verbose=1,
)
callbacks = [
    EvalCallback(make_vec_env("Pendulum-v1"), eval_freq=2500, best_model_save_path="best"),
    CheckpointCallback(2500, "checkpoints"),
]
model.learn(10_000_000, callback=callbacks)
