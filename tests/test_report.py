"""The HTML report of one run."""

import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recbole_kgil
from recbole_kgil.cli import main

MARKUP = '<img src=x onerror="alert(1)">'


class PageParser(HTMLParser):
    """Collects the tag names and the text of each table's cells."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.tables, self.text, self.cell = set(), [], io.StringIO(), None
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.cell = ""

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.tables[-1][-1].append(self.cell)
            self.cell = None

    def handle_data(self, data):
        self.text.write(data)
        if self.cell is not None:
            self.cell += data


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """A repeatable run on a log in which a third of the rows are postage."""
    root, random = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    items = np.where(random.random(900) < 0.33, "POST", random.integers(40, size=900).astype(str))
    users = [f"{MARKUP}{user}" for user in random.integers(50, size=900)]
    log = pd.DataFrame({"user": users, "item": items, "time": 1.7e9 + 3600 * np.arange(900)})
    titles = pd.DataFrame({"item": np.unique(items)}).eval("title = item")
    titles["title"] = "</td><script>" + titles["title"]
    recbole_kgil.convert(name="shop", data_path=root, interactions=log, items=titles)
    options = {"repeatable": True, "show_progress": False, "output_dir": root / "run"}
    return recbole_kgil.run("BuyAgain", "shop", data_path=root, **options)


def test_the_report_agrees_with_the_result_and_the_recommended_lists(result, capsys):
    assert main(["report", str(result.output_dir), "--k=3", "--sample_users=2"]) == 0
    page = PageParser(capsys.readouterr().out.strip())
    accuracy, bands, top_items, history, recommended, *other_user = page.tables
    column = accuracy[0].index("recall@20")
    scores = [result.test, *result.baselines.values()]
    assert [row[column] for row in accuracy[1:]] == [f"{each['recall@20']:.4f}" for each in scores]
    lists = recbole_kgil.recommend(result.output_dir, k=3, reasons=True)
    shares = lists["item"].value_counts() / lists["user"].nunique()
    assert top_items[1][:2] == ["</td><script>POST POST", f"{shares['POST']:.1%}"]
    assert f"{len(shares) / 41:.1%}of the items" in page.text.getvalue()
    assert sum(float(row[3].rstrip("%")) for row in bands[1:]) == pytest.approx(100, abs=0.2)
    rendered = (
        (lists["name"] + " " + lists["item"] + lists["reason"]).groupby(lists["user"]).agg(list)
    )
    assert ["".join(row) for row in recommended[1:]] in rendered.tolist()
    assert len(history) == 4 and len(other_user) == 2


def test_user_text_stays_text_and_the_page_is_self_contained(result):
    page = PageParser(recbole_kgil.report(result.output_dir))
    assert not page.tags & {"script", "img", "link", "iframe"} and MARKUP in page.text.getvalue()
    assert "default-src 'none'" in Path("report.html").read_text("utf-8")
    assert (
        MARKUP
        not in PageParser(recbole_kgil.report(result.output_dir, sample_users=0)).text.getvalue()
    )


def test_an_updated_run_is_reported_as_it_is_served(result):
    recbole_kgil.update(result.output_dir, remove_items=["POST"], output_dir="updated")
    page = PageParser(recbole_kgil.report("updated"))
    assert not any("POST" in row[0] for row in page.tables[2])
    assert "before its updates" in page.text.getvalue()


def test_another_file_is_never_overwritten(result, capsys):
    Path("report.html").write_text("<p>notes</p>")
    assert main(["report", str(result.output_dir)]) == 2
    assert "already exists" in capsys.readouterr().err
