"""recommend, explain, audit and export, for several models whose source data was deleted."""

import csv
import io
import json
import os
import random
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shop import SMALL

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.serving import handler
from recbole_kgil.serving.output import write_csv

SPECIAL_IDS = {
    "1": "=1+1",
    "2": "<script>alert(1)</script>",
    "3": "東京",
    "4": "NA",
    "5": "007",
    "6": '"q',
}
COMMON_OPTIONS = {"use_gpu": False, "show_progress": False, "include_new_items": True}


@pytest.fixture(scope="module")
def splits(planted):
    pairs = pd.read_csv(planted["data_path"] / "planted/planted.inter", sep="\t", dtype=str)
    pairs = pairs.set_axis(["user", "item"], axis=1).replace(SPECIAL_IDS).query("item != '9'")
    position = pairs.groupby("user").cumcount()
    parts = {
        "train": pairs[position > 1],
        "valid": pairs[position == 1],
        "test": pairs[position == 0],
    }
    parts["test"] = pd.concat([parts["test"], pd.DataFrame({"user": ["cold_user"], "item": ["7"]})])
    return parts


@pytest.fixture(scope="module")
def runs(planted, splits, tmp_path_factory):
    root = tmp_path_factory.mktemp("serving")
    directory = shutil.copytree(planted["data_path"] / "planted", root / "planted")
    (directory / "planted.inter").unlink()
    for name, pairs in splits.items():
        rows = map("\t".join, [("user_id", "item_id"), *pairs.to_numpy()])
        (directory / f"planted.{name}.inter").write_text("\n".join(rows), encoding="utf-8")
    links = (f"{SPECIAL_IDS.get(str(n), n)}\t{n}\n" for n in range(400))
    (directory / "planted.link").write_text(
        "item_id\tentity_id\n" + "".join(links), encoding="utf-8"
    )
    names = (f"entity\t{n}\t<b>name {n}</b>\n" for n in range(10, 600))
    (directory / "planted.names").write_text("kind\tid\tname\n" + "".join(names))
    plus_options = {"dataset": "planted", "combiner_steps": 60, **SMALL}
    short_options = {"dataset": "planted", "epochs": 2}
    settings = {
        "KGILPlus": plus_options,
        "KGIL": planted,
        "EASE": short_options,
    }
    settings |= {
        "KGAT": short_options | {"embedding_size": 16, "layers": [16]},
        "CFKG": short_options,
    }
    results = {
        model: recbole_kgil.run(
            model, **own | COMMON_OPTIONS | {"data_path": root}, output_dir=root / model
        )
        for model, own in settings.items()
    }
    shutil.rmtree(directory)
    return results


@pytest.fixture(scope="module")
def loaded(runs):
    return {model: recbole_kgil.load(result.output_dir) for model, result in runs.items()}


def compute_recall(lists, truth):
    hits = truth.merge(lists, how="left", on=["user", "item"])["rank"].notna()
    return hits.groupby(truth["user"].to_numpy()).mean().mean()


@pytest.mark.parametrize("model", ["KGILPlus", "KGIL", "KGAT", "EASE", "CFKG"])
def test_recommendations_give_the_reported_recall(runs, loaded, splits, model, monkeypatch):
    monkeypatch.setattr(handler, "MAX_BLOCK_ROWS", 2000)
    lists = loaded[model].recommend(k=20, exclude="history")
    assert list(lists) == ["user", "rank", "item", "score"] and len(lists) == 301 * 20
    assert compute_recall(lists, splits["test"]) == pytest.approx(runs[model].test["recall@20"])
    all_pairs = pd.concat(splits.values())
    assert loaded[model].recommend(k=20).merge(all_pairs).empty


