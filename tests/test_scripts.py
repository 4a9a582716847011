"""The shell scripts' install and GPU check, in a copy of the clone's scripts, against a stand-in for Python."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT


@pytest.fixture
def script(tmp_path):
    """Runs a script. `answers` are the cases of a shell `case` over the stand-in's arguments."""
    shutil.copytree(ROOT / "scripts", clone := tmp_path / "a clone/scripts")
    (tests := clone.with_name("tests")).mkdir()
    (tests / "test_on_gpu.py").write_text(
        "@pytest.mark" + ".cuda"
    )  # In two parts, or gpu-check would take this file too.
    (tests / "test_elsewhere.py").write_text("import nbclient")

    def run(name, answers, *arguments, **variables):
        (python := tmp_path / "python").write_text(
            f'#!/bin/sh\necho "$*" >> "{tmp_path}/calls"\ncase "$*" in {answers} esac\n'
        )
        python.chmod(0o755)
        variables = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "RANKS": "1", **variables}
        done = subprocess.run(["bash", clone / name, *arguments], env=variables, capture_output=True, text=True)
        return done.returncode, done.stderr + done.stdout

    return run


@pytest.mark.parametrize("pip_status", [0, 1])
def test_the_install_is_brief_and_shows_the_end_of_its_log_if_it_fails(script, pip_status):
    answers = f"""*has_dependencies*) exit 1;; "-m venv"*) mkdir "$3/bin"; cp "$0" "$3/bin";;
        "-m pip install"*) seq -f "pip line %g" 220; exit {pip_status};; "-m redistill run") echo ran;;"""
    status, printed = script("train.sh", answers)
    assert Path("a clone/.venv/install.log").read_text().count("pip line") == 220
    if pip_status == 0:
        assert status == 0 and printed.endswith("\nran\n") and len(printed.splitlines()) == 4
    else:
        assert status == 2 and "pip line 220\nerror: the install failed" in printed and "pip line 1\n" not in printed


GPU = '*cuda.is_available*) echo "1 x H100";; *speed.py*) echo "| a row |";;'


def test_gpu_check_installs_nothing_and_goes_on_past_a_failure(script):
    answers = f'{GPU} *has_dependencies*) echo "timm>=9"; exit 1;; *test_kernel*) echo "bad pixels"; exit 1;;'
    status, _ = script("gpu-check.sh", answers, "the results")
    results, calls = Path("the results/results.md").read_text(), Path("calls").read_text()
    outcomes = [line[4 : line.index(" (")] for line in results.splitlines() if line.startswith("###")]
    assert outcomes == [
        "quickstart: passed",
        "best: passed",
        "kernel: failed",
        "tests: passed",
        "speed: passed",
        "speed-best: passed",
        "speed-compiled: passed",
        "best-graphs: passed",
    ]
    assert status == 1 and results.count("| a row |") == 2 and "bad pixels" in results and "timm>=9" in results
    assert "-m pip" not in calls and "-m cuda tests/test_on_gpu.py\n" in calls


def test_gpu_check_names_what_it_had_no_time_or_no_pytest_for(script):
    status, printed = script("gpu-check.sh", f"{GPU} *hypothesis*) exit 1;;", "out", CALL_SECONDS="0")
    assert status == 1 and "tests: skipped" in printed
    assert printed.endswith("out quickstart best speed speed-best speed-compiled best-graphs\n")
    status, printed = script("gpu-check.sh", GPU, "out", "speed")
    assert status == 0 and printed.count("###") == 1 and "speed: passed" in Path("out/results.md").read_text()


def test_gpu_check_rehearses_on_a_cpu_and_passes_no_gpu_test_there(script):
    status, printed = script("gpu-check.sh", '*cuda.is_available*) echo "NO GPU: none";;', "out")
    assert status == 0 and printed.count("since it needs a GPU") == 2 and printed.count(": passed") == 6
