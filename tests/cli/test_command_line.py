import subprocess
import sys

import pytest
from support import COMMAND, TESTS

from cogformers.cli.app import build_parser
from cogformers.train.lm.options import LMOptions


def test_every_field_is_an_option():
    args = build_parser().parse_args(["train", "lm", "--data", "a", "--output", "b", "--penalty", "0.5"])
    assert args.penalty == "0.5" and set(LMOptions.__struct_fields__) <= set(vars(args))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train lm --help", ""),
        ("train lm --data absent.txt --output x", "There is no file or folder absent.txt."),
        ("train lm --data . --output x --penalti 1", "Did you mean '--penalty'?"),
        ("train lm --data . --output x --max-steps 0", "max_steps cannot be '0'"),
        ("train classifier --data . --output x --condition tca-rsm", "Did you mean 'tca-rms'?"),
        ("--version", ""),
        ("train lm --data . --output x --penalty 1 --penalty 2", "--penalty takes one value, and is given twice."),
        ("train lm --data . --output x --set bf16=true --set bf16=false", "bf16 takes one value, and is given twice."),
        ("surprisal ./absent pyproject.toml", "There is no file or folder ./absent."),
        ("predict . absent.csv", "There is no file absent.csv."),
        ("study absent.yaml --output x", "There is no file absent.yaml."),
    ],
)
def test_help_and_mistakes_are_answered_without_importing_torch(line, message):
    command = [sys.executable, "-X", "importtime", COMMAND, *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=TESTS.parent)
    assert result.returncode == bool(message) and message in result.stderr
    assert not any(word in result.stderr for word in ("Traceback", " torch", " pandas"))
