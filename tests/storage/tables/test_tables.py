"""Reading tables as users save them."""

import csv
import io

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tnd
from tests.support.density import cells, dense_joint, markov_rows, survey
from tnd.engine.tables.categories import find_categories
from tnd.options.tables import ColumnOptions
from tnd.storage.tables import text

CLEAN = 'a,b,c\nx,1,"p,q"\ny,,r\nx,2,r\n'
CELLS = {"a": ["x", "y", "x"], "b": ["1", None, "2"], "c": ["p,q", "r", "r"]}


def opened(folder, content, **options):
    (folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tnd.open_table(folder / "t.csv", **options)


def labels(table, **options):
    return {
        c.column: c.values.to_pylist() for c in find_categories(table, ColumnOptions(**options)).categories
    }


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\na;b;c\nx;1;p,q\ny;;r\nx;2;r\n",
        "a\tb\tc\nx\t1\tp,q\ny\t\tr\nx\t2\tr\n",
        "Survey of 2020\n\n" + CLEAN,
        "Survey,,\n,,\n" + CLEAN + ",,\n\n",
        'a,b,c\n\nx,1,"p,q"\n  \n,,\ny,,r\nx,2,r\n',
        ' a , b,c \n x,1 ,"p,q"\ny, , "r"\nx\xa0, 2,r \n',
    ],
)
def test_dialects(content, tmp_path):
    assert cells(opened(tmp_path, content)) == CELLS


@pytest.mark.parametrize(
    ("content", "first_row"),
    [
        ("a;b\n1,5;2,5\n3,5;4,5\n", ["1,5", "2,5"]),
        ("a, kg;b\n1;2,5\n3;4,5\n", ["1", "2,5"]),
        ("name|age\nDoe, A|3\nRoe, B|4\n", ["Doe, A", "3"]),
        ("Lakes, rivers\na\tb\n1,5\tx\n2,5\ty\n", ["1,5", "x"]),
        ("a,tags\n1,p|q|r\n2,p|q|s\n", ["1", "p|q|r"]),
        ('"a,b";"c,d"\n"p,q";"r,s"\n', ["p,q", "r,s"]),
        ("a,\tb\n1,\t2\n", ["1", "2"]),
        ('a\n"p,q"\nr;s\nt\n', ["p,q"]),
    ],
)
def test_the_delimiter_is_told_from_others_inside_cells(content, first_row, tmp_path):
    assert [column[0] for column in cells(opened(tmp_path, content)).values()] == first_row


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named_and_never_guessed(encoding, tmp_path):
    content = "a,b\né,1\n".encode(encoding)
    with pytest.raises(tnd.InputError, match="name its encoding"):
        opened(tmp_path, content)
    assert cells(opened(tmp_path, content, encoding=encoding)) == {"a": ["é"], "b": ["1"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        (CLEAN + "secret,1\nx,2,r\n", "line 5 .* 2 cells"),
        (CLEAN + "secret,1,r,r\n", "line 5 .* 4 cells"),
        (CLEAN + 'x,1,"secret\nx,2,r\n', "never closed"),
        ("a,b\n1,x,y\n2,x,y\n3,y,y\n", "name every column"),
        ("a,a\n1,2\n", "more than one column named 'a'"),
        ("x,1\ny,2\nx,1\n", "looks like data"),
        (CLEAN + "Total,3,\n,,\n", "row of totals"),
        (CLEAN + CLEAN, "header is repeated"),
        (b"secret\x00\x00", "not utf-8 text"),
    ],
)
def test_broken_files_are_refused_without_showing_a_value(content, message, tmp_path):
    with pytest.raises(tnd.InputError, match=message) as error:
        labels(opened(tmp_path, content))
    assert "secret" not in str(error.value)


def test_a_last_row_called_total_can_be_data(tmp_path):
    assert cells(opened(tmp_path, "a,b\npartial,1\ntotal,2\n", skip_rows=0))["a"] == ["partial", "total"]
    assert cells(opened(tmp_path, "a,b\ntotal,1\ntotal,2\n"))["a"] == ["total", "total"]


