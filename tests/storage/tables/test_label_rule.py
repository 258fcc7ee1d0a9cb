"""Which labels are the same and which are missing, in tables, long tables and folder keys alike."""

import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tnd
from tests.support.density import cells
from tnd.engine.tables.categories import find_categories
from tnd.options.tables import ColumnOptions
from tnd.storage.tables.labels import Categories

QUICK = {"model": "hmm", "rank": 1, "validation": None, "epochs": 2}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith("csv"):
        pd.DataFrame(content).to_csv(path, index=False)
    else:
        pq.write_table(pa.table(content), path)


def categories(source, column="label", **options):
    (found,) = find_categories(tnd.open_table(source, **options), ColumnOptions(columns=column)).categories
    return found.values.to_pylist()


def coordinate(source, **options):
    return tnd.open_tensor(source, "v", **options)["label"].values.tolist()


def listing(labels):
    return {"label": labels, "n": range(len(labels)), "v": np.ones(len(labels))}


@pytest.mark.parametrize("where", ["cells", "folders"])
@pytest.mark.parametrize(
    ("spelled", "expected"),
    [
        (["250.1", "250.10", "3.9"], {"250.1", "250.10", "3.9"}),
        (["250", "250.0", "250.00"], {"250", "250.0", "250.00"}),
        (["250", "250.0", "V58"], {"250", "250.0", "V58"}),
        (["01234", "1234"], {"01234", "1234"}),
        (["1", "1.0", "2.50"], {1, 2.5}),
        (["true", "true", "maybe", "TRUE"], {"true", "TRUE", "maybe"}),
        (["é", "e\u0301", "a"], {"é", "a"}),
        (["NA", "DE", "FR"], {"NA", "DE", "FR"}),
    ],
)
def test_untyped_labels(where, spelled, expected):
    if where == "cells":
        write("t/t.csv", listing(spelled))
    for n, label in enumerate(spelled if where == "folders" else ()):
        write(f"t/label={label}/{n}.csv", {"n": [n], "v": [1]})
    for found in (categories("t"), coordinate("t")):
        assert (set(found), len(found)) == (expected, len(expected))


def test_a_merge_is_reported(caplog):
    caplog.set_level("WARNING")
    write("t.csv", listing(["250", "250.0", "250.1"]))
    assert tnd.fit_density("t.csv", columns="label", **QUICK).summary()["check_labels_of"] == ["label"]
    assert "column 'label'" in caplog.text
    assert "250" not in caplog.text.replace(str(Path.cwd()), "")
    assert coordinate("t.csv") == [250, 250.1]
    assert "'250' and '250.0', which count as one" in caplog.text


def test_typed_text_keeps_every_spelling():
    spelled = ["1", "1.0", "250.1", "250.10", "NA", "true", "TRUE"]
    write("t.parquet", listing(spelled))
    for found in (
        categories("t.parquet"),
        categories(pd.DataFrame(listing(spelled))),
        coordinate("t.parquet"),
    ):
        assert sorted(found) == sorted(spelled)


def test_a_model_tells_codes_apart_after_saving_and_ingest():
    rows = {"code": ["3.1"] * 6 + ["3.10"] * 3 + ["3.9"], "id": ["1.1", "1.10"] * 5}
    write("t.csv", rows)
    tnd.fit_density(tnd.ingest("t.csv", "t.zarr", keep="id"), **QUICK).save("m.zarr")
    model = tnd.load_model("m.zarr")
    scores = model.score("t.csv", keep="id").compute()
    np.testing.assert_allclose(np.exp(scores["log_prob"][[0, 6, 9]]), [0.6, 0.3, 0.1], atol=0.02)
    assert scores["id"].tolist() == rows["id"]
    assert model.score(pd.DataFrame({"code": ["3.90", "3.9"]}))["n_unknown"].tolist() == [1, 0]
    assert model.score(pd.DataFrame({"code": [3.1, 3.9]}))["n_unknown"].tolist() == [1, 0]


@pytest.mark.parametrize("mark", ["NA", "?", "n/a", "NULL"])
@pytest.mark.parametrize("others", [["female", "male"], ["F", "M"], [1, 2]])
def test_marks_are_missing_unless_they_are_named_as_labels(mark, others):
    write("t.csv", listing([*others, mark]))
    assert categories("t.csv") == others
    assert tnd.open_table("t.csv").summary()["missing_cells"] == {"label": 1}
    with pytest.raises(tnd.InputError, match=r"marks a missing label.*not_missing"):
        coordinate("t.csv")
    for found in (categories("t.csv", not_missing=mark), coordinate("t.csv", not_missing=mark)):
        assert set(found) == {*map(str, others), mark}


def test_marks_are_imputed_also_where_training_had_none():
    write("t.csv", {"sex": ["f", "f", "m", "NA"], "site": ["a", "a", "a", "b"], "land": ["NA", "DE"] * 2})
    model = tnd.fit_density("t.csv", **QUICK)
    assert (model.summary()["marked_missing_in"], model.summary()["check_labels_of"]) == (["sex"], ["land"])
    write("new.csv", {"sex": ["NA"], "site": ["NA"], "land": ["NA"]})
    assert model.impute("new.csv").compute().to_numpy().tolist() == [["f", "a", "NA"]]
    assert model.score(tnd.open_table("new.csv", not_missing="NA")).compute()["n_unknown"][0] == 2


