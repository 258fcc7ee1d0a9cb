"""Nothing is replaced unasked, nothing foreign is replaced at all, and nothing half-written loads."""

import numpy as np
import pytest
import zarr

import tnd
from tests.support.oracles import planted
from tests.support.processes import snapshot


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tnd.svd(tnd.ingest(planted((6, 5, 4), 3), "x.zarr"), rank=1).save("model.zarr")
    tnd.ingest(np.ones((2, 2)), "other.zarr")
    zarr.create_array("foreign.zarr", data=np.ones((2, 2)))
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/chapter.tex").write_text("years of work")
    (tmp_path / "link.zarr").symlink_to("x.zarr")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("svd x.zarr --rank 2 -o model.zarr", "exists"),
        ("svd x.zarr --rank 2 -o thesis --overwrite", "never replaced"),
        ("svd x.zarr --rank 2 -o thesis/chapter.tex --overwrite", "never replaced"),
        ("svd x.zarr --rank 2 -o foreign.zarr --overwrite", "never replaced"),
        ("svd x.zarr --rank 2 -o other.zarr --overwrite", "never replaced"),
        ("svd x.zarr --rank 2 -o x.zarr --overwrite", "overlaps the input"),
        ("svd x.zarr --rank 2 -o x.zarr/values/model", "overlaps the input"),
        ("svd x.zarr --rank 2 -o . --overwrite", "overlaps the input"),
        ("svd x.zarr --rank 2 -o thesis/chapter.tex/model.zarr", "not a writable folder"),
        ("ingest x.zarr -o link.zarr --overwrite", "overlaps the input"),
        ("reconstruct model.zarr -o model.zarr --overwrite", "overlaps the input"),
        ("reconstruct model.zarr -o x.zarr --overwrite", "overlaps the input"),
        ("evaluate model.zarr x.zarr -o thesis/chapter.tex --overwrite", "never replaced"),
        ("svd x.zarr --rank 9 -o model.zarr --overwrite", "rank 9"),
    ],
)
def test_a_refusal_changes_nothing(folder, refused, command, message):
    before = snapshot(folder)
    assert message in refused(*command.split())
    assert snapshot(folder) == before


def test_overwrite_replaces_a_model(folder, cli):
    before = set(folder.iterdir())
    cli("cp", "x.zarr", "--rank", 2, "-o", "model.zarr", "--overwrite")
    assert tnd.load_model("model.zarr").kind == "cp"
    assert set(folder.iterdir()) == before


def test_a_model_folder_with_the_users_own_file_in_it_is_kept(folder):
    (folder / "model.zarr/notes.txt").write_text("mine")
    with pytest.raises(tnd.InputError, match="never replaced"):
        tnd.load_model("model.zarr").save("model.zarr", overwrite=True)


def test_data_computed_from_a_store_cannot_replace_it(folder):
    with pytest.raises(tnd.InputError, match="overlaps the input"):
        tnd.ingest(2 * tnd.open_tensor("x.zarr"), "x.zarr", overwrite=True)


def test_a_failed_save_leaves_the_old_model(folder, monkeypatch):
    def full_disk(*arguments, **settings):
        raise OSError("no space left")

    before, model = snapshot(folder), tnd.svd("x.zarr", rank=2)
    monkeypatch.setattr(zarr, "consolidate_metadata", full_disk)
    with pytest.raises(OSError, match="no space"):
        model.save("model.zarr", overwrite=True)
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda group: group.attrs.pop("tnd"), "did not finish"),
        (lambda group: group.attrs.update(tnd={**group.attrs["tnd"], "format_version": 99}), "upgrade tnd"),
        (lambda group: (group.store.root / "u/c/0/0").unlink(), "'u' are missing"),
        (lambda group: (group.store.root / "u/c/0/0").write_bytes(b"junk"), "damaged"),
    ],
)
def test_an_unfinished_damaged_or_newer_model_does_not_load(folder, damage, message):
    damage(zarr.open_group("model.zarr", use_consolidated=False))
    with pytest.raises(tnd.InputError, match=message):
        tnd.load_model("model.zarr")


@pytest.mark.parametrize("place", ["x.zarr", "renamed.zarr"])
@pytest.mark.parametrize("command", ["reconstruct model.zarr", "transform model.zarr new.zarr"])
def test_the_training_data_is_not_replaced_wherever_it_has_moved(folder, refused, cli, command, place):
    tnd.ingest(planted((6, 5, 4), 2), "new.zarr")
    (folder / "x.zarr").rename(place)
    before = snapshot(folder)
    assert place in refused(*command.split(), "-o", place, "--overwrite")
    assert snapshot(folder) == before
    cli(*command.split(), "-o", "other.zarr", "--overwrite")


def test_a_reconstruction_cannot_replace_the_training_data(folder):
    with pytest.raises(tnd.InputError, match="overlaps the input"):
        tnd.ingest(tnd.load_model("model.zarr").reconstruct(), "x.zarr", overwrite=True)


@pytest.mark.parametrize("name", ["u/notes.txt", "u/c/0/notes.txt"])
def test_a_file_deep_in_a_model_is_kept_unless_it_is_litter(folder, name):
    model = tnd.load_model("model.zarr")
    (folder / "model.zarr" / name).write_text("mine")
    with pytest.raises(tnd.InputError, match="never replaced"):
        model.save("model.zarr", overwrite=True)
    (folder / "model.zarr" / name).rename(folder / "model.zarr/u/.DS_Store")
    model.save("model.zarr", overwrite=True)


def test_no_zarr_store_gets_the_name_of_another_format(folder, refused):
    before = set(folder.iterdir())
    with pytest.raises(tnd.InputError, match=r"no \.nc file.*to_netcdf"):
        tnd.load_model("model.zarr").save("m.nc")
    for command in (
        "svd x.zarr --rank 1 -o m.h5",
        "ingest x.zarr -o x.nc",
        "reconstruct model.zarr -o r.npy",
    ):
        assert "is a zarr store" in refused(*command.split())
    assert set(folder.iterdir()) == before


def test_a_call_from_python_clears_what_a_killed_run_left(folder):
    before = set(folder.iterdir())
    for name in ("model.zarr.partial-0123abcd", "other.zarr.replaced-0123abcd"):
        (folder / name / "u").mkdir(parents=True)
    tnd.svd("x.zarr", rank=2).save("model.zarr", overwrite=True)
    tnd.ingest("x.zarr", "other.zarr", overwrite=True)
    assert set(folder.iterdir()) == before


def test_a_path_may_hold_a_double_colon(tmp_path, cli):
    x = tnd.ingest(planted((6, 5, 4), 3), "run::1/x::1.zarr")
    cli("svd", "run::1/x::1.zarr", "--rank", 3, "-o", "run::1/m.zarr")
    cli("export", "run::1/m.zarr", "-o", "run::1/factors")
    for name in ("run::1/r.zarr", "run::1/r.nc"):
        cli("reconstruct", "run::1/m.zarr", "-o", name)
        np.testing.assert_allclose(tnd.open_tensor(name), x, atol=1e-6)
    assert [path.name for path in tmp_path.iterdir()] == ["run::1"]
