"""Input that is refused with its cause."""

import dask
import numpy as np
import pandas as pd
import pytest

import tnd
from tests.support.embedding import QUICK, field, incomplete, long_form
from tnd.api.catalog import TRANSFORM, TRUNCATE
from tnd.api.operation import Call

TABLE = long_form(field())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (incomplete() * np.nan, {}, "no observed cell"),
        (
            field().where(field().site != "s2", np.inf),
            {},
            "infinite value at day=2020-01-01 00:00:00, site=s2",
        ),
        (field() * 1j, {}, "needs real values"),
        (np.ones((0, 3)), {}, "is empty"),
        (np.array([["a"]]), {}, "not numbers"),
        (np.ones(3), {"channel": 0}, "at least one dim to embed"),
        (np.ones((2, 5000)), {"channel": 1}, "at most 4096 channels"),
        (field(), {"channel": "sit"}, "did you mean 'site'"),
        (field(), {"channel": ["day", "site"]}, "one dim of a tensor"),
        (field(), {"variable": "level"}, "variable applies only"),
        (field(), {"combine": "outer", "rank": 65}, "4,225 inputs"),
        (field(), {"combine": "mean"}, "combine cannot be"),
        (field(), {"hidden": [8, 0]}, "hidden cannot be"),
        (field(), {"learning_rate": 50}, "learning_rate cannot be"),
        (field(), {"split_by": "day", "validation": None}, "split_by needs validation"),
        (field(), {"split_by": "day", "channel": "day"}, "cannot be the channel"),
        (field(), {"validation": TABLE.replace("s2", "moon")}, "no label 'moon' along 'site'"),
        (field(), {"validation": field() * np.nan}, "no observed cell"),
        (field(), {"train_on": "workers"}, "no cluster"),
        (TABLE, {}, "name its column of values"),
        (TABLE[:0], {"variable": "level"}, "has no rows"),
        (TABLE, {"variable": "site"}, "no number"),
        (TABLE, {"variable": "level", "channel": "level"}, "unknown dim 'level'"),
        (TABLE, {"channel": ["level", "level"]}, "name a column twice"),
        (TABLE.replace("s2", None), {"variable": "level"}, "has no site"),
        (TABLE.reset_index(), {"variable": "level"}, "'index' of the table has another value in every row"),
        (
            pd.DataFrame({"i": np.arange(20_000) // 2, "c": np.arange(20_000) % 4000, "v": 1.0}),
            {"variable": "v", "channel": "c"},
            "cell of 4000 channels",
        ),
        (TABLE.assign(note=["", "redone"] * 360).replace("", "ok"), {"variable": "level"}, "without 'note';"),
        (TABLE.assign(unit="m"), {"variable": "level"}, "without 'unit';"),
        (TABLE.assign(a=1, note="ok"), {"channel": ["level", "a"]}, "without 'note';"),
        (TABLE.assign(wind=TABLE.level.round(1)), {"variable": "level"}, "'wind' holds fractions"),
        (TABLE.set_index(["day", "site"]).level, {}, "give its to_frame"),
        (field(), {"validation": field() * 1e60}, "the same units"),
        ([[1, 2], [3]], {}, "differ in length"),
        ("none.png", {}, "does not exist"),
    ],
)
def test_bad_input_is_refused_with_its_cause(data, options, message):
    with pytest.raises(tnd.InputError, match=message):
        tnd.fit_embedding(data, **options)


def test_vectors_beyond_the_drivers_memory_are_refused():
    with dask.config.set({"tnd.memory": "100MB"}), pytest.raises(tnd.MemoryBudgetError, match="lower rank"):
        tnd.fit_embedding(tnd.generate(shape=(10**7, 10**3), rank=1))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m: m.predict({"day": "2020-01-01", "site": ["s1", "s99"]}), "no label 's99' along 'site'"),
        (lambda m: m.predict({"day": "2021-01-01", "site": "s1"}), "no label '2021-01-01' along 'day'"),
        (lambda m: m.predict({"day": [0], "site": [1]}), "no label '0' along 'day'"),
        (lambda m: m.predict(pd.DataFrame({"site": ["s1"]})), "lack labels for the dim 'day'"),
        (lambda m: m.predict({"day": ["2020-01-01"] * 2, "site": ["s1"] * 3}), "differ in length"),
        (lambda m: m.predict([1, 2, 3]), "a column for each"),
        (lambda m: m.predict({"day": "01/02/2020", "site": "s1"}), "give date_format"),
        (lambda m: m.predict({"day": ["2020-01-01", None], "site": "s1"}), "no label 'nan' along 'day'"),
        (lambda m: m.predict({"day": slice(3), "site": "s1"}), "a flat list of labels"),
        (lambda m: m.predict({"day": "2020-01-01", "site": [["s1", "s2"]]}), "a flat list of labels"),
        (lambda m: m.neighbours("site", of={"s1", "s2"}), "a flat list of labels"),
        (lambda m: m.ordering("dy"), "did you mean 'day'"),
        (lambda m: m.clusters("site", 24), "23 observed indices"),
        (lambda m: m.clusters("site", 0), "count cannot be 0"),
        (lambda m: m.neighbours("site", of="s3"), "s3 has no observed cell"),
        (lambda m: m.neighbours("site", 23), "too few for 23 neighbours"),
        (lambda m: m.plot(layout="umap"), "unknown layout"),
        (lambda m: Call(TRANSFORM, {}).run({"model": m, "input": field()}), "only for the labels"),
        (lambda m: Call(TRUNCATE, {"rank": 2}).run({"model": m}), "fit that rank"),
        (lambda m: tnd.fit_embedding(field(), init=m), "init has rank 4"),
        (lambda m: tnd.fit_embedding(field()[1:], init=m, **QUICK), "other labels along 'day'"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(embedding, use, message):
    with pytest.raises(tnd.InputError, match=message):
        use(embedding)
