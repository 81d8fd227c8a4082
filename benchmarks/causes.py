"""Causes named when the env's output is finite, beside torch's anomaly mode and VecCheckNan."""

import contextlib
import warnings
from collections import Counter

import torch
from stable_baselines3.common.vec_env import VecCheckNan

import nanguard_env as ng
from tests.learner.failures import FAILURES, Ours


class Bare:
    had_env = False

    def env(self, env):
        self.had_env = True
        return env

    def batch(self, envs):
        return envs

    def optimizer(self, optimizer, model):
        pass

    def callback(self):
        return None


class CheckNan(Bare):
    def batch(self, envs):
        return VecCheckNan(envs, raise_exception=True)


def heard(run, watcher, category):
    """The warnings of that category, and the error."""
    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run(watcher)
        except (ValueError, RuntimeError) as raised:
            error = raised
    return "\n".join(str(one.message) for one in caught if one.category is category), error


def ours(failure):
    text, error = heard(failure.run, Ours(), ng.NanGuardWarning)
    return failure.judge(f"{text}\n{error}" if isinstance(error, ng.NanGuardError) else text)


def anomaly_mode(failure):
    """It is right if the traceback that it prints has the line."""
    with torch.autograd.set_detect_anomaly(True):
        text, error = heard(failure.run, Bare(), UserWarning)
    if "returned nan values" not in str(error):
        return "missed"
    return "right" if f'failures.py", line {failure.line},' in text else "stopped elsewhere"


def vec_check_nan(failure):
    """It names no cause, but says which value it saw."""
    watcher = CheckNan()
    _, error = heard(failure.run, watcher, None)
    return "" if not watcher.had_env else "stopped" if "Originated" in str(error) else "missed"


def main():
    torch.set_num_threads(1)
    print("| failure | ours | anomaly mode | VecCheckNan |\n|---|---|---|---|")
    totals = [Counter(), Counter(), Counter()]
    for failure in FAILURES.values():
        with contextlib.redirect_stderr(None):
            cells = [judge(failure) for judge in (ours, anomaly_mode, vec_check_nan)]
        for total, cell in zip(totals, cells, strict=True):
            total[cell] += 1
        print(f"| {failure.run.__doc__.rstrip('.')} | {' | '.join(cells)} |", flush=True)
    right = (f"{total['right']} right" for total in totals[1:])
    own = f"{totals[0]['right']} right, {totals[0]['wrong']} wrong"
    print(f"| **of {len(FAILURES)}** | {own} | {' | '.join(right)} |")
