"""The verdict on an error that nobody has caught."""

import sys
import weakref
from typing import Any

from .. import ledger
from ..errors import chosen_action
from .verdict import look, message

learners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The guards of learners that are at work, which know more than the frames do."""


def explain(error: BaseException) -> None:
    """Print it, if it is an error of bad numbers. That is no warning, which might raise."""
    if (death := look(error)) is None or chosen_action("") == "ignore" or sys.stderr is None:
        return
    diagnoses = list(learners.values())
    if not (diagnoses or death.env or death.weights or death.input or death.has_finite_pass):
        return  # it has nothing to do with an env or a policy
    text = diagnoses[-1].describe(death) if len(diagnoses) == 1 else message(death)
    ledger.enter(deaths={" ".join(text.split()): ""})
    print(f"nanguard_env: {text}", file=sys.stderr)
