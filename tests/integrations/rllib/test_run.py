"""`nanguard run` on RLlib scripts, each of which starts a Ray of its own."""

from pathlib import Path

import pytest

from ...helpers import files, nanguard, python
from ...run import scripts
from ...run.scripts import summary, weights, write

pytestmark = pytest.mark.slow

START = """
import ray, torch, tree
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner  # as a runner imports first
from ray.rllib.algorithms.ppo import PPOConfig

def ppo(env, runners):
    config = PPOConfig().environment(env).debugging(seed=0).env_runners(num_env_runners=runners)
    config.rl_module(model_config={"fcnet_hiddens": [8]})
    return config.training(train_batch_size_per_learner=64, minibatch_size=32, num_epochs=1)

def train(config, prepare=lambda algorithm: None):
    prepare(algorithm := config.build_algo())
    results = [algorithm.train() for _ in range(2)]
    show(tree.flatten(algorithm.get_weights()))
    algorithm.save(os.path.abspath("saved"))
    algorithm.stop()
    return results[-1]

ray.init(num_cpus=2, include_dashboard=False)
"""
# The oldest Ray seeds neither a remote runner nor its shuffle of a batch.
REPEATABLE = """
def seeded(config):
    torch.manual_seed(0)
    env = Pump()
    env.np_random = np.random.default_rng(0)
    return env

ray.tune.register_env("seeded", seeded)
train(ppo("seeded", 1).training(shuffle_batch_per_epoch=False))
"""
ONE_PROCESS = """
from ray.rllib.env import PettingZooEnv
from nanguard_env.integrations.rllib import guard_config
from tests.multi_agent_envs import TurnTaking
from tests.integrations.rllib.envs import Team
from tests.integrations.rllib.runs import first_parameter, on_old_stack

def spoil(parameter):
    factors = iter([np.nan])
    parameter.register_hook(lambda gradient: gradient * next(factors, 1))

class Glitchy(Team):
    def __init__(self, config):
        super().__init__({3: {"reward": np.nan}})

def turns(config):
    return PettingZooEnv(TurnTaking({t: {"reward": np.nan} for t in range(3, 11)}))

def by_agent(env):
    return ppo(env, 0).multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda a, *_, **__: a)

ray.tune.register_env("turns", turns)
old = on_old_stack(ppo(Pump, 0))
for config, prepare in (
    (ppo(Pump, 0), lambda algorithm: spoil(first_parameter(algorithm))),
    (old, lambda algorithm: spoil(next(algorithm.get_policy().model.parameters()))),
    (guard_config(ppo(Pump, 0)), lambda algorithm: spoil(first_parameter(algorithm))),
    (by_agent(Glitchy), lambda algorithm: None),
    (by_agent("turns"), lambda algorithm: None),
    (guard_config(by_agent("turns")), lambda algorithm: None),
):
    counts = train(config, prepare)["nanguard"]
    print("COUNTS", counts["skipped"], counts["faults"] > 0, counts.get("log_std", -1) <= 0.011)
"""


def test_a_run_with_a_remote_runner_is_the_same_to_the_bit_and_saves_nothing_of_ours():
    write(START + REPEATABLE)
    said = scripts.assert_same_to_the_bit("train.py")
    assert "Guarded envs: Pump" in said and "Guarded learners: RLlib.\n" in said
    assert "Not guarded" not in said
    saved = [path.read_bytes() for path in Path("saved").rglob("*") if path.is_file()]
    assert saved and not any(b"nanguard" in data for data in saved)


def test_a_remote_runners_fault_is_given_its_line_or_stops_the_driver(monkeypatch):
    write(START + "train(ppo(Pump, int(sys.argv[1])))")
    monkeypatch.setenv("FAULT_EVERY", "23")
    scripts.assert_dies_of_nan(python("train.py", 0))  # RLlib would wait to restart a remote one
    scripts.assert_is_given_its_line(nanguard("run", "train.py", 1))
    assert "Reproduced" in nanguard("replay", files()[0]).stdout
    stopped = nanguard("run", "--on-fault", "raise", "train.py", 1)
    assert stopped.returncode == 1 and "WEIGHTS" not in stopped.stdout
    assert "NanGuardError: The env returned NaN" in stopped.stderr


def test_both_api_stacks_several_agents_and_a_guarded_config_are_each_guarded_once():
    write(START + ONE_PROCESS)
    result = nanguard("run", "--max-log-std", "0.01", "train.py")
    assert len(weights(result)) == 6
    counts = [line.split()[1:] for line in result.stdout.splitlines() if "COUNTS" in line]
    assert [one[:2] for one in counts] == [["1", "False"]] * 3 + [["0", "True"]] * 3
    assert [one[2] for one in counts[:4]] == ["True", "True", "False", "True"]
    assert "updates skipped: 3." in summary(result) and "Not guarded" not in summary(result)
    assert " TurnTaking, " in summary(result)
