"""A lower bound on the time of a KGIL step, from memory bandwidth."""

import torch
from harness import measure_time


def measure_bandwidth():
    """Return the bytes read plus written per second, in a copy far larger than the caches."""
    source, target = torch.ones(1 << 25), torch.ones(1 << 25)
    return 2 * source.nbytes / measure_time(lambda: target.copy_(source), 2, 9)[0]


def count_step_bytes(model):
    """Return the mean bytes that a step's sparse products and Adam move, without and with a cache.

    Without a cache, each edge fetches its row. A perfect one fetches each table once per product.
    """
    options, kg, pairs = model.options, model.message_graph.kg, model.graph.by_user
    row, layers = 4 * options.embedding_size, options.n_layers
    envs = 1 + (options.n_envs - 1) / options.inv_interval
    entities, (users, items) = kg.edges.n_rows, (pairs.n_rows, pairs.n_cols)
    # Edges; then the rows of the table that is read, and its width in environments; and the same
    # for the table that is written. The backward pass goes the other way.
    products, depth = [], layers + options.extra_kg_layers
    for layer in range(1, depth + 1):
        graph, wide = (kg.item_edges if layer == depth else kg.edges), envs if layer > 1 else 1
        products.append((graph.n_edges, entities, wide, graph.n_rows, envs))
    for layer in range(1, layers + 1):
        wide, users_wide = envs if layer > 1 else 1, envs if layer > 2 else 1
        products.append((pairs.n_edges, items, wide, users, wide))
        products.append((pairs.n_edges, users, users_wide, items, users_wide))
    products.append((pairs.n_edges, items, 1, users, 1))  # the loss's positive pairs
    adam = 7 * row * (entities + users)  # it reads four tables, and writes three
    uncached = cached = adam
    for edges, read, read_wide, written, written_wide in products:
        tables, lists = row * (read * read_wide + written * written_wide), 2 * 8 * edges
        uncached += lists + tables + row * edges * (read_wide + written_wide)
        cached += lists + 2 * tables
    return uncached, cached
