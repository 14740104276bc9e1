//! Taking stacks cheaply, and resolving them only for a report.

use crate::report::Frame;

/// Frames beyond this depth are left out.
const MAX_DEPTH: usize = 64;

/// Return addresses, innermost first.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stack(Box<[usize]>);

impl Stack {
    /// The caller's stack. This takes microseconds, so hold no lock.
    pub(crate) fn take() -> Self {
        let (mut addresses, mut depth) = ([0; MAX_DEPTH], 0);
        backtrace::trace(|frame| {
            addresses[depth] = frame.ip() as usize;
            depth += 1;
            depth < MAX_DEPTH
        });
        Self(addresses[..depth].into())
    }

    /// The user's frames, innermost first. This reads the program's debug information.
    pub(crate) fn resolve(&self) -> Vec<Frame> {
        let mut frames = Vec::new();
        for &address in self.0.iter().filter(|&&address| address != 0) {
            let before = frames.len();
            // An address yields several symbols where functions were inlined.
            backtrace::resolve(address as *mut _, |symbol| {
                frames.extend(symbol.name().map(|name| Frame {
                    function: format!("{name:#}"),
                    file: symbol.filename().map(|file| file.display().to_string()),
                    line: symbol.lineno(),
                }));
            });
            if frames.len() == before {
                frames.push(Frame { function: format!("{address:#x}"), file: None, line: None });
            }
        }
        let start_up = |frame: &Frame| frame.function.contains("__rust_begin_short_backtrace");
        frames.truncate(frames.iter().position(start_up).unwrap_or(frames.len()));
        frames.retain(|frame| !is_plumbing(frame));
        frames
    }
}

/// Whether `frame` is ours, the unwinder's or the standard library's, and so tells the user nothing.
fn is_plumbing(frame: &Frame) -> bool {
    // With line tables alone, an inlined function has a bare name, so its file has to speak for it.
    let sources = [concat!(env!("CARGO_MANIFEST_DIR"), "/src/"), "/rustc/", "/backtrace-0."];
    let crates = ["graphpool::", "backtrace::", "core::", "alloc::", "std::"];
    let function = frame.function.trim_start_matches('<');
    crates.iter().any(|name| function.starts_with(name))
        || frame
            .file
            .as_ref()
            .is_some_and(|file| sources.iter().any(|source| file.contains(source)))
}
