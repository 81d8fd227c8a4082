"""Runs that fail although the env's output is finite, each with its true cause.

A run takes a watcher, which is our guard or a peer. A line that is the cause has its run's name in
a comment.
"""

import re
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize
from torch import nn

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback
from nanguard_env.integrations.torch import guard_optimizer

CLAIMS = {  # every cause that the guard can name, by the words that name it
    "line": r"Origin: (?:In the|This line)",
    "above": r"made above the guard",
    "data": r"code that prepares its data",
    "log_std": r"policy's \S+ has reached|too large to compute with|has collapsed",
    "std": r"has fallen to",
    "buffer": r"[Tt]he buffer",
    "ratio": r"PPO's ratio",
    "scale": r"as the network sees it",
    "rate": r"largest weight has grown",
    "weights": r"before the first update: look",
    "eps": r"optimizer's eps",
    "values": r"feeding on their own errors",
    "gamma": r"gamma above 1",
    "target_entropy": r"No policy reaches target_entropy",
    "outlier": r"an outlier in",
}
FAILURES = {}


class Failure(NamedTuple):
    run: object
    claim: str
    words: str  # that a right answer holds
    also_true: tuple

    @property
    def line(self):
        lines = Path(__file__).read_text(encoding="utf-8").splitlines()
        marks = (n for n, text in enumerate(lines, 1) if text.endswith(f"# {self.run.__name__}"))
        return next(marks, None)

    def judge(self, text):
        """Gives "right", "wrong" if it names any false cause, or else "missed"."""
        claims = {name for name, words in CLAIMS.items() if re.search(words, text)}
        places = set(re.findall(CLAIMS["line"] + r".*\n.*[\\/](\w+\.py):(\d+)", text))
        is_at_line = places == {("failures.py", str(self.line))}
        if claims - {self.claim, *self.also_true} or (self.line and places and not is_at_line):
            return "wrong"
        return "right" if self.claim in claims and self.words in text else "missed"


def failure(claim, words="", also_true=()):
    def register(run):
        FAILURES[run.__name__] = Failure(run, claim, words, also_true)
        return run

    return register


class Ours:
    def env(self, env):
        return ng.guard(env)

    def batch(self, envs):
        return envs

    def optimizer(self, optimizer, model):
        guard_optimizer(optimizer, model)

    def callback(self):
        return NanGuardCallback()


def loop(watcher, loss, model=None, optimizer=torch.optim.Adam, updates=40, clips=True, **settings):
    torch.manual_seed(0)
    model = model or nn.Linear(4, 3)
    optimizer = optimizer(model.parameters(), **settings)
    watcher.optimizer(optimizer, model)
    for update in range(updates):
        optimizer.zero_grad()
        loss(model, torch.randn(8, 4), update).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))


@failure("line")
def squashed_action(watcher):
    """The log of a squashed action, after scaling it."""

    def loss(model, x, _):
        action = 2 * model(x + 1).tanh()
        correction = torch.log(1 - action**2 + 1e-6)  # squashed_action
        return (correction * action).mean()

    loop(watcher, loss)


@failure("line")
def zero_distance(watcher):
    """The root of a distance that is 0."""

    def loss(model, x, _):
        gap = model(x) - model(x).detach()
        distance = gap.square().sum(-1).sqrt()  # zero_distance
        return distance.mean()

    loop(watcher, loss)


@failure("line")
def masked_entropy(watcher):
    """The entropy of masked logits."""

    def loss(model, x, _):
        logs = model(x).masked_fill(torch.tensor([False, True, False]), -torch.inf).log_softmax(-1)
        terms = logs.exp() * logs  # masked_entropy
        return terms.sum()

    loop(watcher, loss)


@failure("line")
def lone_sample(watcher):
    """Advantages normalised in a last minibatch of one, every 25 updates."""

    def loss(model, x, update):
        x = x[:1] if update % 25 == 24 else x
        spread = x[:, 0].std()  # lone_sample
        return (model(x)[:, 0] * x[:, 0] / spread).mean()

    loop(watcher, loss, updates=60)


@failure("line")
def hidden_branch(watcher):
    """A root in the branch that `torch.where` drops."""

    def loss(model, x, _):
        value = model(x)
        root = value.sqrt()  # hidden_branch
        return torch.where(value > 0, root, value).mean()

    loop(watcher, loss)


@failure("line")
def rare_angle(watcher):
    """An arc cosine just beyond 1, every 150 updates."""

    def loss(model, x, update):
        cosine = model(x).tanh() / 2 + (update % 150 == 149) * 2
        angle = cosine.acos()  # rare_angle
        return angle.mean()

    loop(watcher, loss, updates=310)


@failure("line")
def unshifted_softmax(watcher):
    """A softmax by hand, with a low temperature."""

    def loss(model, x, _):
        weights = (model(x).abs() / 0.005).exp()  # unshifted_softmax
        return (weights / weights.sum(-1, keepdim=True))[:, 0].mean()

    loop(watcher, loss)


