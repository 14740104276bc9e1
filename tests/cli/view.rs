//! `graphpool view`: the data that the page is given. tests/viewer has the page itself.

use serde_json::Value;

use crate::{MIB, alloc, file, free, graphpool, sample, segment};

fn data(file: Vec<u8>) -> Value {
    let page = graphpool("view in -o out.html", &[("in", file)]).file("out.html");
    assert!(page.contains("default-src 'none'") && !page.contains("://"));
    let (_, rest) = page.split_once(r#"type="application/json">"#).unwrap();
    serde_json::from_str::<Value>(rest.split_once("</script>").unwrap().0).unwrap()["devices"][0]
        .take()
}

#[test]
fn blocks_and_segments_add_up_to_the_totals_at_every_moment() {
    for name in ["out-of-memory", "two-streams-expandable", "workspace-in-graph-pool"] {
        let data = data(sample(name));
        let [blocks, spans] = ["blocks", "spans"]
            .map(|key| serde_json::from_value::<Vec<Vec<u64>>>(data[key].clone()).unwrap());
        for (at, sample) in (0..).zip(data["samples"].as_array().unwrap()) {
            let sum = |rows: &[Vec<u64>], from: usize| {
                rows.iter()
                    .filter(|row| (row[from]..row[from + 1]).contains(&at))
                    .map(|row| row[1])
                    .sum::<u64>()
            };
            assert_eq!(
                [&sample[2], &sample[3]],
                [sum(&blocks, 7), sum(&spans, 2)],
                "{name}, sample {at}"
            );
        }
    }
}

#[test]
fn a_long_history_is_sampled_without_losing_a_brief_peak() {
    let size = |round| if round == 12_345 { MIB } else { 512 };
    let rounds =
        (0..21_000).flat_map(|round| [alloc(0, size(round), "a.py"), free(0, size(round))]);
    let data = data(file(&[segment(0, 0, &[(MIB, "free")])], &rounds.collect::<Vec<_>>()));
    let samples = data["samples"].as_array().unwrap();
    assert!(
        samples.len() < 20_000
            && samples.iter().any(|sample| sample[0] == 24_691 && sample[2] == MIB)
    );
}

#[test]
fn a_name_cannot_leave_the_data() {
    let name = "</script><!--<script>alert(1)</script>";
    let data = data(file(&[segment(0, 0, &[(512, name)])], &[]));
    assert_eq!(data["sites"][0][0], format!("{name}:1 (f)"));
}
