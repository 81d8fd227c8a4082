"""Which statements of a script are run. Each marks itself by printing."""

import textwrap
from pathlib import Path

import pytest

from nanguard_env import NanGuardError
from nanguard_env.replay.rebuild.scripts import script_at


def value_of(source):
    Path("script.py").write_text(textwrap.dedent(source))
    return script_at(Path("script.py")).get("wanted")()


SCRIPTS = {
    "definitions": "A = 1\nprint('ran')\nB = A + 1\nC = print('ran')\ndef wanted(): return B",
    "changed in place": "A = []\nA.append(1)\nA[0] += 1\nprint('ran', A)\nwanted = lambda: A[0]",
    "loop": "A = 0\nfor _ in 'ab':\n    A += 1\ndef wanted(): return A",
    "branch": """
        import sys
        if sys.maxsize < 0:
            A = 1
        else:
            print('ran')
            A = 2
        def wanted(): return A
    """,
    "fallback": """
        try:
            from no_such_module import A
        except ImportError:
            A = 2
        finally:
            print('ran')
        def wanted(): return A
    """,
    "with": """
        import io
        with io.StringIO('2') as file:
            A = int(file.read())
            print('ran')
        def wanted(): return A
    """,
    "set in the main block": """
        def wanted(): return A
        if __name__ == '__main__':
            A = 2
            print('ran')
    """,
    "changed by training": """
        A = 2
        def wanted(): return A
        for A in range(9):
            env.step(print('ran'))
        A = 5
    """,
    "a needless import": "import no_such_module\nno_such_module.go()\nwanted = lambda: 2",
    "set by a function": """
        def set_up():
            global A
            A = 2
        set_up()
        def wanted(): return A
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_only_what_is_needed_is_run(name, capsys):
    assert value_of(SCRIPTS[name]) == 2
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("call", ["model.learn(9)", "model.save('x')", "fit()"])
def test_a_value_that_comes_from_training_is_refused(call):
    with pytest.raises(NanGuardError, match=r"script.py:2.*Move what the env needs"):
        value_of(f"def fit(): model.train()\nA = {call}\ndef wanted(): return A")


def test_a_script_that_exits_or_is_not_python_says_where():
    with pytest.raises(NanGuardError, match=r"script.py:2, which exits"):
        value_of("import sys\nA = sys.exit()\ndef wanted(): return A")
    with pytest.raises(NanGuardError, match=r"script.py:1 is not valid Python"):
        value_of("def wanted(:")
