"""What happens to a run folder over its life: reruns, changes, damage and moves."""

import errno
import json
import os
import shutil
import stat
from collections import namedtuple
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from support import contents, flip_byte, make_images, results, seeded, sets, student
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import redistill
from redistill import RedistillError
from redistill.labels.store import LabelStore
from redistill.recipe.loading import load_recipe
from redistill.store.files import digest_of_json, locked
from redistill.tools.inspection import describe
from redistill.tools.run_folder import RunFolder

SHARD = "labels/batches-00000003-00000005.safetensors"
IMAGE = "images/bee/class001_id001.png"


def written_at(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def rewrite_manifest(path, change):
    """Edit a manifest and give it a matching digest, as another release or a careless tool might."""
    body = json.loads(path.read_text())
    del body["digest"]
    change(body)
    path.write_text(json.dumps({**body, "digest": digest_of_json(body)}))


def test_a_finished_run_is_left_alone_and_reported(cli, run_dir):
    before = written_at(run_dir)
    printed = cli("run", "--run-dir", run_dir)
    assert printed.count("done, in") == 4 and "student accuracy" in printed and "tensorboard --logdir" in printed
    assert written_at(run_dir) == before


@pytest.mark.parametrize(("classes", "is_shown"), [("abcde", False), ("abcdef", True)])
def test_top5_is_printed_only_if_it_can_miss(cli, config, tmp_path, classes, is_shown):
    train, val = make_images(tmp_path / "train", 3, classes), make_images(tmp_path / "val", 1, classes, seed=1)
    changes = {"data.train": train, "data.val": val, "recover.method": "random"}
    assert ("top-5" in cli("run", "--config", config, "--run-dir", "run", *sets(changes))) == is_shown


def test_stages_run_one_by_one_and_name_their_missing_input(cli, refused, config, finished, tmp_path):
    where = ["--config", config, "--run-dir", "run"]
    for stage, following in (("squeeze", "recover"), ("recover", "relabel"), ("relabel", "train")):
        assert f"redistill {stage}" in refused(following, *where)
        cli(stage, *where)
    cli("train", *where)
    assert results(tmp_path / "run") == results(finished)


def test_the_saved_recipe_gives_the_same_run_again(cli, finished, tmp_path):
    cli("run", "--config", finished / "recipe.yaml", "--run-dir", "again")
    assert results(tmp_path / "again") == results(finished)
    assert str(finished) not in (finished / "recipe.yaml").read_text()


def test_a_dry_run_prints_the_needs_and_writes_nothing(cli, config, tmp_path):
    printed = cli("run", "--config", config, "--dry-run")
    assert printed.count("will run") == printed.count("disk") == printed.count("cache") == 4
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "mistake", ["train.model=resnet19", "train.epochs=5", "data.val=nowhere", "recover.classes=[7]"]
)
def test_a_late_stages_mistake_is_refused_before_any_work(refused, config, tmp_path, mistake):
    assert mistake.split("=")[1].strip("[]") in refused("run", "--config", config, "--set", mistake)
    assert not any(tmp_path.iterdir())


def test_other_settings_are_refused_and_overwrite_redoes_only_what_is_ours(cli, refused, run_dir):
    for name in ("images/notes.txt", "images/ant/notes.txt", "labels/mine.safetensors"):
        (run_dir / name).write_text("mine")
    before, teacher = contents(run_dir), written_at(run_dir / "teacher")
    message = refused("run", "--run-dir", run_dir, "--set", "recover.lr=0.1", "recover.format=jpeg")
    assert "recover.lr was 0.25, and is now 0.1" in message and "--overwrite" in message
    assert contents(run_dir) == before
    printed = cli("run", "--run-dir", run_dir, "--set", "recover.format=jpeg", "--overwrite")
    assert printed.count("will redo") == 3 and written_at(run_dir / "teacher") == teacher
    assert list(contents(run_dir).values()).count(b"mine") == 3 and not contents(run_dir / "images", "*.png")


def test_changed_real_images_make_the_teacher_stale(refused, data, run_dir, tmp_path):
    copy = shutil.copytree(data / "train", tmp_path / "moved")
    assert redistill.run(None, run_dir, {"data.train": copy, "runtime.workers": 1}).val_images == 15
    shutil.copy(copy / "ant/000.png", copy / "ant/001.png")
    assert "input changed: the real images" in refused("run", "--run-dir", run_dir, "--set", f"data.train={copy}")


def test_other_validation_images_only_validate_again(tmp_path, run_dir, finished):
    assert redistill.run(None, run_dir, {"data.val": make_images(tmp_path / "other", 2, seed=2)}).val_images == 6
    assert contents(run_dir / "student", "model*") == contents(finished / "student", "model*")