@failure("line", "Attention")
def padded_attention(watcher):
    """Attention over a row that is all padding."""

    class Attention(nn.Linear):
        padding = torch.zeros(8, 3).index_fill(0, torch.tensor(7), -torch.inf)

        def forward(self, x):
            scores = super().forward(x) + self.padding
            return scores.softmax(-1)  # padded_attention

    loop(watcher, lambda model, x, _: model(x)[:, 0].mean(), Attention(4, 3))


@failure("line")
def own_backward(watcher):
    """A custom autograd function whose backward divides by 0."""

    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x.relu())
            return x.relu()

        @staticmethod
        def backward(context, gradient):
            return gradient / context.saved_tensors[0]  # own_backward

    loop(watcher, lambda model, x, _: Clipped.apply(model(x)).mean())


@failure("line")
def saturated_action(watcher):
    """The inverse tanh of a stored action that is at its bound."""

    def loss(model, x, _):
        with torch.no_grad():
            unsquashed = x[:, :3].clamp(-1, 1).atanh()  # saturated_action
        return (model(x) - unsquashed).square().mean()

    loop(watcher, loss)


@failure("line", also_true=["data"])
def earlier_line(watcher):
    """Returns divided by their zero range once a rollout, well before the loss reads them."""
    stored = {}

    def loss(model, x, update):
        if update % 16 == 0:
            stored["returns"] = torch.ones(4) / torch.tensor([1.0, 1, 0, 1])  # earlier_line
        return (model(x) - stored["returns"][update % 4]).square().mean()

    loop(watcher, loss)


@failure("data")
def gap_in_data(watcher):
    """A NaN in a NumPy array of demonstrations."""
    table = np.float32([[1, 2, 3], [1, np.nan, 3], [1, 2, 3]])
    loop(watcher, lambda model, x, n: (model(x) - torch.as_tensor(table[n % 3])).square().mean())


@failure("std", "action_std")
def raw_std(watcher):
    """A std that is learnt as it is, and goes below 0."""
    model = nn.ParameterDict({"action_std": torch.ones(2)})

    def loss(model, x, _):
        return torch.distributions.Normal(0, model["action_std"]).rsample().square().sum() + sum(
            model["action_std"]
        )

    loop(watcher, loss, model, lr=0.06)


@failure("log_std", "log_sigma")
def runaway_log_sigma(watcher):
    """An entropy bonus that nothing opposes."""
    model = nn.ParameterDict({"log_sigma": torch.zeros(2)})
    loop(watcher, lambda model, x, _: -model["log_sigma"].sum(), model, lr=0.2)


@failure("log_std", "collapsed", also_true=["line"])
def collapsed_log_std(watcher):
    """A log_std that falls without limit, until its variance is 0."""
    model = nn.ParameterDict({"log_std": torch.zeros(1)})

    def loss(model, x, _):
        return -torch.distributions.Normal(0, model["log_std"].exp()).log_prob(x * 0).mean()

    loop(watcher, loss, model, updates=80, lr=1.0)


@failure("buffer", "1.running_mean")
def poisoned_batch_norm(watcher):
    """BatchNorm sees one NaN while the policy acts, and no gradient is ever bad."""

    def loss(model, x, update):
        with torch.no_grad():
            model(x * (torch.nan if update == 5 else 1))
        return model(x).square().mean()

    loop(watcher, loss, nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))


@failure("ratio", also_true=["line"])
def stale_log_probs(watcher):
    """PPO with old log-probabilities of other actions."""

    def loss(model, x, _):
        log_prob, old_log_prob = -model(x).square().sum(-1), torch.full((8,), -200.0)
        ratio = (log_prob - old_log_prob).exp()  # stale_log_probs
        return (ratio * x[:, 0]).mean()

    loop(watcher, loss)


@failure("rate", also_true=["line"])
def too_large_steps(watcher):
    """SGD whose learning rate is too high."""

    def loss(model, x, _):
        return (model(x) - 1).square().mean()

    loop(watcher, loss, two_layers(), torch.optim.SGD, clips=False, lr=3.0)


def with_timestamp(model, x, _):
    return model(x + torch.tensor([0, 0, 1.7e18, 0])).square().mean()


@failure("scale", "Element 2", also_true=["line"])
def timestamp_feature(watcher):
    """A timestamp in nanoseconds among the features."""
    loop(watcher, with_timestamp, two_layers(), clips=False)


@failure("scale", "Element 2", also_true=["line"])
def timestamp_under_clipping(watcher):
    """The same, where clipping turns each gradient into 0."""
    loop(watcher, with_timestamp, two_layers())


@failure("weights", "2.bias")
def bad_checkpoint(watcher):
    """A checkpoint that holds a NaN."""
    model = two_layers()
    model[2].bias.data.fill_(torch.nan)
    loop(watcher, lambda model, x, _: model(x).square().mean(), model)


