import subprocess
import sys

import pytest

from nesterov.lab.cli import main

BASE_INSTALL = """
import sys
for name in "torch jinja2 matplotlib mlxtend optuna pooch rich scipy sqlalchemy".split():
    sys.modules[name] = None
from nesterov.lab.cli import main
sys.exit(main())
"""


def without_extras(*arguments):
    return subprocess.run([sys.executable, "-c", BASE_INSTALL, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("subcommand", [[], ["reproduce"], ["compare"], ["paths"], ["bench"]])
def test_help_needs_no_extra(subcommand):
    result = without_extras(*subcommand, "--help")
    assert (result.returncode, result.stdout.split()[:2]) == (0, ["usage:", "nesterov"])


@pytest.mark.parametrize("arguments", [["reproduce"], ["compare", "task.py"], ["paths"], ["bench"]])
def test_a_missing_extra_gets_the_install_line(arguments):
    result = without_extras(*arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.endswith('pip install ".[lab]"')


@pytest.mark.parametrize("option", [["--epochs", "0"], ["--seeds", "-1"], ["--trials", "2"], ["--target", "nan"]])
def test_numbers_out_of_range_are_refused(option, capsys):
    with pytest.raises(SystemExit):
        main(["compare", "task.py", *option])
    assert f"argument {option[0]}: must be" in capsys.readouterr().err
