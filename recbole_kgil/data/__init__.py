"""The data schema: id maps, events, splits, tasks, snapshots and their updates."""