def test_a_model_saved_without_the_rule_reads_labels_as_it_did():
    rows = pd.DataFrame({"code": ["250.1", "V58", "NA"], "month": np.int32([1, 2, 10])})
    model = tnd.fit_density(rows, **QUICK)
    model.save("m.zarr")
    marker = json.loads(Path("m.zarr/zarr.json").read_text())
    for column in marker["attributes"]["tnd"]["structure"]["categories"]:
        del column["exact"], column["not_missing"]
    Path("m.zarr/zarr.json").write_text(json.dumps(marker))
    for month, code in [("01", "250.10"), ("02", "V58"), ("10", "NA"), ("11", "?")]:
        write(f"t/month={month}/part.parquet", {"code": [code]})
    scores = tnd.load_model("m.zarr").score("t").compute()
    np.testing.assert_allclose(scores["log_prob"][:3], model.log_prob(rows))
    assert scores["n_unknown"].tolist() == [0, 0, 0, 2]


@pytest.mark.parametrize("exact", [True, False])
def test_saved_labels_that_now_count_as_one_keep_their_codes(exact):
    column = Categories("site", ("a b", "a\u00a0b"), "string", exact=exact)
    assert list(map(column.code, column.labels)) == [1, 2]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("source", ["t", "t/*/*", "t/*/*/*.{}", "t/**/*.{}"])
def test_folder_keys_are_columns(suffix, source):
    source = source.format(suffix)
    for v, label in enumerate(["01234", "1234", "a%20b"]):
        write(f"t/year=2020/label={label}/part.{suffix}", {"n": [0, 1], "v": [v, v + 5]})
    assert categories(source) == ["1234", "01234", "a b"]
    assert categories(source, "year") == [2020]
    x = tnd.open_tensor(source, "v").compute()
    assert x.sel(year=2020, label=["01234", "1234", "a b"]).values.tolist() == [[0, 1, 2], [5, 6, 7]]
    assert tnd.open_table("t/year=2020/label=1234").columns == ("n", "v")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_key_that_is_also_in_the_files_or_null(suffix):
    for year in (2020, 2021):
        write(f"t/year={year}/k=__HIVE_DEFAULT_PARTITION__/part.{suffix}", {"year": [year], "v": [1]})
    assert categories("t", "year") == [2020, 2021]
    assert cells(tnd.open_table("t"))["k"] == [None, None]


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("t/data/_delta_log/0.json", "Delta Lake"),
        ("t/data/.hoodie/0", "Hudi"),
        ("t/metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_tables_whose_files_hold_removed_rows_are_refused(log, kind):
    for name in ("kept", "removed"):
        write(f"t/data/k=1/{name}.parquet", listing([name]))
    Path(log).parent.mkdir()
    Path(log).write_text("{}")
    for source in ("t/data", "t/data/k=1", "t/data/*/*.parquet"):
        for read in (categories, coordinate):
            with pytest.raises(tnd.InputError, match=kind):
                read(source)
    assert categories("t/data/k=1/kept.parquet") == ["kept"]


def test_sparks_times_do_not_wrap():
    times = [datetime(1500, 1, 1), datetime(2020, 5, 1, 1, 2, 3, 4000), datetime(9999, 12, 31)]
    table = pa.table(listing(pa.array(times, pa.timestamp("us"))))
    pq.write_table(table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert categories("t.parquet") == coordinate("t.parquet") == times


LONG = 10**17


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pa.array(["a", "b"], pa.string_view()), ["a", "b"]),
        (pa.array(np.float16([0.5, 1.5])), [0.5, 1.5]),
        (pa.array([Decimal(LONG), Decimal(LONG + 1)], pa.decimal128(38)), [LONG, LONG + 1]),
        (
            pa.array([Decimal(LONG**2), Decimal(LONG**2 + 1)], pa.decimal128(38)),
            [str(LONG**2), str(LONG**2 + 1)],
        ),
        (pa.array([Decimal("0.50"), Decimal("1.25")]), [0.5, 1.25]),
    ],
)
def test_unusual_types_of_arrow(labels, expected):
    table = pa.table(listing(labels))
    if not pa.types.is_string_view(labels.type) or int(pa.__version__.split(".")[0]) > 20:  # can write it
        pq.write_table(table, "t.parquet")
        assert categories("t.parquet") == coordinate("t.parquet") == expected
    assert categories(table) == expected
    kept = cells(tnd.ingest(table, "t.zarr", columns="n", keep="label"))["label"]
    assert list(map(str, kept)) == list(map(str, labels.to_pylist()))


def test_the_case_of_a_columns_name_makes_no_difference():
    rows = pd.DataFrame({"ID": range(60), "CITY": ["a", "b", "b"] * 20, "N": 2, "GROUP": np.arange(60) // 3})
    model = tnd.fit_density(rows, exclude="id", counts="n", split_by="group", model="hmm", rank=1, epochs=2)
    assert (model.columns, model.counts) == (("CITY",), "N")
    lower = rows.rename(columns=str.lower)
    assert model.nll(lower) == model.nll(rows)
    assert list(model.impute(lower, keep=["Id", "City"])) == ["id", "CITY"]
    assert tnd.ingest(rows, "t.zarr", keep="id", exclude=["n", "group"]).columns == ("ID", "CITY")
    with pytest.raises(tnd.InputError, match="unknown column 'City'"):
        tnd.fit_density(rows.assign(city=1), columns="City")
