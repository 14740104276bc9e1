//! Reading inputs with progress, and writing outputs without losing anything.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use graphpool::snapshot::{ReadError, Snapshot};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Failure;
use crate::{analysis, text};

/// An open input file.
pub struct Input {
    /// Its path, safe to print.
    pub name: String,
    pub reader: BufReader<File>,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let name = text::path(path);
        let file = File::open(path).map_err(|error| cannot_read(&name, &error))?;
        Ok(Self { name, reader: BufReader::new(file) })
    }

    pub fn bytes(mut self) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        self.reader.read_to_end(&mut bytes).map_err(|error| cannot_read(&self.name, &error))?;
        Ok(bytes)
    }

    /// A snapshot for each device in the file: at least one.
    fn snapshots(self) -> Result<Vec<Snapshot>, Failure> {
        let Self { name, reader } = self;
        let length = reader.get_ref().metadata().map_or(0, |file| file.len());
        let bar = progress(format!("reading {name}"));
        if length > 0 {
            bar.set_length(length);
            bar.set_style(style("{spinner} {msg} {wide_bar} {bytes} of {total_bytes}"));
        }
        let screened = Snapshot::screen(reader.get_ref());
        screened.and_then(|()| Snapshot::read_devices(bar.wrap_read(reader))).map_err(|error| {
            match error {
                ReadError::Io(error) => cannot_read(&name, &error),
                error => Failure::BadInput(format!("{name}: {error}")),
            }
        })
    }
}

/// The flag that picks one device.
#[derive(clap::Args)]
pub struct Gpu {
    /// Which device of a snapshot that has several [default: all, or for `diff` and `replay` the one with the most memory]
    #[arg(long, value_name = "N")]
    gpu: Option<u8>,
}

impl Gpu {
    /// The device that has been named, or else all of them: at least one.
    pub fn read_all(&self, input: Input) -> Result<Vec<Snapshot>, Failure> {
        let name = input.name.clone();
        let mut snapshots = input.snapshots()?;
        let all = indices(&snapshots);
        snapshots.retain(|snapshot| self.gpu.is_none() || self.gpu == analysis::device(snapshot));
        match (&snapshots[..], &all[..]) {
            ([], []) => Err(Failure::BadInput(format!("{name}: the file has no device for --gpu"))),
            ([], _) => Err(Failure::BadInput(format!("{name}: --gpu must be one of {all:?}"))),
            _ => Ok(snapshots),
        }
    }

    /// The device that has been named, or else the one with the most memory.
    pub fn read(&self, input: Input) -> Result<Snapshot, Failure> {
        let name = input.name.clone();
        let snapshots = self.read_all(input)?;
        let all = indices(&snapshots);
        let chosen =
            snapshots.into_iter().rev().max_by_key(analysis::reserved_bytes).unwrap_or_default();
        if all.len() > 1 {
            let index = chosen.device.index;
            let choice = format!("has devices {all:?}; using {index}, or choose with --gpu");
            _ = writeln!(io::stderr(), "warning: {name} {choice}");
        }
        Ok(chosen)
    }
}

fn indices(snapshots: &[Snapshot]) -> Vec<u8> {
    snapshots.iter().filter_map(analysis::device).collect()
}

/// Shows that `work` is going on until it is dropped, if standard error is a terminal.
pub fn progress(work: String) -> ProgressBar {
    let bar = ProgressBar::new_spinner()
        .with_style(style("{spinner} {msg} ({elapsed})"))
        .with_finish(ProgressFinish::AndClear)
        .with_message(work);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

fn style(template: &'static str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are fixed")
}

/// Refuses an `output` that is `input` under any name. `flag` and `what` name them in the error.
pub fn keep_apart(flag: &str, output: &Path, what: &str, input: &Path) -> Result<(), Failure> {
    let identity = |path: &Path| {
        fs::metadata(path).ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
    };
    if identity(output).is_some_and(|output| Some(output) == identity(input)) {
        let name = text::path(output);
        return Err(Failure::BadInput(format!("{flag} would overwrite the {what} {name}")));
    }
    Ok(())
}

/// Fails if `path`, the value of `flag`, is a file that begins as a pickle, a JSON object or gzip does.
pub fn spare_snapshot(flag: &str, path: &Path) -> Result<(), Failure> {
    let mut first = [0];
    // Reading from a pipe or a terminal could wait for ever.
    let has_begun =
        path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut first)).is_ok();
    if has_begun && matches!(first, [0x80 | b'{' | 0x1F]) {
        let name = text::path(path);
        return Err(Failure::BadInput(format!(
            "{flag} would overwrite {name}, which looks like a snapshot"
        )));
    }
    Ok(())
}

/// Writes a file that appears whole or not at all.
pub fn write(
    path: &Path,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let fill = |file: &File| {
        let mut out = BufWriter::new(file);
        contents(&mut out).and_then(|()| out.flush())
    };
    let write = || {
        // A pipe or `/dev/stdout` is written to, and not replaced.
        let is_descriptor =
            ["/dev/fd", "/proc/self/fd"].iter().any(|folder| path.starts_with(folder))
                || path.parent() == Some("/dev".as_ref());
        if is_descriptor || fs::metadata(path).is_ok_and(|file| !file.is_file()) {
            return fill(&open_stream(path)?);
        }
        // A link stays, and what it points to is replaced.
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let mode =
            fs::metadata(&path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let folder = path.parent().unwrap_or(&path);
        let file = tempfile::Builder::new().permissions(mode).tempfile_in(folder);
        // The temporary file's name would only puzzle.
        let file = file.map_err(|error| io::Error::from(error.kind()))?;
        fill(file.as_file())?;
        file.as_file().sync_data()?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    write()
        .map_err(|error| Failure::BadInput(format!("cannot write {}: {error}", text::path(path))))
}

/// Opens a pipe, a device or a descriptor, behind which the shell may have put a file with contents.
fn open_stream(path: &Path) -> io::Result<File> {
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (ours, named) = (stdout.metadata()?, fs::metadata(path)?);
    // Opened again it would have its own position, and what is printed next would overwrite this.
    if (ours.dev(), ours.ino()) == (named.dev(), named.ino()) {
        return Ok(stdout);
    }
    File::options().append(true).open(path)
}

fn cannot_read(name: &str, error: &io::Error) -> Failure {
    Failure::BadInput(format!("cannot read {name}: {error}"))
}
