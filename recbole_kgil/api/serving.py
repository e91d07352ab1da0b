"""One-off requests to a saved run. For many requests, `load` it once and call its methods."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_kgil.api import keywords
from recbole_kgil.errors import OptionError
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.options.serving import (
    TOKEN_VARIABLE,
    AudienceParameters,
    ExplainParameters,
    LoadOptions,
    RecommendParameters,
    ServerOptions,
    Unknown,
    UpdateOptions,
    declare_parameters,
)
from recbole_kgil.store.directory import check_path_unused

if TYPE_CHECKING:
    from pandas import DataFrame

    from recbole_kgil.ingest.readers.formats import TableSources
    from recbole_kgil.serving.explaining import Explanation
    from recbole_kgil.serving.ids import Id, Ids
    from recbole_kgil.serving.recommender import Recommender
    from recbole_kgil.serving.updating import Update

RunPath = str | os.PathLike[str]


def _open_recommender(run: RunPath, threads: int | None = None) -> "Recommender":
    options = validate_options(LoadOptions, {"threads": threads})
    from recbole_kgil.serving.recommender import Recommender

    return Recommender(Path(run), options.threads)


def load(run: RunPath, *, threads: int | None = None, **others: Any) -> "Recommender":
    """Load a saved run and warm it up, for many requests.

    Args:
        run: The run directory.
        threads: The number of threads that rank a request for many users; by default one per core.

    Returns:
        A `Recommender`.

    Raises:
        RunError: `run` is missing or damaged.
        OptionError: A keyword is unknown or invalid.

    Example:
        >>> shop = recbole_kgil.load("saved/books", threads=1)
        >>> shop.recommend("ada", k=5)
    """
    if others.pop("use_gpu", False):
        raise OptionError("use_gpu=True: a loaded run scores on the CPU. Omit use_gpu.")
    keywords.check_allowed_options(others, ("threads",), "load")
    recommender = _open_recommender(run, threads)
    recommender.warm_up()
    return recommender


def stream_recommendations(
    run: RunPath, threads: int | None, ray_address: str | None, parameters: dict[str, Any]
) -> Iterator["DataFrame"]:
    """Validate `parameters`, and return the blocks of `recommend`, ranked locally or on Ray."""
    recommender = _open_recommender(run, threads)
    query = recommender.build_query(**parameters)
    if ray_address is None:
        return recommender.stream_query(query)
    if threads is not None:
        raise OptionError(f"threads={threads} cannot be combined with ray_address.")
    from recbole_kgil.distributed.batch_inference import recommend_on_cluster

    return recommend_on_cluster(recommender, query, ray_address)


@declare_parameters(RecommendParameters)
def recommend(
    run: RunPath,
    users: "Ids | None" = None,
    *,
    threads: int | None = None,
    ray_address: str | None = None,
    **parameters: Any,
) -> "DataFrame":
    """Return the top k items for each user. `Recommender.recommend` lists the other parameters.

    Args:
        run: The run directory.
        threads: As for `load`.
        ray_address: Distribute the users over this running Ray cluster.

    Returns:
        A table with the columns `user` (or `similar_to`), `rank`, `item` and `score`.

    Raises:
        KGILError: As for `load` and `Recommender.recommend`.

    Example:
        >>> recbole_kgil.recommend("saved/books", ["ada", "ben"], k=5)
    """
    from recbole_kgil.serving.recommender import concatenate_blocks

    parameters["users"] = users
    return concatenate_blocks(stream_recommendations(run, threads, ray_address, parameters))


@declare_parameters(AudienceParameters)
def audience(
    run: RunPath, items: "Ids", *, threads: int | None = None, **parameters: Any
) -> "DataFrame":
    """Return the best k users for each item. `Recommender.audience` lists the other parameters.

    Args:
        run: The run directory.
        threads: As for `load`.

    Returns:
        A table with the columns `item`, `rank`, `user` and `score`.

    Raises:
        KGILError: As for `load` and `Recommender.audience`.

    Example:
        >>> recbole_kgil.audience("saved/books", ["b16", "b32"], k=500)
    """
    return _open_recommender(run, threads).audience(items, **parameters)


def score(
    run: RunPath, pairs: "DataFrame | Iterable[tuple[Id, Id]]", *, unknown: Unknown = "warn"
) -> "DataFrame":
    """Score (user, item) pairs. `Recommender.score` lists the other parameters.

    Args:
        run: The run directory.

    Returns:
        The table of pairs, with the column `score`.

    Raises:
        KGILError: As for `load` and `Recommender.score`.

    Example:
        >>> recbole_kgil.score("saved/books", [("ada", "b16")])
    """
    return _open_recommender(run).score(pairs, unknown=unknown)


@declare_parameters(ExplainParameters)
def explain(
    run: RunPath,
    user: "Id | None" = None,
    item: "Id | None" = None,
    top: int = 10,
    output: str | Path | None = None,
    **parameters: Any,
) -> "Explanation":
    """Explain one item's score for one user. `Recommender.explain` lists the other parameters.

    Args:
        run: The run directory.

    Returns:
        An `Explanation`.

    Raises:
        KGILError: As for `load` and `Recommender.explain`.

    Example:
        >>> recbole_kgil.explain("saved/books", "ada", "b16").reason
    """
    return _open_recommender(run).explain(user, item, top, output, **parameters)


def audit(run: RunPath, output: str | Path | None = None) -> "DataFrame":
    """Return the relevance of each triplet of the knowledge graph.

    Args:
        run: The run directory.
        output: Also write a `.csv` or `.parquet` file, with a summary and a plot beside it.

    Returns:
        A table with the columns `head`, `relation`, `tail` and `relevance`.

    Raises:
        KGILError: As for `load` and `Recommender.audit`.

    Example:
        >>> recbole_kgil.audit("saved/books", output="audit.csv")
    """
    return _open_recommender(run).audit(output)


def export(run: RunPath, output: str | Path) -> dict[str, Any]:
    """Write the user, item and entity vectors, with their ids.

    Args:
        run: The run directory.
        output: The directory to create.

    Returns:
        The content of `export.json`.

    Raises:
        KGILError: As for `load` and `Recommender.export`.

    Example:
        >>> recbole_kgil.export("saved/books", "vectors")
    """
    return _open_recommender(run).export(output)


def update(
    run: RunPath,
    *,
    output_dir: str | Path,
    interactions: "TableSources | None" = None,
    items: "TableSources | None" = None,
    users: "TableSources | None" = None,
    triplets: "TableSources | None" = None,
    links: "TableSources | None" = None,
    names: "TableSources | None" = None,
    remove_users: "Ids | None" = None,
    restore_users: "Ids | None" = None,
    remove_items: "Ids | None" = None,
    restore_items: "Ids | None" = None,
    rules: str | Path | Mapping[str, Any] | None = None,
    threads: int | None = None,
    check_ids: bool = True,
    **reading_options: Any,
) -> "Update":
    """Write a new run with new rows, removals or rules, without training. `run` is not modified.

    A table is a file, a directory, a DataFrame or a SQL source, and is read as `convert` read the
    run's data.

    Args:
        run: The run directory.
        output_dir: The new run's directory, which must not exist.
        interactions: New events. Those that the run already has are ignored.
        items: Rows of the item table. A known item's values replace its earlier ones.
        users: Rows of the user attribute table. A user needs no event.
        triplets: More triplets.
        links: Items and their entities.
        names: Display names.
        remove_users: Users to erase: none of the new run's files has their ids or events.
        restore_users: Erased users whose earlier events a table may add again.
        remove_items: Items that are no longer recommended.
        restore_items: Removed items to recommend again.
        rules: A YAML file or a mapping of rules that every later request obeys, with the keys
            `items`, `exclude_items`, `where`, `max_per`, `boost` and `min_novel_share` of
            `recommend`. They replace the stored rules, so `{}` removes those.
        threads: The number of threads; by default one per core.
        check_ids: Refuse events whose ids evidently do not match the run's.
        reading_options: Options of `convert`, such as `time_format`, where these tables differ.

    Returns:
        An `Update`, with the counts of what changed.

    Raises:
        OptionError: No change is given, an option or a rule is invalid, or the model does not
            support incremental updates.
        DataError: A table is invalid, or a rule names an unknown attribute or value.
        RunError: `run` is missing or damaged, or `output_dir` exists.

    Example:
        >>> recbole_kgil.update("saved/books", interactions="today.csv", output_dir="saved/day2")
    """
    sources = keywords.drop_none_values(
        interactions=interactions,
        items=items,
        users=users,
        triplets=triplets,
        links=links,
        names=names,
    )
    id_lists = {
        "remove_users": remove_users,
        "restore_users": restore_users,
        "remove_items": remove_items,
        "restore_items": restore_items,
    }
    if not sources and rules is None and all(ids is None for ids in id_lists.values()):
        raise OptionError(
            "update needs a change: --interactions, --items, --users, --triplets, --links, --names,"
            f" --{', --'.join(id_lists)} or --rules."
        )
    options = validate_options(UpdateOptions, {"threads": threads, "check_ids": check_ids})
    check_path_unused(Path(output_dir))
    from recbole_kgil.serving.rules import read_rules
    from recbole_kgil.serving.updating import update_run

    return update_run(
        Path(run),
        Path(output_dir),
        sources,
        reading_options,
        id_lists,
        rules=None if rules is None else read_rules(rules, Path(run)).to_document(),
        threads=options.threads,
        check_ids=options.check_ids,
    )


def serve(
    run: RunPath,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    token: str | None = None,
) -> None:
    """Serve requests over HTTP until interrupted.

    Args:
        run: The run directory, or a symbolic link to it. The server follows the link to a new run.
        host: The address to listen on. Any but loopback needs a token.
        port: The port; 0 selects a free one.
        workers: The number of worker processes.
        token: The bearer token that requests must send; by default RECBOLE_KGIL_TOKEN.

    Raises:
        OptionError: An option is invalid, or `host` needs a token.
        RunError: `run` is missing or damaged.

    Example:
        >>> recbole_kgil.serve("saved/books", port=8000)
    """
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE) or None
    options = validate_options(
        ServerOptions, {"host": host, "port": port, "workers": workers, "token": token}
    )
    from recbole_kgil.serving.http import server

    server.serve(Path(run), options)
