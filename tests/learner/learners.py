import torch


def is_finite(state):
    """Whether every tensor or array in a nest of dicts and lists is."""
    if isinstance(state, dict | list | tuple):
        return all(map(is_finite, state.values() if isinstance(state, dict) else state))
    return not hasattr(state, "shape") or bool(torch.as_tensor(state).isfinite().all())


def spoil_gradient(parameter, at, value=float("nan")):
    """Make the parameter's gradient bad in the backward passes numbered in `at`."""
    passes = []

    def hook(gradient):
        passes.append(None)
        return torch.full_like(gradient, value) if len(passes) in at else gradient

    parameter.register_hook(hook)


WITHOUT_THE_PACKAGE = "import sys; sys.modules['nanguard_env'] = None\n"
