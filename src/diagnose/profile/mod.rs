//! Recording on a schedule, and dumping snapshots.
