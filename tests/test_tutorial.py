"""The tutorial, run as it is written."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text("utf-8")


def extract_code(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_commands_run_as_written():
    Path("examples").symlink_to(ROOT / "examples")
    Path("bin").mkdir()
    program = Path("bin/recbole-kgil").absolute()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/run_recbole_kgil.py" "$@"\n')
    program.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = extract_code("sh").replace("8000", str(listener.getsockname()[1]))
    environment = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}", "no_proxy": "*"}
    stop_on_failure = "trap 'kill $(jobs -p)' ERR\n"
    command = ["bash", "-ec", stop_on_failure + script]
    output = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "user,rank,item,score\nada,1," in output and "← author ←" in output
    assert "<svg" in Path("why.html").read_text("utf-8")
    assert "user,rank,item,score,name,reason\nzoe,1," in output and '"run":"books-2"' in output
    response = json.loads(output[output.index('{"recommendations"') :])
    assert "warnings" not in response and len(response["recommendations"]) == 3
    history_titles = "The Amber Tower", "The Salt Atlas", "The Late Tide"
    assert all(
        any(title in row["reason"] for title in history_titles)
        for row in response["recommendations"]
    )


def test_the_python_runs_as_written():
    Path("examples").symlink_to(ROOT / "examples")
    *steps, last = extract_code("python").splitlines()
    namespace = {}
    exec("\n".join([*steps, f"lists = {last}"]), namespace)
    paperbacks = namespace["books"].query("format == 'paperback'")["book_id"]
    assert len(namespace["lists"]) == 10 and namespace["lists"]["item"].isin(paperbacks).all()
