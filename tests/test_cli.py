"""The command line: dispatch, flag parsing, exit statuses and lazy imports."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PROGRAM, ROOT, TINY, format_flags, write_dataset

from recbole_kgil.cli import main
from recbole_kgil.cli.commands import COMMANDS
from recbole_kgil.cli.parsing import CommandParser
from recbole_kgil.errors import OptionError
from recbole_kgil.options.kgil import KGILOptions


def test_training_imports_only_what_it_uses_and_evaluate_repeats_its_metrics(tmp_path, capsys):
    Path("a.yaml").write_text("epochs: 9\nn_envs: 2\n")
    Path("b.yaml").write_text("seed: 5\n")
    arguments = format_flags(TINY | write_dataset(tmp_path) | {"show_progress": True})
    arguments += ["--config_files", "a.yaml", "b.yaml", "--output-dir", "run", "--use_kg"]
    program = [sys.executable, "-X", "importtime", PROGRAM[1], *arguments]
    process = subprocess.run(program, capture_output=True, text=True, check=True)
    imports = re.findall(r"import time:.*\| +(\S+)", process.stderr)
    assert "torch" in imports and not {*imports} & {"ray", "optuna", "matplotlib", "sklearn"}
    assert "Best epoch" in process.stderr and "Warning" not in process.stderr
    result = json.loads(process.stdout)
    assert result == json.loads(Path("run/result.json").read_text()) and result["seed"] == 5
    assert "epochs: 2\n" in Path("run/config.yaml").read_text()
    assert main(["evaluate", "run"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == result["test"]


def test_check_prints_one_json_object(tmp_path, capsys):
    assert main(["check", "--json", *format_flags(write_dataset(tmp_path))]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["users"], report["interactions"], report["warnings"]) == (7, 63, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epoch=3"], "Did you mean epochs?"),
        (["--epochs=1", "--epochs", "2"], "--epochs is given twice"),
        (["--learning_rate", "-1"], "learning_rate=-1: must be a number, above 0"),
        (["--config_files", "absent.yaml"], "Cannot read the config file absent.yaml"),
        (["--dataset=lastfm"], "ml-100k needs no download"),
        (["--output_dir"], "--output_dir needs a value"),
        (["--resume=nowhere"], "is missing"),
        (["check", "--import"], "--import needs a module"),
        (["audience", "nowhere"], "audience needs items"),
        (["chek"], "Did you mean check?"),
        (["convert", "nowhere", "--name=x"], "nowhere is not a directory"),
        (["convert", "."], "required: --name"),
        (["convert", "--name=x", "--interactions=a.csv"], "Cannot read a.csv"),
        (["recommend", "nowhere", "--k=0"], "k=0: must be a whole number, at least 1"),
        (["evaluate", "nowhere", "--epochs=3"], "epochs cannot be given"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_usage_error_exits_with_2_and_a_message(capsys, arguments, message):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out and "Traceback" not in output.err
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (["--use_kg", "RUN"], {"use_kg": "true"}),
        (["RUN", "--use-kg"], {"use_kg": "true"}),
        (["--use_kg", "False", "RUN"], {"use_kg": "False"}),
        (["--seed", "-1", "RUN", "--topk=[1, 2]"], {"seed": "-1", "topk": "[1, 2]"}),
        (["--dataset=a-b=c", "--any-key", "x", "RUN"], {"dataset": "a-b=c", "any_key": "x"}),
        (["--dataset=", "RUN"], {"dataset": ""}),
    ],
    ids=str,
)
def test_flags_do_not_consume_a_positional_argument(arguments, options):
    parser = CommandParser("command", "")
    parser.add_argument("run")
    parser.add_options(KGILOptions)
    args, parsed = parser.parse_with_options(arguments)
    assert (args.run, parsed) == ("RUN", options)


def _allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


def _fail_on_cuda(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")


@pytest.mark.parametrize(
    ("failure", "device"), [(_allocate_too_much, "machine"), (_fail_on_cuda, "GPU")]
)
def test_out_of_memory_is_reported_without_a_traceback(monkeypatch, capsys, failure, device):
    monkeypatch.setattr("recbole_kgil.runs.train.train_new_run", failure)
    assert main([]) == 2
    assert f"The {device} is out of memory." in capsys.readouterr().err


def test_import_loads_the_users_module_before_any_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("greeting.py").write_text("import sys; print('imported', file=sys.stderr)")
    flags = format_flags(write_dataset(tmp_path))
    assert main(["--import", "greeting.py", "check", "--json", *flags]) == 0
    output = capsys.readouterr()
    assert "imported" in output.err and json.loads(output.out)["users"] == 7


def test_an_error_message_has_no_database_password(capsys):
    assert main(["audit", "run", "postgresql://ann:secret@localhost/shop#lists"]) == 2
    assert "secret" not in capsys.readouterr().err


def test_debug_shows_the_traceback():
    with pytest.raises(OptionError):
        main(["--epoch=3", "--debug"])


WITHOUT_TORCH = """
import contextlib, json, sys
from recbole_kgil.cli import main
for arguments in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit):
        main(arguments)
    assert "torch" not in sys.modules, arguments
"""


def test_help_and_usage_errors_do_not_import_torch():
    help_commands = [["--help"], *([command, "--help"] for command in COMMANDS)]
    invalid_commands = [["--epoch=3"], ["tune", "--epoch=3"], ["study", "noise", "--epoch=3"]]
    program = [sys.executable, "-c", WITHOUT_TORCH, json.dumps(help_commands + invalid_commands)]
    process = subprocess.run(program, capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("usage: recbole-kgil") == len(help_commands)
    assert process.stderr.count("Did you mean") == len(invalid_commands)


def test_the_evaluation_benchmark_agrees_with_its_reference(planted):
    arguments = ["evaluate", "--output=out.json", "--dataset=planted"]
    script = [sys.executable, ROOT / "benchmarks" / "run.py", *arguments]
    subprocess.run([*script, f"--data_path={planted['data_path']}"], check=True)
    rows = json.loads(Path("out.json").read_text())
    assert [(row["case"], row["agrees"]) for row in rows] == [("evaluate", True)]