@pytest.mark.parametrize("model", ["KGILPlus", "KGIL", "EASE"])
def test_filters_keep_the_order_of_the_full_ranking(loaded, splits, model):
    run, users = loaded[model], ["NA", "東京", 10, "cold_user"]
    full_ranking = run.recommend(users, k=10**6)
    assert (
        len(full_ranking)
        == 4 * 400 - pd.concat(splits.values())["user"].isin(map(str, users)).sum()
    )
    allowed = [str(n) for n in range(7, 400, 9)]
    new = set(full_ranking["item"]) - set(pd.concat(splits.values())["item"])
    for request, expected_items in ({"items": allowed}, allowed), ({"new_items": True}, new):
        lists = run.recommend(users, k=3, **request)
        expected = (
            full_ranking[full_ranking["item"].isin(expected_items)]
            .groupby("user", sort=False)
            .head(3)
        )
        assert set(lists["item"]) <= set(expected_items) and "9" in new
        np.testing.assert_allclose(lists["score"], expected["score"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", ["KGILPlus", "KGIL", "EASE"])
def test_users_folded_in_do_nearly_as_well_as_trained_ones(runs, loaded, splits, model):
    lists = loaded[model].recommend(history=splits["train"], k=20)
    assert compute_recall(lists, splits["valid"]) > 0.9 * runs[model].valid["recall@20"]
    own = splits["train"].query("user == '10'")["item"]
    single = loaded[model].recommend(history=list(own), k=20)
    np.testing.assert_allclose(single["score"], lists.query("user == '10'")["score"], rtol=1e-3)
    assert not set(single["item"]) & set(own)


def load_export(run):
    description = run.export("out")
    tables = (
        pd.DataFrame(
            np.load(f"out/{kind}_vectors.npy"),
            json.loads(Path(f"out/{kind}_ids.json").read_text("utf-8")),
        )
        for kind in description["vectors"]
    )
    return description, *tables


def test_similar_items_are_the_nearest_by_cosine(loaded, splits):
    user_counts = splits["train"]["item"].value_counts()
    query, *others = user_counts.index[user_counts >= 3]  # a rarer item's vector is private
    vectors = load_export(loaded["KGIL"])[2].iloc[:, :-1].astype(float)
    cosines = vectors @ vectors.loc[query] / np.linalg.norm(vectors, axis=1)
    similar = loaded["KGIL"].recommend(similar_to=query, items=[query, *others], k=5)
    assert list(similar["item"]) == list(cosines[others].nlargest(5).index)
    assert len(loaded["EASE"].recommend(similar_to=["20", "21"], k=5)) == 10


@pytest.mark.parametrize("model", ["KGILPlus", "KGIL", "EASE"])
def test_a_user_who_is_only_in_the_test_split_is_scored_from_that_row(loaded, model):
    def items(**request):
        return loaded[model].recommend(**request)["item"].tolist()

    served = items(users="cold_user")
    assert len(set(served) & set(items(history="7"))) >= 8
    assert (
        items(users="cold_user", exclude="history")
        == items(history=[], exclude="history")
        != served
    )


def test_a_model_without_incremental_updates_warns_and_refuses_update(runs, caplog):
    recbole_kgil.recommend(runs["KGAT"].output_dir, "10", exclude="history")
    recbole_kgil.recommend(runs["EASE"].output_dir, "10")
    assert not caplog.text
    recbole_kgil.recommend(runs["KGAT"].output_dir, "10")
    assert "KGAT does not support incremental" in caplog.text and "no test split" in caplog.text
    with pytest.raises(OptionError, match="KGAT cannot use interactions"):
        recbole_kgil.update(runs["KGAT"].output_dir, remove_users="10", output_dir="new")


def test_a_run_that_needs_pytorch_does_not_change_global_state(runs):
    def capture_state():
        cudnn = torch.backends.cudnn
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return (
            generators,
            cudnn.benchmark,
            cudnn.deterministic,
            torch.get_num_threads(),
            dict(os.environ),
        )

    before = capture_state()
    for directory in (
        runs["CFKG"].output_dir,
        Path(__file__).parent / "stored_runs/format-1-kgilplus",
    ):
        assert len(recbole_kgil.load(directory).recommend(k=1)) and capture_state() == before


def test_an_unsupported_request_names_the_cause(loaded):
    for model, call, message in [
        ("KGIL", lambda run: run.explain("10", "nothing"), "no item nothing"),
        ("KGIL", lambda run: run.explain("10", "7", output="x.pdf"), "must end in .json"),
        ("KGAT", lambda run: run.recommend(history="20"), "KGAT cannot use interactions"),
        ("EASE", lambda run: run.explain("10", "7"), "needs a run of KGILPlus"),
        ("EASE", lambda run: run.audit(), "audit needs"),
        ("CFKG", lambda run: run.export("out"), "not an inner product"),
    ]:
        with pytest.raises((DataError, OptionError), match=message):
            call(loaded[model])


def test_contributions_add_up_part_by_part_along_real_paths(loaded, splits, planted):
    run = loaded["KGILPlus"]
    kg = pd.read_csv(planted["data_path"] / "planted/planted.kg", sep="\t", dtype=str)
    triplets = {
        (SPECIAL_IDS.get(head, head), relation, tail) for head, relation, tail in kg.to_numpy()
    }
    all_pairs = pd.concat(splits.values())
    scorer = run.get_handler().scorer
    for row in run.recommend(["10", "NA", "30"], k=3).itertuples():
        table = run.explain(row.user, row.item, top=10**6)
        history = scorer.build_histories(scorer.data.users.to_index([row.user]))
        parts = scorer.score_parts(history, scorer.data.items.to_index([row.item]))
        sums = table.groupby("part")["value"].sum().reindex([*parts], fill_value=0)
        np.testing.assert_allclose(sums, np.concatenate([*parts.values()]), rtol=1e-4, atol=1e-5)
        assert run.explain(row.user, row.item, top=2)["value"].sum() == pytest.approx(
            row.score, rel=1e-4
        )
        assert set(table["had"].dropna()) <= set(all_pairs.query("user == @row.user")["item"])
        for path in table.query("part == 'attributes'").itertuples():
            assert {
                (path.had, path.had_relation, path.entity),
                (row.item, path.relation, path.entity),
            } <= triplets


@pytest.mark.parametrize("model", ["KGIL", "KGAT"])
def test_attention_weights_are_labelled_as_such(loaded, model):
    run = loaded[model]
    table = run.explain("10", run.recommend("10", k=1)["item"][0], output="why.json")
    assert (
        len(table) and table["value"].between(0, 1).all() and table["value"].is_monotonic_decreasing
    )
    assert json.loads(Path("why.json").read_text("utf-8"))["values_are"] == "attention weights"


def test_special_ids_are_escaped_in_html_and_csv(runs, loaded, capsys):
    directory, script = str(runs["KGILPlus"].output_dir), SPECIAL_IDS["2"]
    item = loaded["KGILPlus"].recommend(script, k=1)["item"][0]
    assert (
        main(["explain", directory, f"--user={script}", f"--item={item}", "--output=why.html"]) == 0
    )
    assert f"Why <b>name {item}</b> for user {script}" in capsys.readouterr().out
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(Path("why.html").read_text("utf-8"))
    assert "svg" in tags and not tags & {"script", "b"} and script in "".join(texts)

    Path("users.txt").write_text("\ufeff" + "\r\n\r\n".join(SPECIAL_IDS.values()), encoding="utf-8")
    for output in "out.csv", "out.parquet":
        assert (
            main(["recommend", directory, "--users=@users.txt", "--k=1", f"--output={output}"]) == 0
        )
    with open("out.csv", encoding="utf-8") as file:
        assert [row["user"] for row in csv.DictReader(file)] == [
            "'=1+1",
            *list(SPECIAL_IDS.values())[1:],
        ]
    assert list(pd.read_parquet("out.parquet")["user"]) == list(SPECIAL_IDS.values())


def test_an_id_list_flag_may_span_several_lines(runs, capsys):
    directory = str(runs["KGIL"].output_dir)
    assert main(["recommend", directory, '--users=10\r\n11, "12"\r\n\n13,\n', "--k=1"]) == 0
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    assert [row["user"] for row in rows] == ["10", "11", "12", "13"]
    assert main(["recommend", directory, f"--users={'x' * 200_000}"]) == 2
    assert "--users: field larger" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["KGILPlus", "KGIL", "KGAT"])
def test_the_audit_has_one_row_for_each_triplet(runs, planted, model, capsys):
    assert main(["audit", str(runs[model].output_dir), "--output=audit.csv"]) == 0
    audited = pd.read_csv("audit.csv")
    kg = pd.read_csv(planted["data_path"] / "planted/planted.kg", sep="\t")
    assert list(audited) == ["head", "relation", "tail", "relevance"]
    assert audited.iloc[:, :3].to_numpy().tolist() == kg.to_numpy().tolist()
    summary = pd.read_csv("audit-relations.csv").set_index("relation")
    assert summary["mean"].to_dict() == pytest.approx(
        audited.groupby("relation")["relevance"].mean().to_dict()
    )
    assert Path("audit-relations.png").read_bytes().startswith(b"\x89PNG")
    assert ("attention weights instead" in capsys.readouterr().err) == (model == "KGAT")


@pytest.mark.parametrize("model", ["KGILPlus", "KGIL", "KGAT"])
def test_exported_vectors_give_the_embedding_score(runs, loaded, model):
    run = loaded[model]
    description, users, items, *_ = load_export(run)
    if model == "KGILPlus":
        explanation = run.explain("東京", "=1+1")
        expected = explanation.loc[
            explanation["part"].isin(["embedding", "popularity"]), "value"
        ].sum()
        assert (
            description["test"]["whole_model"]
            == runs[model].test
            != description["test"]["vectors_alone"]
        )
    else:
        expected = run.score([("東京", "=1+1")])["score"][0]
    assert users.loc["東京"] @ items.loc["=1+1"] == pytest.approx(expected, abs=1e-4)
    assert (len(users), len(items)) == (301, 400)


@pytest.mark.parametrize("model", ["KGILPlus", "KGIL"])
def test_exported_entity_vectors_share_the_item_vectors_space(loaded, planted, model):
    _, _, items, entities = load_export(loaded[model])
    kg = pd.read_csv(planted["data_path"] / "planted/planted.kg", sep="\t", dtype=str)
    heads, _, tails = kg.to_numpy().T
    assert {*tails} <= {*entities.index} and entities.shape[1] == items.shape[1]
    is_item = np.isin(heads, items.index)
    item_vectors = items.loc[heads[is_item]].to_numpy()
    tail_vectors = entities.loc[tails[is_item]].to_numpy()
    unrelated = np.random.default_rng(0).permutation(tail_vectors)
    assert (item_vectors * tail_vectors).sum() > (item_vectors * unrelated).sum()


def test_spreadsheet_formulas_are_escaped():
    formulas = ["=1", "+a", "-1+1", "@a", "\t=1", "\r=1", "\n=1", "'=1", "-1\n"]
    formulas += [f"{chr(0xFEE0 + ord(sign))}1" for sign in "=+-@"]
    write_csv([pd.DataFrame({"id": [*formulas, "-1.5", "a;=1"]})], file := io.StringIO())
    cells = [row[0] for row in csv.reader(io.StringIO(file.getvalue(), newline=""))]
    assert cells == ["id", *(f"'{text}" for text in formulas), "-1.5", "a;=1"]
    assert file.getvalue().endswith('"a;=1"\n')


@given(
    texts=st.lists(
        st.none() | st.text(st.sampled_from("a1 ,;\"'=\t\r\n\\\x85\u2028東😀")).map("x".__add__)
    )
)
def test_csv_cells_round_trip(texts):
    table = pd.DataFrame({"a,b": pd.Series(texts, dtype=object), "n": np.arange(len(texts)) / 3})
    write_csv([table[:2], table[2:]], file := io.StringIO())
    header, *rows = csv.reader(io.StringIO(file.getvalue(), newline=""))
    assert header == ["a,b", "n"] and [row[0] for row in rows] == [text or "" for text in texts]
    assert [float(row[1]) for row in rows] == table["n"].tolist()
