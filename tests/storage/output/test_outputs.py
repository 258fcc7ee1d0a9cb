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
