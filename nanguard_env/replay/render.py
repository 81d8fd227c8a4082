"""Drawing the last steps of a replay as a GIF."""

from typing import IO

import gymnasium as gym
import numpy as np

from ..errors import NanGuardError
from .run import Replay

FRAMES = 100


def render(replay: Replay, file: IO[bytes]) -> int:
    """Write a GIF of the last steps of a replay that has run. Returns the number of frames."""
    from PIL import Image

    recording, frames = replay.recording, []
    first_frame = max(recording.last_reset, len(recording) - FRAMES)
    with replay.player("Rendering") as player:
        env = player.env.unwrapped
        metadata = getattr(env, "metadata", {})
        if "rgb_array" not in metadata.get("render_modes", ()):
            raise NanGuardError("The env cannot render: it has no 'rgb_array' render mode.")
        env.render_mode = "rgb_array"
        player.play_all(recording[replay.plan.start : first_frame])
        for played in player.play(recording[first_frame:]):
            frames += [Image.fromarray(frame) for frame in _frame(env, bool(played.faults))]
    if not frames:
        raise NanGuardError("The env rendered no frame before the fault.")
    pause = max(1000 // int(metadata.get("render_fps") or 30), 20)
    durations = [pause] * (len(frames) - 1) + [1500]  # the last one stays, to be looked at
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return len(frames)


def _frame(env: gym.Env, is_faulty: bool) -> list[np.ndarray]:
    try:
        frame: object = env.render()
    except Exception:
        if is_faulty:  # few renderers can draw at NaN
            return []
        raise
    return [] if frame is None else [np.asarray(frame, np.uint8)]
