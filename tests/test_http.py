"""The HTTP server: responses, errors, timeouts, workers, and switching runs under load."""

import json
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import load
import pandas as pd
import psutil
import pytest
import uvicorn
from fastapi.testclient import TestClient
from grocery import create_grocery
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.options.serving import AudienceParameters, RecommendParameters
from recbole_kgil.serving import explaining
from recbole_kgil.serving.http import app, limits, timeouts
from recbole_kgil.serving.http.reloading import RunReloader

USER, OTHER_USER = "7310002", "7310003"
KEYWORDS = [*RecommendParameters.model_fields]
INVALID_REQUESTS = [
    (b"{", "not JSON"),
    (b"\xff", "not JSON"),
    (b'{"users": ["\\ud800"]}', "not JSON"),
    (b"[" * 5000, "not JSON"),
    (b"[]", "JSON object"),
    ({}, "Give users"),
    ({"users": [USER], "output": "lists.csv"}, "output"),
    ({"users": [USER], "k": limits.MAX_K + 1}, "the limit is 1,000"),
    ({"users": [USER] * (limits.MAX_USERS + 1)}, "the limit is 1,000"),
    ({"users": [USER] * 200, "k": 1000}, "the limit is 100,000"),
    ({"users": [USER], "where": ["aisle=Tea"] * 101}, "the limit is 100."),
    ({"users": ["731002"], "unknown": "error"}, "no user 731002"),
    ({"users": "@users.txt", "unknown": "error"}, "no user @users.txt"),
]


@pytest.fixture(scope="module")
def client(shop):
    with TestClient(app.create_app(shop.run), "http://localhost") as client:
        yield client


@pytest.fixture(scope="module")
def recommender(shop):
    return recbole_kgil.load(shop.run)


def convert_to_rows(table):
    id_types = {column: str for column in ("user", "similar_to", "item") if column in table}
    return table.astype(id_types).to_dict("records")


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_counter(port, name, **labels):
    """Return the sum of a counter's samples with these labels, without requests for /metrics."""
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=120).text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"recbole_kgil_{name}_total"
        and labels.items() <= sample.labels.items()
        and sample.labels.get("path") != "/metrics"
    )