def test_possible_typos_are_kept_and_reported(tmp_path):
    table = opened(tmp_path, "case,unit,fine\nAA,kg,x\nAa,1,y\nAA,2,x\naa,1,z\n")
    model = tnd.fit_density(table, model="hmm", rank=1)
    assert model.summary()["check_labels_of"] == ["case", "unit"]
    assert model.categories["case"].tolist() == ["AA", "Aa", "aa"]


def test_no_header(tmp_path):
    assert cells(opened(tmp_path, "0,0\n1,0\n", header=False)) == {"x0": ["0", "1"], "x1": ["0", "0"]}


def test_what_counts_as_one_category(tmp_path):
    content = "n,word,zip,q\n1,NA,007,?\n1.0,None,7,a\n 1,,7,a\n2,nan,7,b\n"
    expected = {"n": [1, 2], "word": ["None"], "zip": ["7", "007"], "q": ["a", "b"]}
    assert labels(opened(tmp_path, content)) == expected
    named = opened(tmp_path, content, missing=["None", "b"], not_missing=["?", "NA"])
    assert labels(named) == expected | {"word": ["NA"], "q": ["?", "a"]}
    assert labels(tnd.open_table(pd.DataFrame({"n": [1, 1.0, " 1", "x", None]}))) == {"n": ["1", "x"]}
    assert labels(tnd.open_table(np.ma.masked_equal([[1], [-9], [5]], -9))) == {"x0": [1, 5]}


