"""CleanRL's PPO on CartPole: a rollout, then 16 updates, with logs to TensorBoard."""

from kit import checkout, run_script

PROGRAM = {"source": "vwxyzjn/cleanrl", "commit": "fe8d8a03c41a", "traits": ["rollouts", "logs"]}

script = checkout("vwxyzjn/cleanrl") / "cleanrl/ppo.py"
run_script(script, "--num-envs", 16, "--num-steps", 256, "--total-timesteps", 50_000_000)