@contextmanager
def serve_in_thread(run):
    """Yield the loopback port of a server in this process."""
    config = uvicorn.Config(
        app.create_app(run), http=timeouts.StallTimeoutProtocol, ws="none", log_config=None
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()


def send_bytes(port, content):
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    connection.sendall(content)
    return connection


def test_http_gives_what_python_gives(client, recommender):
    for request in [
        {"users": [USER, int(OTHER_USER)], "k": 3},
        {"users": USER, "history": ["7"], "where": {"aisle": ["Tea", "Jam"]}, "reasons": True},
        {"users": [USER] * 300, "exclude": "history"},
        {"history": []},
        {"history": {"a": [1, 2], "b": [3]}, "exclude": "none"},
        {"similar_to": ["7"], "exclude_items": ["13"]},
        {"users": USER, "basket": ["7"], "where": ["aisle!=Tea"], "max_per": {"colour": 2}},
    ]:
        response = client.post("/recommend", json=request).json()
        assert response == {"recommendations": convert_to_rows(recommender.recommend(**request))}
    response = client.post("/audience", json={"items": [7, "8"], "k": 4}).json()
    assert response == {"audience": convert_to_rows(recommender.audience([7, 8], k=4))}
    explanation = client.post("/explain", json={"user": USER, "item": 7, "top": 3}).json()
    recommender.explain(USER, 7, 3, "why.json")
    assert explanation == json.loads(Path("why.json").read_text("utf-8"))
    response = client.post("/score", json={"pairs": [[USER, 7], [USER, "today"]]}).json()
    expected = recommender.score([(USER, 7)])["score"][0]
    assert [row["score"] for row in response["scores"]] == [expected, None]
    assert "no item today" in response["warnings"][0]


def test_fresh_events_keep_their_type_and_time(tmp_path_factory):
    run = create_grocery(tmp_path_factory.getbasetemp()).run
    client = TestClient(app.create_app(run), "http://localhost")
    responses = []
    for event_type in "view", "purchase":
        event = {"item": "p40", "event": event_type, "time": "2024-03-01 00:00:00"}
        request = {"users": ["14003.0"], "history": [event], "unknown": "error"}
        responses.append(client.post("/recommend", json=request).json())
        expected = convert_to_rows(recbole_kgil.recommend(run, **request))
        assert responses[-1] == {"recommendations": expected}
    assert responses[0] != responses[1]


def test_an_invalid_request_is_refused_with_its_cause(client):
    Path("users.txt").write_text(USER)
    for body, cause in INVALID_REQUESTS:
        content = body if isinstance(body, bytes) else json.dumps(body)
        response = client.post("/recommend", content=content)
        assert response.status_code == 400 and cause in response.json()["error"]
        assert "73100" not in response.text.replace("731002", "")
    response = client.post("/explain", json={"user": USER, "item": 7, "output": "why.html"})
    assert response.status_code == 400 and [*Path().iterdir()] == [Path("users.txt")]
    response = client.post("/audience", json={"items": [*range(1, 22)]})
    assert response.status_code == 400 and "the limit is 20" in response.json()["error"]
    padding = b" " * limits.MAX_BODY_BYTES
    for content in padding + b" ", iter([padding, b"{}"]):
        assert client.post("/recommend", content=content).status_code == 413
    assert client.get("/health", headers={"Host": "localhost:8000"}).json()["run"] == "run"
    assert client.post("/recommend", json={}, headers={"Host": "shop.test"}).status_code == 403


json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters(codec="utf-8"), max_size=5)
    | st.sampled_from([USER, "7", "", "[PAD]", "aisle=Tea", "aisle", "history", "none", "error"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a7", max_size=2), inner),
    max_leaves=4,
)


@given(data=st.data())
def test_no_request_is_a_server_error(client, data):
    for path, valid_body, keys in [
        ("/recommend", {"users": [USER]}, KEYWORDS),
        ("/recommend", {"similar_to": ["7"]}, KEYWORDS),
        ("/audience", {"items": ["7"]}, [*AudienceParameters.model_fields]),
        (
            "/explain",
            {"user": USER, "item": "7"},
            ["user", "item", "history", "basket", "top", "exclude"],
        ),
        ("/score", {"pairs": [[USER, "7"]]}, ["pairs", "unknown", "cls", "self"]),
    ]:
        changes = data.draw(st.dictionaries(st.sampled_from(keys), json_values, max_size=2))
        assert client.post(path, json=valid_body | changes).status_code in (200, 400)


def test_the_openapi_document_has_every_keyword(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert set(paths) == {"/recommend", "/audience", "/explain", "/score", "/health", "/metrics"}
    schema = paths["/recommend"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert set(schema["properties"]) == set(KEYWORDS) and "$ref" not in json.dumps(schema)
    assert client.get("/docs").status_code == 200


def test_a_token_is_required_except_for_health_and_docs(shop):
    client = TestClient(app.create_app(shop.run, "secret"))
    for header, status in (None, 401), ("Bearer secre", 401), ("Bearer secret", 200):
        headers = {"Authorization": header} if header else {}
        response = client.post("/recommend", json={"history": []}, headers=headers)
        assert response.status_code == status
        assert client.get("/metrics", headers=headers).status_code == status
        assert ("run" in client.get("/health", headers=headers).json()) == (status == 200)


def test_a_server_that_cannot_start_reports_the_cause(shop, capsys, monkeypatch):
    monkeypatch.delenv("RECBOLE_KGIL_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = f"--port={listener.getsockname()[1]}"
        for arguments, cause in [
            ([shop.run, port], "Cannot listen"),
            ([shop.run, port, "--host=0.0.0.0"], "token"),
            (["nowhere", "--port=0"], "nowhere"),
            (["nowhere", "--port=0", "--workers=2"], "nowhere"),
        ]:
            assert main(["serve", *map(str, arguments)]) == 2
            assert cause in capsys.readouterr().err


def test_a_switch_to_a_missing_or_damaged_run_fails_once(shop, caplog):
    link, copy = Path("current"), Path("copy")
    load.update_symlink(link, shop.run)
    reloader = RunReloader(link)

    def poll(count):
        return [reloader.reload_if_changed() for _ in range(count)]

    link.unlink()  # between the two steps of `ln -sfn`
    assert poll(1) == [None]
    load.update_symlink(link, shop.run)
    assert poll(2) == [None, None]
    load.update_symlink(link, copy)
    assert poll(3) == [None, "failed", None] and "copy is missing" in caplog.text
    shutil.copytree(shop.run, copy)
    (copy / "scorer.safetensors").write_bytes(b"incomplete")
    assert poll(2) == ["failed", None] and "scorer.safetensors is damaged" in caplog.text
    assert reloader.loaded_run.recommender.directory == shop.run.resolve()
    shutil.copytree(shop.run, copy, dirs_exist_ok=True)
    assert poll(2) == ["done", None]


def test_queued_work_is_dropped_when_its_client_disconnects(shop, monkeypatch):
    request = load.encode_post_request("/explain", {"user": USER, "item": "7"})
    build_explanation, calls, released = explaining.build_explanation, [], threading.Event()

    def block_until_released(*arguments):
        calls.append(arguments)
        released.wait(120)
        return build_explanation(*arguments)

    monkeypatch.setattr(app, "MAX_REQUEST_THREADS", 1)
    with serve_in_thread(shop.run) as port:
        monkeypatch.setattr(explaining, "build_explanation", block_until_released)
        with send_bytes(port, request) as connection:
            wait_until(lambda: calls)
            queued = [send_bytes(port, request) for _ in range(3)]
            read_counter(port, "requests")  # the server has now read the queued requests
            for each in queued:
                each.close()
            wait_until(lambda: read_counter(port, "requests", status="499") == 3)
            released.set()
            assert connection.recv(12) == b"HTTP/1.1 200"
    assert len(calls) == 1


def test_stalled_connections_time_out_but_slow_work_does_not(shop, monkeypatch):
    request = load.encode_post_request("/explain", {"user": USER, "item": "7"})
    build_explanation, started, released = explaining.build_explanation, [], threading.Event()

    def block_until_released(*arguments):
        started.append(True)
        released.wait(120)
        return build_explanation(*arguments)

    monkeypatch.setattr(timeouts, "STALL_TIMEOUT_SECONDS", 0.5)
    with serve_in_thread(shop.run) as port:
        monkeypatch.setattr(explaining, "build_explanation", block_until_released)
        with send_bytes(port, request) as waiting:
            wait_until(lambda: started)
            # Nothing, half of the headers, and half of the body.
            for connection in [send_bytes(port, request[:end]) for end in (0, 20, -5)]:
                with connection:
                    assert connection.recv(1) == b""
            released.set()
            assert waiting.recv(12) == b"HTTP/1.1 200"


def find_workers(server):
    children = server.process.children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_switch_runs_under_load_restart_and_exit_with_their_parent(shop, recommender):
    updated = recbole_kgil.update(shop.run, interactions=shop.later, output_dir="updated")
    valid_bodies = [{"users": [str(user)]} for user in pd.unique(shop.past["customer_id"])[:20]]
    old, new = (
        [{"recommendations": convert_to_rows(each.recommend(**body))} for body in valid_bodies]
        for each in (recommender, recbole_kgil.load(updated))
    )
    bodies = [*valid_bodies, *(body for body, _ in INVALID_REQUESTS)]
    requests = [load.encode_post_request("/recommend", body) for body in bodies]
    link = Path("current")
    load.update_symlink(link, shop.run)
    with load.start_server(link, workers=2) as server:
        before, during = load.send_requests(server.port, requests, 100), []
        load.update_symlink(link, updated)

        def send_and_check_switch():
            during.extend(load.send_requests(server.port, requests, len(requests)))
            return read_counter(server.port, "switches", outcome="done") == 2

        wait_until(send_and_check_switch)
        after = load.send_requests(server.port, requests, 200)
        memory_mb = server.measure_memory_mb()
        after += load.send_requests(server.port, requests, 600)
        assert server.measure_memory_mb() < memory_mb + 5
        total = len(before) + len(during) + len(after)
        assert total - 2 <= read_counter(server.port, "requests") <= total

        # The replacement of a killed worker serves the last good run.
        load.update_symlink(link, "missing")
        wait_until(lambda: read_counter(server.port, "switches", outcome="failed") == 2)
        find_workers(server)[0].kill()
        wait_until(lambda: read_counter(server.port, "switches", outcome="failed") == 3)
        after += load.send_requests(server.port, requests, 100)

        workers = find_workers(server)
        assert not any("libtorch" in each.path for each in workers[0].memory_maps())
        server.process.kill()
        wait_until(lambda: all(map(has_exited, workers)))
    assert (len(workers), len(before), len(after)) == (2, 100, 900) and old != new
    for replies, runs in (before, [old]), (during, [old, new]), (after, [new]):
        for index, status, body, _ in replies:
            assert status == (200 if index < len(valid_bodies) else 400)
            assert status == 400 or json.loads(body) in [responses[index] for responses in runs]