@given(
    st.lists(
        st.tuples(*[st.text('ab,;"\n é', max_size=5).map(lambda t: f"<{t}>")] * 2), min_size=1, max_size=30
    )
)
def test_any_cut_of_a_quoted_file_gives_its_rows(tmp_path_factory, rows):
    content = io.StringIO()
    csv.writer(content).writerows([("p", "q"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_PART_BYTES", 16)
        table = opened(tmp_path_factory.mktemp("cut"), content.getvalue(), delimiter=",")
    assert list(zip(*cells(table).values(), strict=True)) == rows


def test_every_format_gives_the_same_model(tmp_path, fitted):
    rows = survey()
    rows.to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    rows.to_parquet(tmp_path / "t.parquet")
    tnd.ingest(rows, tmp_path / "t.zarr")
    for name in ("t.tsv", "t.parquet", "t.zarr"):
        model = tnd.fit_density(tnd.open_table(tmp_path / name), model="lps", rank=3, epochs=100)
        np.testing.assert_array_equal(dense_joint(model), dense_joint(fitted()))
        assert model.nll(rows) == fitted().nll(rows)


def test_folders(tmp_path):
    for folder in ("csv", "parquet"):
        (tmp_path / folder).mkdir()
    for part in range(12):
        frame = pd.DataFrame({"a": [part], "b": ["x"]})
        frame.iloc[:, :: 1 - 2 * (part % 2)].to_csv(tmp_path / "csv" / f"part.{part}.csv", index=False)
        frame.to_parquet(tmp_path / "parquet" / f"part.{part}.parquet")
    assert cells(tnd.open_table(tmp_path / "parquet")) == {"a": list(range(12)), "b": ["x"] * 12}
    assert cells(tnd.open_table(tmp_path / "csv"))["a"] == list(map(str, range(12)))
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "parquet" / "other.parquet")
    with pytest.raises(tnd.InputError, match="different columns"):
        tnd.open_table(tmp_path / "parquet")
    pd.DataFrame({"a": [1, 2], "year": [2020, 2021]}).to_parquet(tmp_path / "keyed", partition_cols=["year"])
    assert cells(tnd.open_table(tmp_path / "keyed")) == {"a": [1, 2], "year": [2020, 2021]}
    assert labels(tnd.open_table(tmp_path / "keyed"), columns="year") == {"year": [2020, 2021]}
    pd.DataFrame({"a": [2.5], "b": [None]}).to_parquet(tmp_path / "parquet" / "other.parquet")
    assert cells(tnd.open_table(tmp_path / "parquet")) == {"a": [2.5, *range(12)], "b": [None, *"x" * 12]}


def test_arrays(tmp_path):
    values = markov_rows(50, 3)
    zarr.create_array(tmp_path / "t.zarr", data=values, chunks=(7, 2))
    for source in (values, da.from_array(values, 9), tmp_path / "t.zarr"):
        found = find_categories(tnd.open_table(source), ColumnOptions()).categories
        assert [column.totals[1] for column in found] == values.sum(axis=0).tolist()


@pytest.mark.parametrize("on_cluster", [False, True])
def test_ingest_keeps_rows_counts_and_ids(on_cluster, request, tmp_path, small_parts):
    if on_cluster:
        request.getfixturevalue("client")
    rows = survey(3000, missing=0.1).assign(n=np.arange(3000) % 4, id=[f"p{i}" for i in range(3000)])
    rows.to_parquet(tmp_path / "t.parquet", row_group_size=300)
    table = tnd.ingest(tmp_path / "t.parquet", tmp_path / "t.zarr", counts="n", keep="id")
    assert cells(table) == cells(tnd.open_table(tmp_path / "t.parquet"))
    assert find_categories(table, ColumnOptions()).passes == 0
    assert xr.open_zarr(tmp_path / "t.zarr")["codes"].dtype == np.uint8
    with pytest.raises(tnd.InputError, match="exists"):
        tnd.ingest(rows, tmp_path / "t.zarr", exclude="id")
    with pytest.raises(tnd.InputError, match="overlaps the input"):
        tnd.ingest(table, tmp_path / "t.zarr", overwrite=True)
    tnd.ingest(rows, tmp_path / "t.zarr", exclude="id", overwrite=True)
    (tmp_path / "t.zarr/codes/c/0/3").unlink()
    with pytest.raises(tnd.InputError, match="damaged"):
        tnd.open_table(tmp_path / "t.zarr")


def test_ingest_keeps_a_label_whose_rows_have_a_count_of_zero(tmp_path):
    rows = pd.DataFrame({"a": ["x", "y", "z"], "n": [2, 0, 1]})
    table = tnd.ingest(rows, tmp_path / "t.zarr", counts="n")
    assert cells(table) == rows.to_dict("list")
    assert labels(table) == labels(tnd.open_table(rows), counts="n") == {"a": ["x", "z"]}


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
def test_compressed_text(tmp_path, suffix, fitted, small_parts, cli):
    rows, path = survey(), tmp_path / f"t.tsv.{suffix}"
    rows.to_csv(path, sep="\t", index=False)
    assert fitted().nll(path) == pytest.approx(fitted().nll(rows))
    assert cli("info", tmp_path)["columns"] == list(rows)
    rows.to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    with pytest.raises(tnd.InputError, match="count twice"):
        tnd.open_table(tmp_path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(tnd.InputError, match=r"cannot unpack .*t\.tsv"):
        tnd.open_table(path)


@pytest.mark.parametrize("rows", [300, 6000])
def test_one_refusal_names_every_column_that_is_not_categorical(rows):
    frame = survey(rows).assign(id=range(rows), height=np.arange(rows) % 100 / 7)
    with pytest.raises(
        tnd.InputError, match=r"^column 'id' has .*; column 'height' has 100 different decimal"
    ):
        tnd.fit_density(frame)


def test_limits_on_categories_and_marginals():
    wide = pd.DataFrame({name: np.arange(3003) % 1001 for name in "abc"})
    with pytest.raises(tnd.InputError, match="1,001 different values, over 1,000"):
        tnd.fit_density(wide)
    with pytest.raises(tnd.InputError, match="max_categories"):
        tnd.fit_density(wide, max_categories=60_001)
    model = tnd.fit_density(wide, max_categories=1001, model="positive", rank=1, epochs=1)
    with pytest.raises(tnd.InputError, match="over 10,000,000 cells"):
        model.marginal(list("abc"))


def test_periods_and_intervals_are_labels():
    months = pd.PeriodIndex(["2020-02", "2020-01", None], freq="M")
    table = tnd.open_table(pd.DataFrame({"month": months, "bin": pd.cut([1, 7, 2], [0, 5, 10])}))
    assert cells(table) == {"month": ["2020-02", "2020-01", None], "bin": ["(0, 5]", "(5, 10]", "(0, 5]"]}
