//! `graphpool view`: the data that the page is given.

use serde_json::{Value, json};

use crate::{MIB, alloc, file, free, graphpool, sample, segment};

fn data(file: Vec<u8>) -> Value {
    let page = graphpool("view in -o out.html", &[("in", file)]).file("out.html");
    assert!(page.contains("default-src 'none'") && !page.contains("://"));
    let (_, rest) = page.split_once(r#"type="application/json">"#).unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

#[test]
fn blocks_and_segments_add_up_to_the_totals_at_every_moment() {
    for name in ["out-of-memory", "two-streams-expandable", "workspace-in-graph-pool"] {
        let data = data(sample(name));
        let [samples, blocks, spans] = ["samples", "blocks", "spans"]
            .map(|key| serde_json::from_value::<Vec<Vec<u64>>>(data[key].clone()).unwrap());
        for (at, sample) in (0..).zip(&samples) {
            let sums = [&blocks, &spans].map(|rows| {
                rows.iter()
                    .filter(|row| (row[2]..row[3]).contains(&at))
                    .map(|row| row[1])
                    .sum::<u64>()
            });
            assert_eq!(sums, sample[2..], "{name}, sample {at}");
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
    assert!(samples.len() < 20_000 && samples.contains(&json!([24_691, 0, MIB, MIB])));
}

#[test]
fn a_name_cannot_leave_the_data() {
    let name = "</script><!--<script>alert(1)</script>";
    let data = data(file(&[segment(0, 0, &[(512, name)])], &[]));
    assert_eq!(data["sites"][0][0], format!("{name}:1 (f)"));
}
