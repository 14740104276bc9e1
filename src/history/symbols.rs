//! Turning return addresses into the user's functions, files and lines.

use std::sync::OnceLock;

use super::unwind::objects::{self, Module};
use crate::report::Frame;

/// What was loaded when symbols were first asked for. `backtrace` lists the libraries only once, so
/// it knows nothing of later ones, and would take one for whichever it has replaced.
static FIRST_MODULES: OnceLock<Vec<Module>> = OnceLock::new();

/// Names addresses by what is loaded now.
pub(super) struct Symbols(Vec<Module>);

/// What one return address stands for.
pub(super) struct Call<F = Frame> {
    /// Innermost first. There are several where functions were inlined, and none for plumbing.
    pub frames: Vec<F>,
    /// All that lies further out is the runtime starting the thread.
    pub is_start_up: bool,
}

impl Symbols {
    pub(super) fn of_process() -> Self {
        crate::sync::assert_no_lane_is_locked("looking up symbols");
        Self(objects::modules())
    }

    fn module_at(&self, address: usize) -> Option<&Module> {
        self.0.iter().find(|module| module.segments.iter().any(|span| span.contains(&address)))
    }

    /// Reads debug information, or symbol tables where there is none.
    pub(super) fn name(&self, address: usize) -> Call {
        let first = FIRST_MODULES.get_or_init(|| self.0.clone());
        let mut frames = Vec::new();
        if self.module_at(address).is_some_and(|module| first.contains(module)) {
            backtrace::resolve(address as *mut _, |symbol| {
                frames.extend(symbol.name().map(|name| Frame {
                    function: format!("{name:#}"),
                    file: symbol.filename().map(|file| file.display().to_string()),
                    line: symbol.lineno(),
                }));
            });
        }
        if frames.is_empty() {
            let mut frame = self.locate(address);
            if let Some(name) = objects::exported_name(address - 1) {
                frame.function = format!("{:#}", backtrace::SymbolName::new(&name));
            }
            frames.push(frame);
        }
        let start_up =
            frames.iter().position(|frame| frame.function.contains("__rust_begin_short_backtrace"));
        frames.truncate(start_up.unwrap_or(frames.len()));
        frames.retain(|frame| !is_plumbing(frame));
        Call { frames, is_start_up: start_up.is_some() }
    }

    /// The call's place in its program or library, as `addr2line` wants it. This reads no file.
    pub(super) fn locate(&self, address: usize) -> Frame {
        let module = self.module_at(address);
        let offset = address - 1 - module.map_or(0, |module| module.bias);
        let file = module.map(|module| module.path.display().to_string());
        Frame { function: format!("{offset:#x}"), file, line: None }
    }
}

/// Whether `frame` is ours, the unwinder's or the standard library's, and so tells the user nothing.
fn is_plumbing(frame: &Frame) -> bool {
    // With line tables alone, an inlined function has a bare name, so its file has to speak for it.
    let sources = [concat!(env!("CARGO_MANIFEST_DIR"), "/src/"), "/rustc/", "/backtrace-0."];
    let crates = ["graphpool::", "backtrace::", "core::", "alloc::", "std::", "__rust_try"];
    let is_ours = |path: &str| crates.iter().any(|name| path.starts_with(name));
    // A user's trait on one of our types, or on `Vec`, has a name that starts with that type's.
    let implemented = frame.function.strip_prefix('<').and_then(|rest| rest.rsplit_once(" as "));
    (is_ours(frame.function.trim_start_matches('<'))
        && implemented.is_none_or(|(_, path)| is_ours(path)))
        || frame
            .file
            .as_ref()
            .is_some_and(|file| sources.iter().any(|source| file.contains(source)))
}
