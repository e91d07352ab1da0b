"""Creating a new run from an old one and the changes since, without training."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recbole_kgil.data.changes import Changes, apply_changes
from recbole_kgil.data.id_matching import check_ids_match
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.errors import OptionError
from recbole_kgil.ingest.readers.formats import TableSources
from recbole_kgil.ingest.updates import read_update
from recbole_kgil.loading.runs import StoredRun, open_run, write_updated_run
from recbole_kgil.options.serving import reject_unknown_options
from recbole_kgil.serving.filters import validate_rules
from recbole_kgil.serving.ids import IdReader, IdResolver

RETRAINING_THRESHOLD = 0.5  # the share of events that were not trained on

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """What `update` changed.

    Attributes:
        output_dir: The new run's directory.
        events: How many more events the new run has. Erasing users can make it negative.
        users: How many users are new.
        items: How many items are new.
        facts: How many more triplets the new run has.
        removed_users: How many users were erased.
        removed_items: How many items are no longer recommended.
        untrained_share: The share of the new run's events that the model was not trained on.
        training_due: Whether that share is at least a half, so that `retrain` is due.

    Example:
        >>> done = recbole_kgil.update("saved/books", interactions="today.csv", output_dir="day2")
        >>> done.events, done.training_due
    """

    output_dir: Path
    events: int
    users: int
    items: int
    facts: int
    removed_users: int
    removed_items: int
    untrained_share: float
    training_due: bool

    def __fspath__(self) -> str:
        return str(self.output_dir)

    def to_json(self) -> str:
        """Return the fields as a JSON object."""
        return json.dumps(asdict(self), indent=2, default=str)


def _summarize_update(
    old: Snapshot, new: Snapshot, trained_event_count: int, output_directory: Path
) -> Update:
    untrained_share = max(1 - trained_event_count / max(len(new.events), 1), 0.0)
    was_offered = np.pad(old.offered, (0, len(new.items) - len(old.items)), constant_values=True)
    return Update(
        output_dir=output_directory,
        events=len(new.events) - len(old.events),
        users=len(new.users) - len(old.users),
        items=len(new.items) - len(old.items),
        facts=len(new.knowledge.triplets) - len(old.knowledge.triplets),
        removed_users=int(new.users.is_blank.sum() - old.users.is_blank.sum()),
        removed_items=int((was_offered & ~new.offered).sum()),
        untrained_share=round(untrained_share, 4),
        training_due=untrained_share >= RETRAINING_THRESHOLD,
    )


def _parse_id_lists(run: StoredRun, id_lists: dict[str, Any]) -> dict[str, Any]:
    reader = IdReader(run.conversion)
    ids = {
        name: reader.read_ids(given, "user" if name.endswith("users") else "item", name)
        for name, given in id_lists.items()
        if given is not None
    }
    for kind in "user", "item":
        if both := {*ids.get(f"remove_{kind}s", ())} & {*ids.get(f"restore_{kind}s", ())}:
            raise OptionError(
                f"{kind.title()} {min(both)} is in remove_{kind}s and in restore_{kind}s. Keep one."
            )
    return ids


def update_run(
    directory: Path,
    output_directory: Path,
    sources: dict[str, TableSources],
    reading_options: dict[str, Any],
    id_lists: dict[str, Any],
    *,
    rules: dict[str, Any] | None = None,
    threads: int | None = None,
    check_ids: bool = True,
) -> Update:
    """Read new tables and removals, and write the run that results.

    Args:
        directory: The old run, which is not modified.
        output_directory: The new run.
        sources: The tables, by their keyword of `update`.
        reading_options: Options of `convert` for those tables.
        id_lists: The ids to remove or restore, by their keyword of `update`.
        rules: Business rules that replace the stored ones. None keeps those.
        threads: The number of threads that rebuild the scorer.
        check_ids: Whether to refuse rows whose ids plainly do not match the run's.

    Raises:
        KGILError: If the run is unfinished, or a table, an id or a rule is invalid.
    """
    run = open_run(directory, threads=threads)
    if not run.is_finished:
        raise OptionError(
            f"{directory} is unfinished. Finish it with --resume={directory}, then update."
        )
    if output_directory.resolve().is_relative_to(directory.resolve()):
        raise OptionError(f"output_dir={output_directory} is inside the old run. Choose another.")
    ids, tables = _parse_id_lists(run, id_lists), None
    if sources:
        snapshot = run.load_serving_scorer().data
        tables = read_update(
            run.conversion,
            **sources,
            known_items=snapshot.items[1:],
            auxiliary_types=snapshot.event_types,
            **reading_options,
        )
        for note in tables.notes:
            logger.info("%s", note)
        if check_ids:
            describes_items = bool(sources.keys() & {"items", "triplets", "links"})
            check_ids_match(snapshot, tables.inter, describes_items)
    else:
        reject_unknown_options(reading_options, id_lists, "An update without tables")
    changes = Changes(tables, "items" in sources, "links" in sources, **ids)
    return apply_update(run, changes, output_directory, rules)


def apply_update(
    run: StoredRun, changes: Changes, output_directory: Path, rules: dict[str, Any] | None = None
) -> Update:
    """Apply `changes` and `rules` to `run`, and write the result to `output_directory`."""
    scorer = run.load_serving_scorer()
    old, trained_event_count = scorer.data, scorer.trained_events
    new = apply_changes(old, changes, scorer.log.now)
    resolve_ids = IdResolver("warn", logger.warning)
    if changes.remove_users:
        resolve_ids(old.users, [*changes.remove_users], "user", "only the erasure is recorded")
    if items := [*changes.remove_items, *changes.restore_items]:
        resolve_ids(new.items, items, "item", "skipped")
    if rules:
        validate_rules(rules, new, logger.warning)
    if new is not old:
        scorer = scorer.update_from_snapshot(new)
    conversion = None if changes.tables is None else changes.tables.conversion
    write_updated_run(run, scorer, output_directory, conversion=conversion, rules=rules)
    update = _summarize_update(old, new, trained_event_count, output_directory)
    if update.training_due:
        logger.warning(
            "Retraining is due: %.0f%% of the events came after this model was trained. Run"
            " `recbole-kgil retrain %s --output_dir=NEW`.",
            100 * update.untrained_share,
            output_directory,
        )
    return update
