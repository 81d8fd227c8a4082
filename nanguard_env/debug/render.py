"""A GIF of the last steps before a fault."""

import os
from typing import Any

import numpy as np

from ..errors import NanGuardError
from . import envs
from .rehearsal import Rehearsal
from .replay import Replay, undisturbing

FRAMES = 100


def render(replay: Replay, path: str | os.PathLike[str]) -> int:
    """Write the GIF of a replay that has run. Returns the number of frames."""
    from PIL import Image

    script, frames = replay.script, []
    with undisturbing():
        env = replay.factory()
        try:
            metadata = getattr(env.unwrapped, "metadata", {})
            if "rgb_array" not in metadata.get("render_modes", ()):
                raise NanGuardError("The env cannot render: it has no 'rgb_array' render mode.")
            env.unwrapped.render_mode = "rgb_array"
            rehearsal = Rehearsal(env, script)
            for call in range(replay.first_call, script.last + 1):
                faults = rehearsal.perform(call)
                if call >= max(script.last_reset, script.last + 1 - FRAMES):
                    frames += [Image.fromarray(frame) for frame in _frame(env, bool(faults))]
        finally:
            envs.release(env, replay.factory)
    if not frames:
        raise NanGuardError("The env rendered no frame before the fault.")
    pause = max(1000 // int(metadata.get("render_fps") or 30), 20)
    durations = [pause] * (len(frames) - 1) + [1500]  # the last one stays, to be looked at
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return len(frames)


def _frame(env: Any, is_faulty: bool) -> list[np.ndarray]:
    try:
        frame = env.unwrapped.render()
    except Exception:
        if is_faulty:  # few renderers can draw at NaN
            return []
        raise
    return [] if frame is None else [np.asarray(frame, np.uint8)]
