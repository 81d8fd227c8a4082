"""`nanguard demo`."""

import json
import subprocess
import sys
import tempfile
import warnings
from argparse import Namespace
from typing import Any, cast

import numpy as np

from ..compose import guard, stats
from ..errors import NanGuardWarning
from ..incidents import read_folder
from ..incidents.command import quoted
from ..origin import Origin
from .demo_env import Docking
from .output import Output

_EPISODES = 40
_MENDED = "nanguard_env.cli.demo_env:MendedDocking"


def demo(arguments: Namespace, output: Output) -> tuple[int, Any]:
    """`nanguard demo`: a fault caught, its line named, and the fix proved in a new process."""
    output.prose("1. A robot wanders toward its charger, in an env that has a bug.", "bold")
    bad_steps, _ = _wander(Docking())
    output.prose(f"Without the guard, {bad_steps} observations hold NaN. One would kill a run.")

    output.line("\n2. The same with env = ng.guard(Docking()):", "bold")
    folder = tempfile.mkdtemp(prefix="nanguard_demo_")
    env = guard(Docking(), record_dir=folder, max_incidents=1)
    bad_steps, messages = _wander(env)
    output.prose(messages[0].partition("\n")[0], "yellow")
    incident = next(found for found in read_folder(folder) if not isinstance(found, str))
    output.prose("When it comes again, the run names the line:")
    output.origin(cast(Origin, incident.origin))
    counts = stats(env)
    finished = f"{counts['episodes']} episodes finished, with {counts['faults']} faults caught"
    output.prose(f"{finished}. {bad_steps} observations hold NaN.")

    output.line()
    output.prose("3. That line is fixed in MendedDocking, and replay proves it:", "bold")
    words = ["replay", str(incident.path), "--env", _MENDED]
    output.line(f"nanguard replay {quoted(incident.path)} --env {_MENDED}")
    command = [sys.executable, "-m", "nanguard_env", *words, "--json"]
    replayed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout)
    output.prose(replayed["message"], "bold green")
    data = {"stats": counts, "incident": incident.path, "origin": incident.origin}
    return int(replayed["outcome"] != "fixed"), {**data, "replay": replayed}


def _wander(env: Any) -> tuple[int, list[str]]:
    """How many observations were not finite, and the guard's warnings."""
    rng, bad_steps = np.random.default_rng(0), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for episode in range(_EPISODES):
            env.reset(seed=None if episode else 0)
            ended = False
            while not ended:
                push = np.clip(rng.normal(0.03, 0.6, 2), -1, 1) * env.action_space.high
                observation, _, terminated, truncated, _ = env.step(push.astype(np.float32))
                bad_steps += not np.isfinite(observation).all()
                ended = terminated or truncated
    return bad_steps, [str(w.message) for w in caught if w.category is NanGuardWarning]
