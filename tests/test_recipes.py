import codecs
import re
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import seeded, start, wait

from redistill import RedistillError
from redistill.recipe.loading import layer, load_recipe, shipped_recipes, to_yaml
from redistill.recipe.presets import METHODS
from redistill.recipe.schema import DEFAULTS
from redistill.recipe.text import read_assignment

SAVERS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "wider indents": lambda text: text.replace("\n  ", "\n    ").encode(),
    "no-break spaces": lambda text: text.replace("\n  ", "\n\xa0\xa0").replace("base: ", "base:\xa0").encode(),
    "document marker": lambda text: f"---\n{text}".encode(),
}


def read(text):
    Path("r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe("r.yaml", "run")


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_is_the_same_however_it_is_saved(name):
    expected = load_recipe(name, "run")
    for save in SAVERS.values():
        assert read(save(shipped_recipes()[name].read_text())) == expected
    assert read(to_yaml(expected)) == expected


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("train.lr", "1e-3", 0.001),
        ("recover.iterations", "1_000", 1000),
        ("recover.iterations", "1e3", 1000),
        ("recover.ipc", "010", 10),
        ("relabel.mix", "CutMix", "cutmix"),
        ("relabel.mix", "None", "none"),
        ("relabel.mix", "null", "none"),
        ("runtime.compile", "off", False),
        ("runtime.compile", "Auto", "auto"),
        ("teacher.weights", "None", None),
        ("data.train", "2024", "2024"),
        ("data.train", "no", "no"),
        ("data.train", "~/photos", str(Path.home() / "photos")),
        ("data.channels", "1", 1),
        ("recover.classes", "[0, 217, 482]", [0, 217, 482]),
        ("relabel.crop_scale", "[5e-1, 1]", [0.5, 1.0]),
    ],
)
def test_a_keys_type_decides_how_its_text_is_read(key, text, meant):
    section, name = key.split(".")
    assert read(f"{section}:\n  {name}: {text}\n").flat()[key] == meant
    assert load_recipe("custom", None, [layer([read_assignment(f"{key}={text}")], "--set")]).flat()[key] == meant


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("recover:\n  ipcs: 1\n", ["line 2", "recover.ipcs", "is recover.ipc"]),
        ("ipc: 1\n", ["line 1", "is recover.ipc"]),
        ("seed: 1\nseed: 2\n", ["line 2", "twice"]),
        ("train:\n  lr: 1\ntrain.lr: 2\n", ["line 3", "twice"]),
        ("train:\n\tlr: 1\n", ["line 2", "tab"]),
        ("recover:\n  ipc: 0\n", ["line 2", "recover.ipc", "greater than 0"]),
        ("recover:\n  ipc: 1.5\n", ["line 2", "integer"]),
        ("train:\n  lr: .nan\n", ["line 2", "train.lr"]),
        ("train:\n  lr: inf\n", ["line 2", "train.lr"]),
        ("train:\n  epochs: yes\n", ["line 2", "train.epochs", "integer"]),
        ("relabel:\n  mix: blend\n", ["'cutmix', 'mixup' or 'none'"]),
        ("relabel:\n  crop_scale: [1, 0.5]\n", ["smaller number"]),
        ("relabel:\n  batch_size: 2\n  repetitions: 3\n", ["repetitions (3)"]),
        ("recover:\n  method: rdde\n", ["line 2", "is rded"]),
        ("recover:\n  jitter: [0, 1e30]\n", ["line 2", "recover.jitter"]),
        ("data:\n  cache_mb: 1e308\n", ["line 2", "data.cache_mb"]),
        ("train: 5\n", ["line 1", "section"]),
        ("base: r.yaml\n", ["cycle"]),
        ("base: nowhere\n", ["line 1", "nowhere", "quickstart"]),
        ("seed: !!python/object/apply:os.getpid []\n", ["line 1", "tag"]),
        ("```yaml\nseed: 1\n```\n", ["line 1", "Markdown"]),
        ("? [a]\n: 1\n", ["line 1", "key"]),
        ("- 1\n", ["key: value"]),
        ("", ["empty"]),
        ("data:\n  train: caf\xe9\n".encode("latin-1"), ["line 2", "UTF-8"]),
        pytest.param("#" * 2**20 + "\nseed: 1", ["1 MB"], id="large"),
        pytest.param("seed: " + "[" * 5000, ["nested"], id="deep"),
        pytest.param("seed: &a [*a]", ["aliases"], id="recursive"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 50}]\n" for n in range(9)),
            ["aliases"],
            id="bomb",
        ),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(text, words):
    with pytest.raises(RedistillError) as error:
        read(text)
    assert all(word in str(error.value) for word in words), error.value