def test_more_epochs_and_a_larger_ipc_extend_what_is_there(cli, refused, config, run_dir, tmp_path):
    first_shard, image = (written_at(run_dir)[run_dir / name] for name in (SHARD, IMAGE))
    cli("relabel", "--run-dir", run_dir, "--set", "relabel.epochs=6")
    assert (run_dir / SHARD).stat().st_mtime_ns == first_shard
    assert "relabel.epochs was 6, and is now 5" in refused("relabel", "--run-dir", run_dir, "--set", "relabel.epochs=5")
    cli("run", "--run-dir", run_dir, "--set", "recover.ipc=4", "--overwrite")
    assert (run_dir / IMAGE).stat().st_mtime_ns == image
    cli("run", "--run-dir", run_dir, "--set", "relabel.epochs=7", "relabel.shard_views=20", "--overwrite")
    cli("run", "--run-dir", run_dir, "--set", "relabel.epochs=9", "--overwrite")
    redistill.run(config, "fresh", {"recover.ipc": 4, "relabel.epochs": 9, "relabel.shard_views": 20})
    assert results(run_dir) == results(tmp_path / "fresh")


def test_a_larger_ipc_is_refused_when_it_would_change_the_batches(cli, refused, run_dir):
    cli("recover", "--run-dir", run_dir, "--set", "recover.batch_size=6", "--overwrite")
    assert "other batches" in refused("recover", "--run-dir", run_dir, "--set", "recover.ipc=4")


def test_a_second_student_keeps_its_settings_in_its_own_folder(cli, run_dir, finished):
    cli("train", "--run-dir", run_dir, *sets({"train.dir": run_dir / "second", "train.lr": 0.5}))
    assert load_recipe(run_dir / "second/recipe.yaml").train.lr == 0.5
    assert contents(run_dir, "recipe.yaml")["recipe.yaml"] == (finished / "recipe.yaml").read_bytes()
    assert results(run_dir) == results(finished)


def edit_pixel(path):
    image = Image.open(path)
    image.putpixel((0, 0), tuple(255 - value for value in image.getpixel((0, 0))))
    image.save(path)


IMAGE_CHANGES = {
    "added": lambda path: shutil.copy(path, path.with_name("class001_id001 copy.png")),
    "removed": lambda path: path.unlink(),
    "renamed": lambda path: path.rename(path.with_name("other.png")),
    "edited": edit_pixel,
    "one byte": lambda path: flip_byte(path, 100),
}


@pytest.mark.parametrize("change", IMAGE_CHANGES)
def test_a_changed_image_is_refused_by_name(refused, run_dir, change):
    IMAGE_CHANGES[change](run_dir / IMAGE)
    before = contents(run_dir)
    for command in (["run"], ["train"], ["train", "--set", "train.dir=second"]):
        assert "class001_id001" in refused(*command, "--run-dir", run_dir)
    assert "class001_id001" in refused("verify", run_dir)
    with pytest.raises(RedistillError, match="class001_id001"):
        list(redistill.replay(run_dir / "images", run_dir / "labels", workers=1, cache_mb=0))
    assert contents(run_dir) == before


SHARD_DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-7]),
    "flipped": flip_byte,
}


@pytest.mark.parametrize("damage", SHARD_DAMAGE)
def test_a_damaged_shard_is_never_trained_on_and_is_rebuilt_alone(cli, refused, run_dir, finished, damage):
    SHARD_DAMAGE[damage](run_dir / SHARD)
    others = {path: at for path, at in written_at(run_dir / "labels").items() if "batches" in path.name}
    assert SHARD in refused("train", "--run-dir", run_dir, "--set", "train.dir=second", "runtime.workers=1")
    assert SHARD in refused("verify", run_dir)
    cli("relabel", "--run-dir", run_dir)
    assert results(run_dir) == results(finished)
    assert {path for path, at in others.items() if path.stat().st_mtime_ns != at} <= {run_dir / SHARD}
    assert cli("run", "--run-dir", run_dir).count("done, in") == 4


def test_no_flipped_byte_of_a_shard_changes_what_is_read(run_dir):
    expected = [(plan.pack(), logits.tobytes()) for plan, logits in LabelStore(run_dir / "labels")]
    for at in range((run_dir / SHARD).stat().st_size):
        flip_byte(run_dir / SHARD, at)
        with suppress(RedistillError):
            assert [(plan.pack(), logits.tobytes()) for plan, logits in LabelStore(run_dir / "labels")] == expected
        flip_byte(run_dir / SHARD, at)


