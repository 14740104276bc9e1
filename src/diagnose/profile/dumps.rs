//! Writing snapshots to disk, within a cap.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use super::pace::Pace;
use super::{Observer, ProfileError, Settings, keys};
use crate::Allocator;
use crate::snapshot::{Action, Format, Snapshot};
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::sync::{Mutex, rank};

/// How many failures in a row are dumped at once. Programs often free what they can and try once more,
/// and then it is the second failure that ends them.
const FAILURES_IN_A_BURST: u32 = 2;

pub(super) struct Dumps {
    settings: Settings,
    rank: u64,
    /// How many steps have finished.
    step: AtomicU64,
    /// Oldest first, and empty if there is no cap. Locked throughout a dump.
    written: Mutex<rank::Dumps, Vec<Written>>,
    /// Never locked during a dump, so that a failure that is passed over does not wait for one.
    exit: Mutex<rank::Leaf, ExitDumps>,
}

/// The state of the dumps on out-of-memory.
///
/// A server may handle thousands of failures, and nothing says which failure will end the program. So
/// most are passed over, and the latest of those gets a late dump when the program shows that it
/// mattered, by asking for its dump or by dropping the profiler. A late dump has the failure in its
/// history, from which a reader works out the state at that moment.
#[derive(Default)]
struct ExitDumps {
    /// Limits the dumps that are written as a request fails.
    on_failure: Pace,
    /// Limits the late dumps that the program asks for, because it may ask after every failure.
    on_request: Pace,
    /// How many steps had finished at the latest failure, if that was passed over and has no dump yet.
    passed_over: Option<u64>,
    /// The outcome of the latest dump, until the program takes it.
    outcome: Option<Result<PathBuf, ProfileError>>,
}

/// A file that we wrote, and so may delete.
struct Written {
    path: PathBuf,
    identity: Identity,
    is_exit: bool,
}

/// Enough to tell that a file has been changed or replaced.
#[derive(PartialEq, Eq)]
struct Identity {
    inode: u64,
    bytes: u64,
    modified: (i64, i64),
}

impl Identity {
    fn of(path: &Path) -> Option<Self> {
        let file = fs::symlink_metadata(path).ok()?;
        Some(Self {
            inode: file.ino(),
            bytes: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
        })
    }
}

/// The names that the profilers of this process write under.
static CLAIMS: Mutex<rank::Leaf, Vec<PathBuf>> = Mutex::new(Vec::new());

/// Keeps other profilers from one folder and rank until it is dropped.
pub(super) struct Claim(PathBuf);

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMS.lock().retain(|name| *name != self.0);
    }
}

impl Dumps {
    pub(super) fn new(settings: &Settings) -> Result<Self, ProfileError> {
        let rank = settings.rank.map_or_else(|| keys::launcher_rank(std::env::var_os), Ok)?;
        let step = AtomicU64::new(settings.resumed_step);
        let interval = Duration::from_secs(settings.exit_dump_interval_secs);
        let exit = Mutex::new(ExitDumps {
            on_failure: Pace::new(FAILURES_IN_A_BURST, interval),
            on_request: Pace::new(1, interval),
            passed_over: None,
            outcome: None,
        });
        let written = Mutex::default();
        Ok(Self { settings: settings.clone(), rank, step, written, exit })
    }

    /// The GPUs of one process share its rank, so by default their dumps would replace each other.
    pub(super) fn claim(&self) -> Result<Claim, ProfileError> {
        let (folder, rank) = (&self.settings.save_memory_snapshot_folder, self.rank);
        let name = folder.join(rank.to_string());
        let (name, mut claims) = (std::path::absolute(&name).unwrap_or(name), CLAIMS.lock());
        if claims.contains(&name) {
            return Err(ProfileError::SameFiles { folder: folder.clone(), rank });
        }
        claims.push(name.clone());
        Ok(Claim(name))
    }

    /// Dumps when `allocator` runs out of memory, unless it has done so too often lately.
    pub(super) fn observe(self: Arc<Self>, allocator: &Allocator) -> Observer {
        allocator.on_out_of_memory(move |failed| {
            let step = self.step.load(Relaxed);
            let mut exit = self.exit.lock();
            if !exit.on_failure.try_begin(Instant::now()) {
                exit.passed_over = Some(step);
                return;
            }
            exit.passed_over = None;
            drop(exit);
            self.write_exit(failed.snapshot(), step);
            self.exit.lock().on_failure.end(Instant::now());
        })
    }

    /// Takes the outcome of the latest dump on out-of-memory. If the latest failure was passed over,
    /// this dumps it first, unless it has done that too lately.
    pub(super) fn take_exit(&self, allocator: &Allocator) -> Option<Result<PathBuf, ProfileError>> {
        let mut exit = self.exit.lock();
        let is_due = exit.passed_over.is_some() && exit.on_request.try_begin(Instant::now());
        drop(exit);
        if is_due {
            self.write_late(allocator);
            self.exit.lock().on_request.end(Instant::now());
        }
        self.exit.lock().outcome.take()
    }

    /// Dumps the latest failure if it was passed over.
    pub(super) fn write_late(&self, allocator: &Allocator) {
        let passed_over = self.exit.lock().passed_over.take();
        if let Some(step) = passed_over {
            self.write_exit(allocator.snapshot(), step);
        }
    }

