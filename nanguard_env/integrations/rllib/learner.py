"""The optimizer guard, fed from an RLlib Learner (new API stack) or Policy (old)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.core.learner import Learner
from ray.rllib.models.torch.torch_action_dist import TorchDiagGaussian
from ray.rllib.policy import Policy

from ...learner.guard import LearnerGuard, share_at_bounds
from ...libraries import ray


class Watch:
    """A learner's guard, and the actions of its latest batch."""

    def __init__(self, make_guard: Callable[..., LearnerGuard], config: Any, **known: Any) -> None:
        self.guard = make_guard(config, data=self._data, **known)
        self._batches: dict[Any, Any] = {}  # the latest, by module
        self._normalized = config["normalize_actions"]
        self._actions: list[tuple[Any, spaces.Box]] = []

    def figures(self) -> dict[str, Any]:
        shares = [
            share_at_bounds(
                torch.as_tensor(actions).detach().cpu(),
                *((-1.0, 1.0) if self._normalized else (space.low, space.high)),
            )
            for actions, space in self._actions
        ]
        return self.guard.stats() | ({"actions_at_bound": max(shares)} if shares else {})

    def _data(self) -> dict[str, Any]:
        """The only module's batch. Among several, the trace shows which one reads a bad value."""
        if len(self._batches) != 1:
            return {}
        (batch,) = self._batches.values()
        columns = {"observation": batch.get("obs"), "reward": batch.get("rewards")}
        steps = np.ndim(columns["reward"]) or 1  # a recurrent module's rows are sequences

        def rows(leaf: Any) -> np.ndarray:
            array = torch.as_tensor(leaf).detach().cpu().numpy()
            return array.reshape(-1, *array.shape[steps:])

        return {k: tree.map_structure(rows, v) for k, v in columns.items() if v is not None}


class LearnerWatch(Watch):
    """For a Learner, which asks `admits` before it clips the gradients."""

    def __init__(self, learner: Learner, make_guard: Callable, after_update: Callable) -> None:
        cap = learner.config.model_config.get("log_std_clip_param") or 20.0
        super().__init__(make_guard, learner.config, built_in_cap=cap, models=self._modules)
        self._learner, self._after_update = learner, after_update

    def _modules(self) -> list[torch.nn.Module]:
        return [module for _, module in self._learner.module.items()]

    def saw_forward_pass(self, outputs: dict, batch: dict) -> None:
        self._actions, log_stds = [], []
        self._batches = {module_id: batch[module_id] for module_id in outputs}
        for module_id, output in outputs.items():
            space = self._learner.module[module_id].unwrapped().action_space
            if isinstance(space, spaces.Box):
                log_stds += _log_std(output.get("action_dist_inputs"), space)
                if "actions" in batch[module_id]:
                    self._actions.append((batch[module_id]["actions"], space))
        self.guard.saw_log_std(*log_stds)

    def admits(self, gradients: dict[Any, Any]) -> bool:
        learner = self._learner
        scalers = ray.gradient_scalers(learner)
        scaler = min(scalers, key=lambda one: one.get_scale(), default=None)
        scale = scaler and scaler.get_scale()
        parameters = ray.learner_parameters(learner)
        known = {parameters[key]: one for key, one in gradients.items() if one is not None}
        if not known.keys() <= self.guard.names.keys():  # modules can be added during a run
            for module_id, module in learner.module.items():
                for name, parameter in module.named_parameters():
                    self.guard.names[parameter] = f"{module_id}.{name}"
        admitted = self.guard.admits(list(known), list(known.values()), None, scaler, scale)
        self._after_update()
        return admitted


class PolicyWatch(Watch):
    """For a Policy, whose optimizers get hooks."""

    def __init__(self, policy: Policy, make_guard: Callable, after_update: Callable) -> None:
        super().__init__(make_guard, policy.config, models=lambda: [policy.model])
        self._policy, cap = policy, self.guard.cap
        distribution = policy.dist_class  # RLlib's catalog gives a partial
        self._is_gaussian = getattr(distribution, "func", distribution) is TorchDiagGaussian
        if self._is_gaussian and cap is not None:  # this stack ignores log_std_clip_param
            keywords = getattr(distribution, "keywords", {})
            policy.dist_class = functools.partial(_capped_gaussian(cap), **keywords)
        for optimizer in ray.policy_optimizers(policy):
            optimizer.register_step_pre_hook(self._read_log_std)
            self.guard.attach(optimizer, policy.model.named_parameters())
            optimizer.register_step_post_hook(lambda *_: after_update())

    def saw_batch(self, batch: dict) -> None:
        self._batches = {None: batch}
        if isinstance(self._policy.action_space, spaces.Box):
            self._actions = [(batch["actions"], self._policy.action_space)]

    def _read_log_std(self, *_: object) -> None:
        if self._is_gaussian:
            cap = self.guard.cap
            found = _log_std(self._policy.model.last_output(), self._policy.action_space)
            self.guard.saw_log_std(*(one if cap is None else one.clamp(max=cap) for one in found))


def _log_std(distribution_inputs: torch.Tensor, space: spaces.Box) -> list[torch.Tensor]:
    """The second half of a Gaussian's inputs, if these are such."""
    size = space.low.size
    fits = torch.is_tensor(distribution_inputs) and distribution_inputs.shape[-1] == 2 * size
    return [distribution_inputs.detach()[..., size:]] if fits else []


def _capped_gaussian(cap: float) -> type:
    class CappedGaussian(TorchDiagGaussian):
        def __init__(self, inputs: object, model: object, **options: object) -> None:
            mean, log_std = torch.as_tensor(inputs).chunk(2, dim=1)
            super().__init__(torch.cat([mean, log_std.clamp(max=cap)], dim=1), model, **options)

    return CappedGaussian
