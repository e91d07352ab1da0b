"""The prediction task that a split defines."""

from dataclasses import dataclass
from typing import Literal

SplitKind = Literal["random", "time", "sequence"]


@dataclass(frozen=True)
class Task:
    """What a model predicts, and from which events.

    Attributes:
        key: The stored name of the split.
        predicts_future: Targets follow the user's history, so the order of events is evidence,
            and validation events are input at test time.
        has_global_cutoff: One timestamp separates the splits for all users. Validation events
            precede every test event, so any table may count them.
    """

    key: SplitKind
    predicts_future: bool
    has_global_cutoff: bool

    @property
    def predicts_next_item(self) -> bool:
        """Whether each user's own latest events are the targets."""
        return self.predicts_future and not self.has_global_cutoff


RANDOM_SPLIT = Task("random", predicts_future=False, has_global_cutoff=False)
TEMPORAL_SPLIT = Task("time", predicts_future=True, has_global_cutoff=True)
LEAVE_ONE_OUT = Task("sequence", predicts_future=True, has_global_cutoff=False)
TASKS: dict[str, Task] = {task.key: task for task in (RANDOM_SPLIT, TEMPORAL_SPLIT, LEAVE_ONE_OUT)}