    /// Writes a dump on out-of-memory. Its outcome is logged and kept instead of returned, so that the
    /// program still gets the error that matters.
    fn write_exit(&self, snapshot: Snapshot, step: u64) {
        let outcome = self.write(snapshot, step, true);
        match &outcome {
            Ok(path) => tracing::warn!(path = %path.display(), "out of memory: wrote a snapshot"),
            Err(error) => tracing::error!(%error, "out of memory, and the dump failed too"),
        }
        self.exit.lock().outcome = Some(outcome);
    }

    /// Notes that `step` has finished, and dumps if that is due.
    pub(super) fn after(
        &self,
        step: u64,
        allocator: &Allocator,
    ) -> Result<Option<PathBuf>, ProfileError> {
        self.step.store(step, Relaxed);
        let is_due = step.is_multiple_of(self.settings.profile_freq)
            && usage(allocator) >= self.settings.usage_threshold;
        is_due.then(|| self.write(allocator.snapshot(), step, false)).transpose()
    }

    /// Writes one dump. Older ones are deleted only once it is on disk, so a failure costs none of them.
    fn write(
        &self,
        mut snapshot: Snapshot,
        step: u64,
        is_exit: bool,
    ) -> Result<PathBuf, ProfileError> {
        let suffix = if is_exit { "_exit" } else { "" };
        (snapshot.rank, snapshot.step) = (Some(self.rank), Some(step));
        let folder =
            self.settings.save_memory_snapshot_folder.join(format!("iteration_{step}{suffix}"));
        let path = folder.join(format!("rank{}_memory_snapshot.pickle", self.rank));

        let (mut written, cap) = (self.written.lock(), self.settings.max_disk_bytes);
        written.retain(|file| Identity::of(&file.path).as_ref() == Some(&file.identity));
        let mut attempt = || {
            if let Some(cap) = cap {
                // This deletes nothing unless the last dump could not delete those that it displaced.
                // Then no more are written until they have gone, or the cap would bound nothing.
                enforce_cap(&mut written, cap)?;
                // A failure may never come again, so its dump is worth more than any periodic one.
                let kept = written.iter().rfind(|file| file.is_exit && !is_exit);
                shrink(&mut snapshot, cap, kept)?;
            }
            if is_exit && !shows_a_failure(&snapshot) {
                return Err(io::Error::other(
                    "the failure was passed over, and the history does not reach back to it\n\
                     help: keep a longer history, or set `exit_dump_interval_secs` to 0",
                ));
            }
            save(&snapshot, &folder, &path)
        };
        if let Err(cause) = attempt() {
            return Err(ProfileError::Write { path, cause });
        }
        if let Some(cap) = cap
            && let Some(identity) = Identity::of(&path)
        {
            written.retain(|file| file.path != path);
            written.push(Written { path: path.clone(), identity, is_exit });
            if let Err(error) = enforce_cap(&mut written, cap) {
                tracing::warn!(%error, "the dumps take more than `max_disk_bytes`");
            }
        }
        Ok(path)
    }
}

/// Whether `snapshot` was taken for a failed request, or has one in its history.
fn shows_a_failure(snapshot: &Snapshot) -> bool {
    snapshot.out_of_memory.is_some()
        || snapshot.events.iter().any(|event| event.action == Action::OutOfMemory)
}

/// Saves `snapshot` as `path`, which is in `folder`. If that fails, it leaves no empty folder.
fn save(snapshot: &Snapshot, folder: &Path, path: &Path) -> io::Result<()> {
    let attempt = || fs::create_dir_all(folder).and_then(|()| snapshot.save(path));
    let outcome = match attempt() {
        // Another rank may have just removed the folder, which it saw empty.
        Err(error) if error.kind() == io::ErrorKind::NotFound => attempt(),
        outcome => outcome,
    };
    outcome.inspect_err(|_| _ = fs::remove_dir(folder))
}

/// The fraction that `allocator` has reserved of what it could.
fn usage(allocator: &Allocator) -> f64 {
    allocator.stats().reserved_bytes as f64 / allocator.ceiling().max(1) as f64
}

/// Cuts `snapshot` to fit under `cap` beside the dump that is `kept`, and returns its size.
fn shrink(snapshot: &mut Snapshot, cap: u64, kept: Option<&Written>) -> io::Result<u64> {
    let Some(kept) = kept else { return snapshot.shrink_to(Format::Pickle, cap) };
    snapshot.shrink_to(Format::Pickle, cap.saturating_sub(kept.identity.bytes)).map_err(|error| {
        let kept = kept.path.display();
        io::Error::new(error.kind(), format!("{error} while {kept} is there"))
    })
}

/// Deletes dumps until they take at most `cap` bytes: periodic ones first, oldest first, and never the
/// newest. Their folders go too once no rank has a file in them.
fn enforce_cap(written: &mut Vec<Written>, cap: u64) -> io::Result<()> {
    let mut bytes: u64 = written.iter().map(|file| file.identity.bytes).sum();
    while bytes > cap && written.len() > 1 {
        let older = &written[..written.len() - 1];
        let index = older.iter().position(|file| !file.is_exit).unwrap_or(0);
        let path = &older[index].path;
        fs::remove_file(path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot delete {}: {error}", path.display()))
        })?;
        if let Some(folder) = path.parent() {
            _ = fs::remove_dir(folder);
        }
        bytes -= written.remove(index).identity.bytes;
    }
    Ok(())
}