def test_a_sound_shard_in_the_wrong_place_is_refused(run_dir):
    shutil.copy(run_dir / "labels/batches-00000000-00000002.safetensors", run_dir / SHARD)
    with pytest.raises(RedistillError, match="00000003"):
        list(LabelStore(run_dir / "labels"))


def test_verify_recomputes_logits_and_notices_another_teacher(cli, refused, config, run_dir):
    assert cli("verify", run_dir, "--teacher").count("match their digests") == 4
    assert "agree" in cli("verify", run_dir / "labels", "--teacher")
    cli("squeeze", "--config", config, "--run-dir", "other", "--set", "seed=1", "squeeze.epochs=1")
    assert "another teacher" in refused("verify", run_dir, "--teacher", "--set", "squeeze.dir=other/teacher")


def test_a_published_folder_trains_a_student_without_teacher_or_real_data(cli, config, finished, tmp_path):
    for name in ("images", "labels"):
        shutil.copytree(finished / name, tmp_path / "published" / name)
    report = redistill.run(config, "published", {"data.train": None})
    assert report.val_images == 15 and not (tmp_path / "published/teacher").exists()
    torch.testing.assert_close(student(tmp_path / "published"), student(finished), rtol=0, atol=0)
    found = json.loads(cli("inspect", "published", "--json"))
    assert found["images"]["settings"]["recover.method"] == "sre2l"
    assert (found["labels"]["teacher"], found["labels"]["batch_size"], found["labels"]["mix"]) == (
        "convnet",
        4,
        "cutmix",
    )


def test_inspect_prints_and_draws(cli, refused, finished, tmp_path):
    assert "recover.iterations: 6" in cli("inspect", finished, "--picture", "images.png")
    cli("inspect", finished / "labels", "--picture", "batch.png")
    assert all(Image.open(tmp_path / name).width > 300 for name in ("images.png", "batch.png"))
    assert "neither a run folder" in refused("inspect", tmp_path)


def test_files_follow_the_umask(config, tmp_path):
    previous = os.umask(0o027)
    try:
        redistill.run(config, "run")
    finally:
        os.umask(previous)
    assert {stat.S_IMODE((tmp_path / "run" / name).stat().st_mode) for name in contents(tmp_path / "run")} == {0o640}


@pytest.mark.parametrize("name", ["teacher/model.safetensors", "labels/manifest.json", "student/report.json"])
def test_the_users_own_files_are_never_written_over(refused, config, tmp_path, name):
    (tmp_path / "run" / name).parent.mkdir(parents=True)
    (tmp_path / "run" / name).write_text('{"mine": 1}')
    assert name.split("/")[1] in refused("run", "--config", config, "--run-dir", "run", "--overwrite")
    assert contents(tmp_path / "run") == {name: b'{"mine": 1}'}


def test_the_users_own_image_folder_is_only_read(cli, refused, run_dir, tmp_path):
    mine = make_images(tmp_path / "mine", 5, seed=7)
    before, where = written_at(mine), ["--run-dir", run_dir, "--set", f"recover.dir={mine}", "--overwrite"]
    assert "only read" in refused("recover", *where)
    assert "15 images" in cli("run", *where)
    assert written_at(mine) == before


def test_a_newer_format_says_to_upgrade(refused, run_dir):
    rewrite_manifest(run_dir / "labels/manifest.json", lambda body: body.update(version=99))
    assert "Upgrade" in refused("train", "--run-dir", run_dir)


def test_a_manifest_cannot_make_overwrite_delete_outside_its_folder(refused, run_dir):
    rewrite_manifest(run_dir / "student/manifest.json", lambda body: body["files"].update({"../recipe.yaml": [1, "0"]}))
    assert "damaged" in refused("train", "--run-dir", run_dir, "--overwrite")
    assert (run_dir / "recipe.yaml").exists()


def test_a_second_run_on_one_folder_refuses(refused, config, tmp_path):
    with locked(tmp_path / "run"):
        assert "another run" in refused("run", "--config", config, "--run-dir", "run")


def test_too_little_disk_is_refused_with_the_size(refused, run_dir, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(10**6))
    message = refused("relabel", "--run-dir", run_dir, "--set", "relabel.epochs=100000")
    assert 900_000 * 12 < 1e6 * float(message.split("needs ")[1].split(" MB")[0]) < 1e8 and "1.0 MB free" in message