@failure("eps")
def half_precision_adam(watcher):
    """Adam in float16, where its eps is 0."""

    def loss(model, x, _):
        return model(x.half())[:, 0].square().mean()

    loop(watcher, loss, nn.Linear(4, 3).half())


class Target(gym.Env):
    """Healthy: see a target, and answer with it."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Box(-1, 1, (1,), np.float32)

    def __init__(self, offset=0.0, spike_at=None):
        self.offset, self.spike_at, self.total = offset, spike_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._view(), {}

    def step(self, action):
        self.t, self.total = self.t + 1, self.total + 1
        reward = -abs(float(action[0]) - self.x)
        return self._view(), reward, False, self.t >= 20, {}

    def _view(self):
        self.x = self.np_random.uniform(-0.8, 0.8)
        spike = 1e6 * (self.total == self.spike_at)
        return np.float32([self.x + spike, self.offset + self.t / 20])


def learn(watcher, algorithm, steps, env=Target, inner=None, outer=None, **settings):
    """`inner` wraps the guarded env, and `outer` the VecEnv."""
    envs = DummyVecEnv([lambda: (inner or (lambda one: one))(watcher.env(env()))])
    envs = watcher.batch(outer(envs) if outer else envs)
    settings["policy_kwargs"] = {"net_arch": [16], **settings.get("policy_kwargs", {})}
    settings |= {"n_steps": 64} if algorithm is PPO else {}
    settings |= {"batch_size": 32} if algorithm in (SAC, TD3) else {}
    return algorithm("MlpPolicy", envs, seed=0, **settings).learn(steps, watcher.callback())


class LearnedReward(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        seen, _, done, info = self.venv.step_wait()
        sure = 1 / (1 + np.exp(np.float32(-25) * seen[:, 0]))
        return seen, -np.log(1 - sure), done, info


@failure("above", "by LearnedReward.")
def learned_reward(watcher):
    """A discriminator's reward is infinite, beneath VecNormalize."""
    learn(watcher, PPO, 256, outer=lambda envs: VecNormalize(LearnedReward(envs), norm_obs=False))


@failure("above", "by VecNormalize, whose variance is negative")
def negative_variance(watcher):
    """VecNormalize is loaded with a negative variance."""

    def normalised(envs):
        envs = VecNormalize(envs, training=False)
        envs.obs_rms.var[1] = -0.3
        return envs

    learn(watcher, PPO, 64, outer=normalised)


@failure("above", "by LogReward.")
def one_of_three_wrappers(watcher):
    """The log of a negative reward, between two healthy wrappers."""

    class LogReward(gym.RewardWrapper):
        def reward(self, reward):
            return np.log(1 + reward)

    def wrapped(env):
        return gym.wrappers.ClipReward(LogReward(gym.wrappers.TransformReward(env, float)), -9, 9)

    learn(watcher, SAC, 130, inner=wrapped)


class Whitening(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)

    def forward(self, x):
        return (x + 0.7).sqrt()  # features_extractor


@failure("line", "Whitening")
def features_extractor(watcher):
    """A features extractor takes the root of a negative input."""
    learn(watcher, PPO, 128, policy_kwargs={"features_extractor_class": Whitening})


@failure("scale", "observation[1]")
def raw_price(watcher):
    """A price near 3,000 pins TD3 at a bound."""
    learn(watcher, TD3, 320, lambda: Target(offset=3000))


@failure("scale", "reward reaches", also_true=["line"])
def reward_in_wei(watcher):
    """A wrapper above the guard multiplies rewards by 1e20."""
    learn(
        watcher, SAC, 130, inner=lambda env: gym.wrappers.TransformReward(env, lambda r: r * 1e20)
    )


@failure("values")
def no_target_network(watcher):
    """DQN updates its target network at every step."""
    settings = {"learning_rate": 0.05, "target_update_interval": 1, "train_freq": 1}
    learn(
        watcher,
        DQN,
        400,
        lambda: gym.make("CartPole-v1"),
        policy_kwargs={"net_arch": [64, 64]},
        **settings,
    )


@failure("gamma")
def gamma_typo(watcher):
    """DQN with gamma=9.9."""
    settings = {"learning_rate": 0.02, "target_update_interval": 10, "train_freq": 1}
    learn(watcher, DQN, 620, lambda: gym.make("CartPole-v1"), gamma=9.9, **settings)


@failure("target_entropy")
def entropy_out_of_reach(watcher):
    """SAC's target entropy has the wrong sign."""
    learn(watcher, SAC, 320, target_entropy=1.0, learning_rate=0.02)


@failure("log_std", "ent_coef (now 5.0)")
def entropy_bonus(watcher):
    """A2C with far too large an entropy bonus."""
    learn(watcher, A2C, 400, ent_coef=5.0, learning_rate=0.1)


@failure("outlier", "observation[0]")
def one_spike(watcher):
    """One observation of 1e6 ruins VecNormalize."""
    learn(watcher, PPO, 256, lambda: Target(spike_at=230), outer=VecNormalize)
