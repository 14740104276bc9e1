//! Writing snapshots to disk, within a cap.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::{Observer, ProfileError, Settings, keys};
use crate::Allocator;
use crate::snapshot::{Format, Snapshot};
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::sync::{Mutex, rank};

pub(super) struct Dumps {
    settings: Settings,
    rank: u64,
    /// How many steps have finished.
    step: AtomicU64,
    /// Oldest first, and empty if there is no cap. Locked throughout a dump.
    written: Mutex<rank::Dumps, Vec<Written>>,
    /// The outcome of the latest dump on out-of-memory.
    pub exit: Mutex<rank::Leaf, Option<Result<PathBuf, ProfileError>>>,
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
        let (written, exit) = Default::default();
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

    /// Dumps whenever `allocator` runs out of memory. A failure is logged and kept, so that the
    /// caller still gets the error that matters.
    pub(super) fn observe(self: Arc<Self>, allocator: &Allocator) -> Observer {
        allocator.on_out_of_memory(move |failed| {
            let outcome = self.write(failed.snapshot(), true);
            match &outcome {
                Ok(path) => {
                    tracing::warn!(path = %path.display(), "out of memory: wrote a snapshot")
                }
                Err(error) => tracing::error!(%error, "out of memory, and the dump failed too"),
            }
            *self.exit.lock() = Some(outcome);
        })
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
        is_due.then(|| self.write(allocator.snapshot(), false)).transpose()
    }

    fn write(&self, mut snapshot: Snapshot, is_exit: bool) -> Result<PathBuf, ProfileError> {
        let (step, suffix) = (self.step.load(Relaxed), if is_exit { "_exit" } else { "" });
        (snapshot.rank, snapshot.step) = (Some(self.rank), Some(step));
        let folder =
            self.settings.save_memory_snapshot_folder.join(format!("iteration_{step}{suffix}"));
        let path = folder.join(format!("rank{}_memory_snapshot.pickle", self.rank));

        let (mut written, cap) = (self.written.lock(), self.settings.max_disk_bytes);
        written.retain(|file| Identity::of(&file.path).as_ref() == Some(&file.identity));
        let mut attempt = || {
            // A failure may never come again, so its dump is worth more than any periodic one.
            let kept = written.iter().rfind(|file| file.is_exit && !is_exit);
            let bytes = cap.map(|cap| shrink(&mut snapshot, cap, kept)).transpose()?;
            // First, so that a dump with nowhere to go costs no older one.
            fs::create_dir_all(&folder)?;
            if let Some((cap, bytes)) = cap.zip(bytes) {
                make_room(&mut written, cap - bytes, &path)?;
            }
            // Another rank may have just removed the folder, which it saw empty.
            snapshot.save(&path).or_else(|error| match error.kind() {
                io::ErrorKind::NotFound => {
                    fs::create_dir_all(&folder).and_then(|()| snapshot.save(&path))
                }
                _ => Err(error),
            })
        };
        if let Err(cause) = attempt() {
            return Err(ProfileError::Write { path, cause });
        }
        if let Some(identity) = cap.and_then(|_| Identity::of(&path)) {
            written.retain(|file| file.path != path);
            written.push(Written { path: path.clone(), identity, is_exit });
        }
        Ok(path)
    }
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

/// Deletes dumps until at most `max_bytes` of them remain: the one that `next` will replace anyway,
/// then periodic ones, and oldest first. Their folders go too once no rank has a file in them.
fn make_room(written: &mut Vec<Written>, max_bytes: u64, next: &Path) -> io::Result<()> {
    let mut bytes: u64 = written.iter().map(|file| file.identity.bytes).sum();
    while bytes > max_bytes {
        let replaced = written.iter().position(|file| file.path == next);
        let index = replaced.or(written.iter().position(|file| !file.is_exit)).unwrap_or(0);
        fs::remove_file(&written[index].path)?;
        let file = written.remove(index);
        bytes -= file.identity.bytes;
        if let Some(folder) = file.path.parent().filter(|_| file.path != next) {
            _ = fs::remove_dir(folder);
        }
    }
    Ok(())
}
