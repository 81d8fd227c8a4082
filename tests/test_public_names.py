"""Programs written against a release must keep working. Lines of public_names.txt may be added,
and gain optional parameters; none may be taken away."""

import dataclasses
import inspect
from pathlib import Path

import gymnasium as gym

import nanguard_env as ng
from nanguard_env.cli.arguments import parser


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def describe(module):
    lines = []
    for name in module.__all__:
        public = getattr(module, name)
        if not callable(public):
            lines.append(name)
        elif not inspect.isclass(public):
            lines.append(name + signature(public))
        elif issubclass(public, Exception):
            lines.append(f"{name}: {public.__base__.__name__}")
        else:
            members = [member for member in vars(public) if not member.startswith("_")]
            members = [m for m in members if not hasattr(gym.ObservationWrapper, m)]
            if dataclasses.is_dataclass(public):  # users get these, and do not make them
                members += [f.name for f in dataclasses.fields(public) if f.name[0] != "_"]
            elif name != "OptimizerGuard":
                lines.append(name + signature(public))
            lines += [f"{name}.{member}" for member in sorted(set(members))]
    return "".join(f"{line}\n" for line in lines)


def describe_command():
    commands = parser()._subparsers._group_actions[0].choices
    return "".join(
        f"nanguard {name} {' '.join((a.option_strings or [a.metavar])[-1] for a in one._actions)}\n"
        for name, one in commands.items()
    )


def test_the_public_names_and_signatures_are_pinned():
    pinned = Path(__file__).with_name("public_names.txt").read_text()
    assert describe(ng) + describe_command() == pinned


def test_every_public_name_and_member_has_a_docstring():
    publics = [getattr(ng, name) for name in ng.__all__ if name != "__version__"]
    members = [one for public in publics for name, one in vars(public).items() if name[0] != "_"]
    documented = [one for one in members if inspect.isfunction(one) or isinstance(one, property)]
    assert [one for one in publics + documented if not one.__doc__] == []
    assert not [one for one in publics if one.__doc__.startswith(f"{one.__name__}(")]  # dataclass's
