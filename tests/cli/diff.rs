//! `graphpool diff`.

use serde_json::json;

use crate::{MIB, file, graphpool, sample, segment};

#[test]
fn sites_are_matched_by_name_and_sorted_by_growth() {
    let old = [segment(0, 0, &[(MIB, "same.py"), (MIB, "leak.py"), (2 * MIB, "gone.py")])];
    let new = [
        segment(1 << 40, 0, &[(MIB, "leak.py"), (4 * MIB, "leak.py"), (MIB, "same.py")]),
        segment(1 << 41, 1, &[(MIB, "graph.py"), (MIB, "free")]),
    ];
    let files = [("old", file(&old, &[])), ("new", file(&new, &[]))];
    insta::assert_snapshot!(graphpool("diff old new", &files).stdout, @r"
                             old      new    change
      allocated          4.0 MiB  7.0 MiB  +3.0 MiB
      reserved           4.0 MiB  8.0 MiB  +4.0 MiB
        in pool (1, 0)       0 B  2.0 MiB  +2.0 MiB
        in pool default  4.0 MiB  6.0 MiB  +2.0 MiB

    grew:
      +4.0 MiB  1 -> 2 blocks  default  leak.py:1 (f)
      +1.0 MiB  0 -> 1 block   (1, 0)   graph.py:1 (f)

    shrank:
      -2.0 MiB  1 -> 0 blocks  default  gone.py:1 (f)
    ");
    let json = graphpool("diff old new --json", &files).json();
    assert_eq!(json["sites"][2]["bytes"], json!({"old": 2 * MIB, "new": 0, "change": -2_097_152}));
}

#[test]
fn a_snapshot_does_not_differ_from_itself() {
    let json = graphpool("diff in in --json", &[("in", sample("out-of-memory"))]).json();
    assert_eq!((&json["sites"], &json["reserved_bytes"]["change"]), (&json!([]), &json!(0)));
}
