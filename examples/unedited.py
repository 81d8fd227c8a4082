"""A script that knows nothing of the package. It dies bare, and not under `nanguard run`."""

import numpy as np
from tank import Tank

env, total = Tank(), 0.0
for episode in range(8):
    observation, _ = env.reset(seed=episode)
    target, ended = 5 if episode % 3 else -1, False  # now and then it drains the tank
    while not ended:
        action = np.clip([target - observation[0] + 0.3 * observation[1]], 0, 2)
        if np.isnan(action).any():
            raise ValueError("The controller's action is NaN.")
        observation, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + reward, terminated or truncated
print(f"The controller earned {total:.0f}.")
