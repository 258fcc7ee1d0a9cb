import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

import tnd
from tests.support.results import SITES

SCRIPT = SITES[2]
PIPELINE = """
steps:
  data:  {do: open, path: x.nc}
  fit:   {do: cp, input: data, sweep: {rank: [1, 2]}}
  score: {do: evaluate, model: fit, input: data, along: time}
  page:  {do: report, input: score}
"""


class Parsed(HTMLParser):
    """A page's tags, its texts by the tag before each, and the texts of each picture."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.pictures, self.links = [], {}, [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        for name, value in attrs:
            if tag == "img" and name == "src":
                svg = ElementTree.fromstring(
                    base64.b64decode(value.removeprefix("data:image/svg+xml;base64,"))
                )
                self.pictures.append([text.text for text in svg.iterfind(".//{*}text")])
            elif name in ("src", "href") and not value.startswith("#"):
                self.links.append(value)

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.tags[-1], []).append(data)


def page(path):
    return Parsed(Path(path).read_text("utf-8"))


def test_a_page_is_self_contained_and_labels_stay_text(x, cli):
    model = tnd.cp(x.rename(depth="<i>\x07").rename(SCRIPT), 2)
    model.save("m.zarr")
    assert cli("report", "m.zarr", "-o", "m.html", "--title", SCRIPT)["pictures"] == 1
    found = page("m.html")
    assert not {"script", "i"} & set(found.tags)
    assert found.links == []
    assert found.texts["h1"] == [SCRIPT]
    assert f"{model.info.relative_error:.7g}" in found.texts["td"]
    assert {"$a^^b$", "=1+1", "Factor of <i> "} <= set(found.pictures[0])


def test_the_notebook_view_escapes_labels(x):
    found = Parsed(tnd.cp(x.rename(depth="<i>"), 2)._repr_html_())
    assert "time: 12, site: 6, <i>: 8" in found.texts["td"]
    assert "i" not in found.tags


def test_a_step_shows_its_input_and_what_that_was_made_from(x, cli):
    x.to_netcdf("x.nc")
    Path("p.yaml").write_text(PIPELINE)
    tnd.run("p.yaml")
    found = page("runs/p/page/rank=2.html")
    assert found.texts["h2"] == ["score/rank=2 (evaluate)", "fit/rank=2 (cp)", "data (open)"]
    assert {"time", "2020"} <= set(found.pictures[0])
    assert str(Path.cwd()) not in Path("runs/p/page/rank=2.html").read_text("utf-8")
    assert tnd.run("p.yaml").ran == []


def test_a_run_shows_its_present_steps_and_says_what_is_stale(x, cli):
    x.to_netcdf("x.nc")
    Path("p.yaml").write_text(PIPELINE.replace("page: ", "# "))
    tnd.run("p.yaml", set={"fit.sweep.rank": [1, 3]})
    results = tnd.run("p.yaml")
    sections = cli("report", "runs/p", "-o", "run.html")["sections"]
    assert sections == ["data (open)", "fit (cp)", "fit/rank=1 (cp)", "fit/rank=2 (cp)", "score (evaluate)"]
    assert {f"{error:.7g}" for error in results["score"].relative_error} <= set(page("run.html").texts["td"])
    assert "p" not in page("run.html").tags

    Path("p.yaml").write_text("steps: {fit: {do: cp, input: x.nc, seed: 1, sweep: {rank: [2]}}}")
    tnd.run("p.yaml")
    cli("report", "runs/p", "-o", "run.html", "--overwrite")
    assert page("run.html").texts["p"] == ["score/rank=2 was made from an earlier result of fit/rank=2."]
    assert cli("report", "runs/p/score/rank=2.json", "-o", "old.html")["sections"] == [
        "score/rank=2 (evaluate)",
        "data (open)",
    ]


def test_results_in_memory_share_a_page(x):
    model = tnd.tucker(x, rank=2)
    tnd.report({"fit": model, "errors": tnd.evaluate(model, x, along=["site", "depth"])}, "r.html")
    found = page("r.html")
    assert (found.texts["h2"], len(found.pictures)) == (["fit", "errors"], 2)
    with pytest.raises(tnd.InputError, match="not of a list"):
        tnd.report([model], "other.html")


def test_a_stored_choice_of_rank_has_its_table_and_picture(x, cli):
    x.to_netcdf("x.nc")
    choice = cli("select-rank", "x.nc", "--ranks", "1,2", "--starts", 1, "-o", "r.json")
    cli("report", "r.json", "-o", "r.html")
    found = page("r.html")
    assert {f"{error:.7g}" for error in choice["held_out_error"]} <= set(found.texts["td"])
    assert f"Choice of rank: {choice['suggested']} is suggested" in found.pictures[0]
    assert "Agreement between starts" not in found.pictures[0]


def test_warnings_stand_out(x):
    model = tnd.cp(x, 3, method="als", max_iter=2)
    tnd.report(model, "r.html")
    assert page("r.html").texts["p"] == model.info.details["warnings"]
    assert "Warning:" in model._repr_html_()


def test_only_a_page_of_tnds_is_replaced(x, cli, refused):
    tnd.svd(x, 1, rows="time").save("m.zarr")
    cli("report", "m.zarr", "-o", "m.html")
    assert "overwrite" in refused("report", "m.zarr", "-o", "m.html")
    Path("mine.html").write_text("<p>mine</p>")
    assert "never replaced" in refused("report", "m.zarr", "-o", "mine.html", "--overwrite")
    assert "does not exist" in refused("report", "absent.zarr", "-o", "new.html")
    Path("p.yaml").write_text(PIPELINE)
    assert "folder of its output" in refused("report", "p.yaml", "-o", "new.html")
