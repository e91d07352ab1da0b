"""Measurements of requests to a stored run, and of the same requests to implicit's models."""

import time

import load
import numpy as np
from harness import measure_time
from public_logs import K
from scipy.sparse import csr_matrix
from whole_runs import train_cached_run

import recbole_kgil
from recbole_kgil.loading.runs import open_run

SAMPLE_USER_COUNT = 500
HTTP_REQUEST_COUNT = 10_000


def _sample_users(settings):
    """Return the run's directory, its served snapshot, and the indices of some users."""
    directory, _ = train_cached_run(settings)
    data = open_run(directory).load_serving_scorer().data
    users = np.random.default_rng(0).choice(np.unique(data.events.user), SAMPLE_USER_COUNT)
    return directory, data, users


def _measure_requests(send_request, inputs):
    """Return the median latency after a warm-up request, with the first and the mean."""
    times = [measure_time(lambda one=one: send_request(one), 0, 1)[0] for one in inputs]
    return np.median(times[1:]), {"first_seconds": times[0], "mean_seconds": np.mean(times[1:])}


def measure_one_user(settings):
    directory, data, users = _sample_users(settings)
    run = recbole_kgil.load(directory)
    return _measure_requests(lambda user: run.recommend(user, k=K), [data.users[u] for u in users])


def measure_all_users(settings):
    run = recbole_kgil.load(train_cached_run(settings)[0])
    return measure_time(lambda: run.recommend(k=K), 1, 3)[0], {}


def _fit_knn(data):
    from implicit_peers import NEIGHBOUR_COUNT, CosineRecommender  # needs the benchmarks extra

    user, item = data.events.pairs.T
    matrix = csr_matrix((np.ones(len(user)), (user, item)), (len(data.users), len(data.items)))
    model = CosineRecommender(NEIGHBOUR_COUNT)
    model.fit(matrix, show_progress=False)
    return model, matrix


def measure_knn_one_user(settings):
    _, data, users = _sample_users(settings)
    model, matrix = _fit_knn(data)
    return _measure_requests(lambda user: model.recommend(user, matrix[user], K), users)


def measure_knn_all_users(settings):
    model, matrix = _fit_knn(_sample_users(settings)[1])
    return measure_time(lambda: model.recommend(np.arange(matrix.shape[0]), matrix, K), 1, 3)[0], {}


def _measure_server(settings, worker_count):
    """Return the seconds per request under load. The client shares the server's cores."""
    directory, data, users = _sample_users(settings)
    bodies = ({"users": [data.users[user]], "k": K} for user in users)
    requests = [load.encode_post_request("/recommend", body) for body in bodies]
    with load.start_server(directory, worker_count) as server:
        start = time.perf_counter()
        replies = load.send_requests(server.port, requests, HTTP_REQUEST_COUNT, 2 * worker_count)
        seconds = (time.perf_counter() - start) / len(replies)
        memory_mb = round(server.measure_memory_mb())
    median, p99 = np.percentile([reply.seconds for reply in replies], [50, 99])
    failures = sum(reply.status != 200 for reply in replies)
    return seconds, {"median": median, "p99": p99, "failures": failures, "memory_mb": memory_mb}


def measure_four_workers(settings):
    return _measure_server(settings, 4)


def measure_one_worker(settings):
    return _measure_server(settings, 1)