@pytest.mark.parametrize("writes", [3, 9, 18, 26])
def test_a_disk_that_fills_stops_cleanly_and_the_run_resumes(
    cli, refused, config, finished, tmp_path, monkeypatch, writes
):
    real, calls = os.fsync, []

    def filling(descriptor):
        calls.append(stat.S_ISREG(os.fstat(descriptor).st_mode))
        if sum(calls) > writes:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        assert "disk is full" in refused("run", "--config", config, "--run-dir", "run")
    cli("run", "--config", config, "--run-dir", "run")
    assert results(tmp_path / "run") == results(finished)


@pytest.mark.parametrize("stage", ["train", "recover"])
def test_a_nan_stops_the_run_and_names_the_settings(refused, run_dir, stage):
    changes = {"train.lr": 1e12, "train.optimizer": "sgd", "recover.r_bn": 1e38, "runtime.checkpoint_seconds": 0}
    own = {key: value for key, value in changes.items() if key.startswith((stage, "runtime"))}
    message = refused(stage, "--run-dir", run_dir, "--overwrite", *sets(own))
    assert "NaN or infinite" in message and f"{stage}.lr" in message
    if stage == "train":
        (checkpoint,) = (run_dir / "student").glob(".checkpoint*")
        assert all(t.isfinite().all() for t in load_file(checkpoint).values())


@pytest.mark.parametrize(
    ("failure", "setting"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "train.accumulation"),
        (RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2_0>"), "runtime.workers=0"),
        (OSError(errno.EMFILE, "Too many open files"), "ulimit -n"),
    ],
)
def test_running_out_of_something_names_the_setting_that_helps(refused, run_dir, monkeypatch, failure, setting):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr("redistill.training.learner.Learner.__call__", fail)
    assert setting in refused("train", "--run-dir", run_dir, "--set", "train.dir=second")


def test_tensorboard_and_the_jsonl_files_hold_the_same_numbers(finished):
    expected = {
        "squeeze": ({"loss", "lr", "top1", "top5", "balanced_top1"}, ["batch", "confusion"]),
        "recover": ({"loss", "cross_entropy", "statistics", "lr"}, ["images"]),
        "relabel": ({"confidence"}, ["batch"]),
        "train": ({"loss", "lr", "top1", "top5", "balanced_top1"}, ["batch", "confusion"]),
    }
    for stage, (names, pictures) in expected.items():
        events = EventAccumulator(str(finished / "tensorboard" / stage)).Reload()
        rows = [json.loads(line) for line in (finished / "metrics" / f"{stage}.jsonl").read_text().splitlines()]
        assert set(events.Tags()["scalars"]) == {f"{stage}/{name}" for name in {*names, "images_per_second"}}
        assert events.Tags()["images"] == [f"{stage}/{picture}" for picture in pictures]
        assert events.Tags()["tensors"] == ["recipe/text_summary"]
        for name in names:
            logged = {event.step: event.value for event in events.Scalars(f"{stage}/{name}")}
            assert logged == pytest.approx({row["step"]: row[name] for row in rows if name in row})


JSON_VALUES = st.sampled_from([None, True, -1, 0, 2, 10**30, 1.5, "", "x", "../x", [], [1], [[1]], {}, {"a": 1}])


@seeded
@given(
    st.sampled_from(["teacher", "images", "labels", "student"]),
    st.lists(st.integers(0), min_size=4),
    JSON_VALUES,
    st.booleans(),
)
def test_a_damaged_manifest_is_read_or_refused(run_dir, finished, kind, path, value, keep_digest):
    def damage(node):
        for depth, choice in enumerate(path):
            keys = list(node) if isinstance(node, dict) else range(len(node))
            key = keys[choice % len(keys)]
            if not isinstance(node[key], dict | list) or not node[key] or depth == path[-1] % 4:
                node[key] = value
                return
            node = node[key]

    manifest = run_dir / kind / "manifest.json"
    if keep_digest:
        rewrite_manifest(manifest, damage)
    else:
        flip_byte(manifest, path[0] % manifest.stat().st_size)
    with suppress(RedistillError):
        assert describe(RunFolder(run_dir))
    with suppress(RedistillError):
        assert len(next(iter(redistill.replay(run_dir / "images", run_dir / "labels"))).images) == 4
    shutil.copy(finished / kind / "manifest.json", manifest)


def test_missing_weights_never_become_the_teacher_of_stored_labels(refused, run_dir):
    before = (run_dir / "recipe.yaml").read_text()
    changes = ["--set", "teacher.weights=gone.safetensors", "train.lr=0.1", "--overwrite"]
    assert "gone.safetensors" in refused("train", "--run-dir", run_dir, *changes)
    assert (run_dir / "recipe.yaml").read_text() == before
