//! The manual's links lead somewhere, and it has help for every error.

use std::fs;
use std::path::{Path, PathBuf};

fn pages() -> impl Iterator<Item = PathBuf> {
    let files = [".", "docs"].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    files.map(|file| file.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref()))
}

/// Whether `page` has a heading that a link would call `anchor`.
fn has_heading(page: &Path, anchor: &str) -> bool {
    let text = fs::read_to_string(page).unwrap();
    text.lines().filter(|line| line.starts_with('#')).any(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && letter != '-', "") == anchor
    })
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || has_heading(&target, anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn every_error_has_a_row() {
    let source = fs::read_to_string("src/error.rs").unwrap();
    let variants = source.split_once("pub enum Error {").unwrap().1.split_once("\n}").unwrap().0;
    let names = variants
        .lines()
        .filter_map(|line| line.strip_prefix("    ")?.split(['(', ',', ' ']).next());
    let names: Vec<_> = names.filter(|name| name.starts_with(char::is_uppercase)).collect();
    let page = fs::read_to_string("docs/errors.md").unwrap();
    let lacking: Vec<_> =
        names.iter().filter(|name| !page.contains(&format!("`{name}`"))).collect();
    assert!(names.len() > 30 && lacking.is_empty(), "{lacking:?}");
}
