from pathlib import Path

from nanguard_env.integrations import rllib, sb3, torch

from ..test_public_names import describe


def describe_all():
    return "".join(map(describe, (rllib, sb3, torch)))


def test_the_public_names_and_signatures_are_pinned():
    assert describe_all() == Path(__file__).with_name("public_names.txt").read_text()
