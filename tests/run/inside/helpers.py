import contextlib

from nanguard_env import ledger
from nanguard_env.run import hooks
from nanguard_env.run.calls import Call, running
from nanguard_env.run.summary import summary as summary_of


def summary():
    """What the command would say, if the run ended now."""
    return summary_of(ledger.read(ledger.folder), hooks.settings)


def give(**options):
    """As if the command had been given these."""
    for name, value in options.items():
        hooks.settings["learner" if name in ("max_skips", "max_log_std") else "options"][name] = (
            value
        )


@contextlib.contextmanager
def unguarded():
    """Envs run as they would without the command."""
    running.call = Call(None, None, (), {})
    try:
        yield
    finally:
        running.call = None