def test_python_overrides_are_typed_too():
    assert load_recipe("custom", None, {"recover": {"ipc": 5}, "relabel.mix": None}).relabel.mix == "none"
    with pytest.raises(RedistillError, match=r"train\.epochs"):
        load_recipe("custom", None, {"train.epochs": True})


def test_a_base_is_found_beside_its_recipe_and_overridden():
    Path("in").mkdir()
    Path("in/parent.yaml").write_text("base: quickstart\nseed: 3\ntrain:\n  lr: 0.5\n")
    Path("in/child.yaml").write_text("base: parent.yaml\ntrain:\n  lr: 0.25\n")
    recipe = load_recipe("in/child.yaml")
    assert (recipe.seed, recipe.train.lr, recipe.train.temperature) == (3, 0.25, 4)
    assert recipe.run_dir == Path("runs/child")


@pytest.mark.parametrize("method", [*METHODS])
def test_choosing_a_method_undoes_the_parts_of_another(method):
    Path("saved.yaml").write_text(to_yaml(load_recipe("custom", None, {"recover.method": "fadrm"})))
    changed = load_recipe("saved.yaml", None, {"recover.method": method})
    assert changed.recover == load_recipe("custom", None, {"recover.method": method}).recover


def test_naming_folders_displaces_a_named_data_set():
    assert load_recipe("quickstart", None, {"data.train": "photos"}).data.name is None
    assert load_recipe("quickstart", None, {"data.val": "photos"}).data.name == "fashion-mnist-subset"


@seeded
@given(
    st.sampled_from(sorted(shipped_recipes())), st.lists(st.tuples(st.integers(0), st.binary(max_size=4)), max_size=4)
)
def test_a_damaged_recipe_loads_or_is_refused(name, edits):
    data = shipped_recipes()[name].read_bytes()
    for at, junk in edits:
        data = data[: at % len(data)] + junk + data[at % len(data) + 1 :]
    with suppress(RedistillError):
        recipe = read(data)
        assert read(to_yaml(recipe)) == recipe


def outcome(load, *arguments):
    try:
        return load(*arguments)
    except RedistillError:
        return "refused"


@seeded
@given(st.sampled_from([*DEFAULTS, "base", "data"]), st.text("[]{}:,-.&*!'\"~_019aen \0\\", max_size=10))
def test_any_text_for_any_key_is_refused_or_gives_a_recipe_that_can_be_saved(key, text):
    from_file = outcome(read, f"{key}: {text}")
    from_set = outcome(lambda: load_recipe("custom", "run", [layer([read_assignment(f"{key}={text}")], "--set")]))
    for recipe in (from_file, from_set):
        assert recipe == "refused" or read(to_yaml(recipe)).flat() == recipe.flat()


@pytest.mark.parametrize(("key", "kind"), [("recover.iterations", int), ("train.lr", float)])
def test_a_number_is_read_as_python_reads_it(key, kind):
    for parts in product(["0", "-3", "+7", "012", "1_500"], ["", ".", ".0", ".25"], ["", "e2", "E-2"]):
        number = float(text := "".join(parts))
        recipe = outcome(read, f"{key}: {text}")
        if number > 0 and kind(number) == number:
            assert recipe.flat()[key] == number, text
        else:
            assert recipe == "refused", text


def test_names_survive_a_terminal_that_cannot_show_them(config):
    read("data:\n  train: Zoë\xa0B\n")
    assert "Zoë" in wait(start("-m", "redistill", "recipes", "r.yaml", PYTHONIOENCODING="ascii"))
    assert load_recipe("r.yaml").data.train == Path("Zoë\xa0B")
    command = ["-m", "redistill", "run", "--config", config, "--run-dir", "Zoë"]
    assert "Zo\\xeb/student" in wait(start(*command, PYTHONIOENCODING="ascii"))


def test_help_and_a_refused_recipe_do_not_import_torch():
    for arguments, status in ((["--help"], 0), (["recipes"], 0), (["run", "--set", "recover.ipc=0"], 2)):
        imports = wait(start("-X", "importtime", "-m", "redistill", *arguments), status)
        assert "redistill.cli" in imports and " torch" not in imports.replace("torchrun", "")


def test_a_key_is_explained_from_the_schema(cli, refused):
    assert "default: 0.003" in (printed := cli("recipes", "--explain", "squeeze.lr")) and "learning rate" in printed
    assert "One of: cutmix, mixup, none" in " ".join(cli("recipes", "--explain", "relabel").split())
    assert "is recover.ipc" in refused("recipes", "--explain", "recover.icp")


def test_every_shipped_recipe_says_what_to_expect(cli):
    listing = re.split(r"\n(?=\S)", cli("recipes").strip())
    assert [entry.split()[0] for entry in listing] == list(shipped_recipes())
    assert [entry for entry in listing if not all(f" {fact}: " in entry for fact in ("data", "paper", "ours"))] == []
