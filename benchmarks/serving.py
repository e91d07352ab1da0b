"""Time a saved run in use: by Python, by command and over HTTP."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import recbole_kgil  # isort: skip  (first, since it configures OpenMP)

import load
import numpy as np
import pandas as pd

K = 20
SAMPLE_USER_COUNT = 500  # users
INVALID_BODIES = [b"{", b"[]", {"users": []}, {"users": ["1"], "k": 10**9}, {"output": "x.csv"}]


def measure_seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_latency(work, inputs):
    """Return the latency of the first call of `work`, and the median."""
    times = [1000 * measure_seconds(lambda one=one: work(one)) for one in inputs]
    return {"first_ms": round(times[0], 3), "median_ms": round(float(np.median(times)), 3)}


def print_row(case, **values):
    print(json.dumps({"case": case, **values}), flush=True)


class RequestInputs:
    """The users, items and filter that the Python, command and HTTP measurements share."""

    def __init__(self, run):
        self.data = data = run.get_handler().scorer.data
        random = np.random.default_rng(0)
        self.users = data.users.array[
            random.choice(np.unique(data.events.user), SAMPLE_USER_COUNT)
        ].tolist()
        self.items = data.items.array[random.choice(data.events.item, 100)].tolist()
        triplets = data.knowledge.triplets
        triplets = triplets[np.isin(triplets[:, 0], data.knowledge.item_entity)]
        relation, tail = pd.DataFrame(triplets[:, 1:]).value_counts().index[0]
        self.where = f"{data.knowledge.relations[relation]}={data.knowledge.entities[tail]}"

    def list_request_kinds(self):
        """Return the keywords of each kind of `recommend` request."""
        return {
            "one user": {},
            "where": {"where": self.where},
            "exclude_items": {"exclude_items": self.items},
            "fresh events": {"history": self.items[:3]},
            "basket": {"basket": self.items[:3]},
            "reasons": {"reasons": True},
        }

    def sample_new_events(self):
        """Return random events, 0.5% as many as the run has."""
        events = self.data.events
        random = np.random.default_rng(1)
        size = len(events) // 200 + 1
        users = self.data.users.array[random.choice(events.user, size)]
        items = self.data.items.array[random.choice(events.item, size)]
        return pd.DataFrame({"user_id": users, "item_id": items})


def measure_python(run_directory, run, inputs, work_directory):
    for kind, keywords in inputs.list_request_kinds().items():
        times = measure_latency(lambda u, own=keywords: run.recommend(u, k=K, **own), inputs.users)
        print_row(f"python: {kind}", **times)
    times = measure_latency(lambda u: run.score([(u, item) for item in inputs.items]), inputs.users)
    print_row("python: score 100 items", **times)
    best = run.recommend(inputs.users[:100], k=1)[["user", "item"]].to_numpy()
    print_row("python: explain", **measure_latency(lambda pair: run.explain(*pair), best))
    print_row("python: all users", seconds=measure_seconds(lambda: run.recommend(k=K)))
    times = measure_latency(lambda item: run.audience(item, k=500), inputs.items[:5])
    print_row("python: audience", **times)
    changes = {"interactions": inputs.sample_new_events(), "output_dir": work_directory / "python"}
    print_row(
        "python: update",
        seconds=measure_seconds(lambda: recbole_kgil.update(run_directory, **changes)),
    )


def measure_commands(run_directory, run, inputs, work_directory):
    user, item = inputs.users[0], inputs.items[0]
    inputs.sample_new_events().to_csv(day := work_directory / "day.csv", index=False)
    pd.DataFrame({"user": user, "item": inputs.items}).to_csv(
        work_directory / "pairs.csv", index=False
    )
    commands = {
        "one user": ["recommend", f"--users={user}", f"--k={K}"],
        "where": ["recommend", f"--users={user}", f"--k={K}", f"--where={inputs.where}"],
        "basket": ["recommend", f"--users={user}", f"--k={K}", f"--basket={item}"],
        "audience": ["audience", f"--items={item}", "--k=500"],
        "all users": ["recommend", f"--k={K}", f"--output={work_directory / 'all.csv'}"],
        "score 100 items": ["score", f"--pairs={work_directory / 'pairs.csv'}"],
        "explain": ["explain", f"--user={user}", f"--item={item}"],
        "update": ["update", f"--interactions={day}", f"--output_dir={work_directory / 'command'}"],
    }
    for kind, (verb, *flags) in commands.items():
        command = [*load.PROGRAM, verb, str(run_directory), *flags]
        seconds = measure_seconds(
            lambda w=command: subprocess.run(w, check=True, capture_output=True)
        )
        print_row(f"command: {kind}", seconds=seconds)


def measure_under_load(case, server, requests, count, connections, until=None):
    start = time.perf_counter()
    replies = load.send_requests(server.port, requests, count, connections, until)
    rate = len(replies) / (time.perf_counter() - start)
    median, p99 = np.percentile([1000 * reply.seconds for reply in replies], [50, 99]).round(2)
    print_row(
        f"http: {case}",
        connections=connections,
        per_second=round(rate),
        median_ms=median,
        p99_ms=p99,
        statuses=Counter(reply.status for reply in replies),
        server_mb=round(server.measure_memory_mb()),
    )


def measure_http(run_directory, run, inputs, work_directory):
    kinds = {
        kind: [
            load.encode_post_request("/recommend", {"users": [u], "k": K, **own})
            for u in inputs.users
        ]
        for kind, own in inputs.list_request_kinds().items()
    }
    kinds["score 100 items"] = [
        load.encode_post_request("/score", {"pairs": [[u, item] for item in inputs.items]})
        for u in inputs.users
    ]
    best = run.recommend(inputs.users, k=1)[["user", "item"]].to_dict("records")
    kinds["explain"] = [load.encode_post_request("/explain", pair) for pair in best]
    kinds["audience"] = [
        load.encode_post_request("/audience", {"items": [item], "k": 500}) for item in inputs.items
    ]
    mixed = kinds["one user"] + [
        load.encode_post_request("/recommend", body) for body in INVALID_BODIES * 10
    ]
    updated = recbole_kgil.update(
        run_directory, interactions=inputs.sample_new_events(), output_dir=work_directory / "http"
    )
    link = work_directory / "current"
    load.update_symlink(link, run_directory)
    with load.start_server(link) as server:
        for kind, requests in kinds.items():
            measure_under_load(kind, server, requests, len(requests), 1)
    with load.start_server(link, workers=2) as server:
        for target in updated, run_directory, updated:
            load.update_symlink(link, target)
            measure_under_load("with bad requests and a switch", server, mixed, 20_000, 8)


def main():
    parts = {"python": measure_python, "command": measure_commands, "http": measure_http}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run of KGILPlus")
    parser.add_argument("--parts", nargs="+", choices=[*parts], default=[*parts])
    args = parser.parse_args()
    start = time.perf_counter()
    run = recbole_kgil.load(args.run)
    print_row("python: import and load", seconds=time.perf_counter() - start)
    inputs = RequestInputs(run)
    with tempfile.TemporaryDirectory() as work_directory:
        for name in args.parts:
            parts[name](args.run, run, inputs, Path(work_directory))


if __name__ == "__main__":
    main()
