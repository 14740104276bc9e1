//! The command line, as a script would run it.

mod diff;
mod files;
mod inspect;
mod replay;
mod sites;
mod skipped;
mod view;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

const MIB: u64 = 1 << 20;

struct Run {
    code: i32,
    stdout: String,
    stderr: String,
    folder: tempfile::TempDir,
}

impl Run {
    /// What a command that succeeded printed.
    fn json(&self) -> Value {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self.output()
    }

    fn output(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, cause: &str) {
        assert_eq!((self.code, &self.stdout[..]), (2, ""));
        assert!(self.stderr.contains(cause), "{}", self.stderr);
    }
}

/// Saves `files` in a new folder, and runs the program there.
fn graphpool(arguments: &str, files: &[(&str, Vec<u8>)]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_graphpool"));
    let output = command.args(arguments.split(' ')).current_dir(&folder).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { code: output.status.code().unwrap(), stdout, stderr, folder }
}

/// A file that PyTorch 2.11 wrote.
fn sample(name: &str) -> Vec<u8> {
    fs::read(format!("tests/samples/{name}.pickle")).unwrap()
}

/// A snapshot in PyTorch's shape, as JSON.
fn file(segments: &[Value], events: &[Value]) -> Vec<u8> {
    json!({"segments": segments, "device_traces": [events]}).to_string().into()
}

/// Each block is a size and the file that allocated it, or one of `free`, `pending` and `held`.
fn segment(address: u64, pool: u64, blocks: &[(u64, &str)]) -> Value {
    let blocks = blocks.iter().map(|&(size, owner)| match owner {
        "free" | "held" => {
            json!({"size": size, "state": "inactive", "graph_held": owner == "held"})
        }
        "pending" => json!({"size": size, "state": "active_pending_free"}),
        _ => json!({"size": size, "state": "active_allocated", "frames": frames(owner)}),
    });
    json!({"address": address, "segment_pool_id": [pool, 0], "blocks": blocks.collect::<Value>()})
}

fn alloc(address: u64, size: u64, owner: &str) -> Value {
    json!({"action": "alloc", "addr": address, "size": size, "frames": frames(owner)})
}

fn free(address: u64, size: u64) -> Value {
    json!({"action": "free_requested", "addr": address, "size": size})
}

fn frames(file: &str) -> Value {
    json!([{"filename": file, "line": 1, "name": "f"}])
}
