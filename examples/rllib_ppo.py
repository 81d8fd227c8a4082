"""RLlib PPO with a remote env runner, on an env whose unbounded actions make it diverge."""

from ray.rllib.algorithms.ppo import PPOConfig
from runaway_point import RunawayPoint

from nanguard_env.integrations.rllib import guard_config

config = (
    PPOConfig()
    .environment(RunawayPoint)
    .env_runners(num_env_runners=1)
    .rl_module(model_config={"fcnet_hiddens": [32, 32], "fcnet_activation": "relu"})
    .training(entropy_coeff=0.01, lr=1e-4, train_batch_size_per_learner=1000, num_epochs=4)
)
algorithm = guard_config(config, action_bounds=(-1, 1)).build_algo()
for _ in range(3):
    result = algorithm.train()
    print(result["env_runners"]["episode_return_mean"], result["nanguard"])
weights = algorithm.get_module().state_dict()
algorithm.stop()
