"""Run implicit's ALS or cosine kNN on atomic files, as a process of its own.

    python benchmarks/implicit_peers.py {als,knn} DATASET_DIRECTORY

It prints the fit time and the peak memory, and the Recall@20 if there is a test file. As under the
`clean` protocol, a pair of the test file is removed from the training pairs.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from implicit.nearest_neighbours import CosineRecommender
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

K = 20
NEIGHBOUR_COUNT = 100


def read_matrices(paths):
    """Return a binary user-item matrix for each file of integer ids."""
    tables = [pd.read_csv(path, sep="\t", usecols=[0, 1], dtype=np.int32) for path in paths]
    shape = np.max([table.max() for table in tables], 0) + 1
    return [csr_matrix((np.ones(len(t), bool), t.to_numpy().T), shape) for t in tables]


def read_peak_memory_mb():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) >> 10


def main(peer_name, directory):
    prefix, test = directory / directory.name, None
    if Path(f"{prefix}.test.inter").exists():
        train, test = read_matrices([f"{prefix}.train.inter", f"{prefix}.test.inter"])
        train = train > test
    else:
        (train,) = read_matrices([f"{prefix}.inter"])
    with threadpool_limits(1, "blas"):  # implicit's documented setting
        if peer_name == "knn":
            model, train = CosineRecommender(NEIGHBOUR_COUNT), train.astype(np.float64)
        else:
            model = AlternatingLeastSquares(64, alpha=30, regularization=100, random_state=0)
            train = train.astype(np.float32)
        start = time.perf_counter()
        model.fit(train, show_progress=False)
        values = {"fit_seconds": time.perf_counter() - start}
        if test is not None:
            users = np.flatnonzero(np.diff(test.indptr))
            lists = model.recommend(users, train[users], K)[0]
            hit_counts = (test[users[:, None], lists].toarray() & (lists >= 0)).sum(1)
            values[f"recall@{K}"] = float(np.mean(hit_counts / np.diff(test.indptr)[users]))
    print(json.dumps(values | {"memory_mb": read_peak_memory_mb()}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
