"""The project as a whole: its layers, packaging, scripts, manual and notebook."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, environment

from redistill.methods.registry import ALGORITHMS, LOSSES
from redistill.recipe.presets import METHODS
from redistill.recipe.reference import reference_page
from redistill.recipe.schema import DEFAULTS

SOURCE = ROOT / "src/redistill"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LAYERS = """__main__ cli api comparison tools upstream pipeline planning jobs engine stages methods training batches
fetcher labels sources store models runtime recipe errors"""


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    layers = LAYERS.split()
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        own = layers.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
        for module in (module for module in imports_of(path) if module.startswith("redistill.")):
            assert layers.index(module.split(".")[1]) >= own or module.endswith(".console"), f"{path} imports {module}"
    assert {module.split(".")[0] for module in imports_of(SOURCE / "fetcher.py")} <= {"torch", *sys.stdlib_module_names}


def test_stages_and_methods_import_no_bookkeeping():
    """Neither storage, planning and driving, nor ranks, signals and logs."""
    bookkeeping = "store planning jobs engine pipeline labels.store labels.writing runtime.ranks runtime.metrics"
    banned = (
        *(f"redistill.{name}" for name in f"{bookkeeping} runtime.signals runtime.console".split()),
        "safetensors",
    )
    for path in [*SOURCE.glob("stages/*.py"), *SOURCE.glob("methods/*.py")]:
        assert not [module for module in imports_of(path) if module.startswith((*banned, "torch.distributed"))], path


def test_no_generic_code_names_a_method():
    """The recipe's defaults and presets do, and the baselines are the methods `random` and `coreset`."""
    names = {*METHODS, *LOSSES.parts, *ALGORITHMS.parts, "learn_labels"} - {"random", "coreset", "default", "mosaic"}
    generic = [path for folder in ("stages", "engine", "jobs", "planning") for path in SOURCE.glob(f"{folder}/*.py")]
    generic += [SOURCE / f"methods/{name}.py" for name in ("context", "group", "grouping", "parts", "registry")]
    for path in [*generic, SOURCE / "pipeline.py", SOURCE / "recipe/loading.py", SOURCE / "tools/adding.py"]:
        texts = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not names & texts, path
        assert not {f"redistill.methods.{name}" for name in names} & set(imports_of(path)), path


def test_requirements_and_packages_match_the_project():
    lines = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert lines == PROJECT["project"]["dependencies"]
    packages = {".".join(path.parent.relative_to(SOURCE.parent).parts) for path in SOURCE.rglob("__init__.py")}
    assert packages <= set(PROJECT["tool"]["setuptools"]["packages"])


def test_the_page_of_keys_is_the_schemas():
    page = (ROOT / "docs/keys.md").read_text("utf-8")
    assert page == reference_page(), "run `redistill recipes --reference > docs/keys.md`"
    rows = dict(re.findall(r"^\| `(\S+)` \| .* \| (.*) \|$", page, re.MULTILINE))
    assert list(rows) == list(DEFAULTS) and all(meaning.endswith(".") for meaning in rows.values())


def test_the_manual_has_no_broken_link():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page} links to {target}"


@pytest.mark.parametrize("ranks", [1, 2])
def test_scripts_forward_their_arguments_from_any_directory(config, tmp_path, ranks):
    variables = environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", RANKS=ranks)
    command = ["bash", ROOT / "scripts/train.sh", "--config", config, "--run-dir", "it's a $run [1]"]
    printed = subprocess.run(command, env=variables, capture_output=True, text=True, check=True, timeout=240).stdout
    assert (tmp_path / "it's a $run [1]/student/report.json").exists() and ("cpu x 2" in printed) == (ranks == 2)


def test_the_notebook_runs_on_a_real_kernel():
    notebook = nbformat.read(ROOT / "examples/replay.ipynb", as_version=4)
    NotebookClient(notebook, timeout=240).execute(env=environment())
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    losses = [float(loss) for loss in re.findall(r"epoch \d+: loss (\S+)", printed)]
    assert len(losses) == 10 and losses[-1] < losses[0]
    assert "ValueError: config is not loaded" in printed and printed.count("4 images with the labels of epoch 1") == 2
