//! The cached rules against `backtrace::trace`.

use std::ffi::c_void;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;

use libloading::Library;
use parking_lot::Mutex;

use super::{Addresses, MAX_DEPTH, unwind, unwind_slowly, walk::walk};
use crate::history::Stack;

/// Held by the tests that load libraries, so that one can tell where the next will go.
static LOADER: Mutex<()> = Mutex::new(());

/// One stack, taken in each way.
#[derive(Default)]
struct Sample {
    is_cached: bool,
    ours: Addresses,
    theirs: Addresses,
    stack: Stack,
}

impl Sample {
    #[inline(never)]
    fn take() -> Self {
        let mut sample =
            Self { is_cached: walk(&mut Addresses::new()).is_some(), ..Self::default() };
        unwind(&mut sample.ours);
        unwind_slowly(&mut sample.theirs);
        sample.stack = Stack::take();
        sample
    }

    /// Checks that the two agree from the caller of `take` outwards, and gives that many frames.
    #[track_caller]
    fn agreed(&self) -> usize {
        let callers = |addresses: &Addresses| -> Vec<usize> {
            let is_take = |&address: &usize| {
                let mut found = false;
                backtrace::resolve(address as *mut c_void, |symbol| {
                    found |= symbol
                        .name()
                        .is_some_and(|name| format!("{name:#}").ends_with("Sample::take"));
                });
                found
            };
            addresses[addresses.iter().position(is_take).unwrap() + 1..].to_vec()
        };
        let (mut ours, theirs) = (callers(&self.ours), callers(&self.theirs));
        if self.theirs.len() == MAX_DEPTH {
            ours.truncate(theirs.len());
        }
        assert_eq!(ours, theirs);
        ours.len()
    }
}

#[inline(never)]
fn below(depth: usize) -> Sample {
    black_box(if depth == 0 { Sample::take() } else { below(depth - 1) })
}

fn compile(folder: &Path, name: &str, flags: &str) -> PathBuf {
    let (source, library) = (folder.join("frames.c"), folder.join(name));
    std::fs::write(&source, include_str!("frames.c")).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC"]).args(flags.split(' ')).arg(source).arg("-o").arg(&library);
    assert!(compiler.status().unwrap().success());
    library
}

type Through = unsafe extern "C" fn(unsafe extern "C" fn(*mut Sample), *mut Sample);

fn load(path: &Path) -> Library {
    // SAFETY: these libraries have no initialisers.
    unsafe { Library::new(path) }.unwrap()
}

fn function(library: &Library, name: &str) -> Through {
    // SAFETY: every function in `frames.c` has this type.
    *unsafe { library.get(name) }.unwrap()
}

fn sample_through(function: Through) -> Sample {
    unsafe extern "C" fn take(sample: *mut Sample) {
        // SAFETY: it is the pointer below.
        unsafe { *sample = Sample::take() }
    }
    let mut sample = Sample::default();
    // SAFETY: the function only hands its second argument to its first.
    unsafe { function(take, &raw mut sample) };
    sample
}

#[test]
fn rust_frames_agree_at_every_depth() {
    let shallow = below(0).agreed();
    for depth in [1, 7, 20] {
        let sample = below(depth);
        assert!(sample.is_cached);
        assert_eq!(sample.agreed(), shallow + depth);
    }
    let deep = below(200);
    assert_eq!((deep.ours.len(), deep.ours.spilled()), (MAX_DEPTH, false));
    assert!(deep.agreed() > 50);
}

#[test]
fn c_and_cpp_frames_agree_however_they_were_compiled() {
    let (_loader, folder) = (LOADER.lock(), tempfile::tempdir().unwrap());
    let builds = ["-O0", "-O2 -fomit-frame-pointer", "-O2 -x c++ -Wl,--no-as-needed -lstdc++"];
    for (index, flags) in builds.iter().enumerate() {
        let flags = format!("{flags} -DPADDING=4096");
        let library = load(&compile(folder.path(), &format!("{index}.so"), &flags));
        for name in ["padded", "variable", "through_libc", "realigned", "in_a_handler"] {
            let sample = sample_through(function(&library, name));
            assert!(sample.agreed() > 5, "{name} with {flags}");
            if name != "realigned" {
                assert_eq!(sample.is_cached, name != "in_a_handler", "{name} with {flags}");
            }
        }
    }
}

#[test]
fn a_frame_with_no_unwind_table_ends_the_stack() {
    let (_loader, folder) = (LOADER.lock(), tempfile::tempdir().unwrap());
    let flags = "-O2 -DPADDING=64 -fno-asynchronous-unwind-tables";
    let library = load(&compile(folder.path(), "bare.so", flags));
    let sample = sample_through(function(&library, "padded"));
    assert!(!sample.is_cached && sample.agreed() <= 2);
}

#[test]
fn a_library_does_not_inherit_the_rules_or_names_of_the_one_it_replaces() {
    let (_loader, folder) = (LOADER.lock(), tempfile::tempdir().unwrap());
    // Frames that differ by this much have the same place in a thread's copy of the rules.
    let builds = [("first", 1024), ("other", 3072)].map(|(name, padding)| {
        let flags = format!("-O2 -DPADDING={padding} -Dpadded={name}");
        (name, compile(folder.path(), &format!("{name}.so"), &flags))
    });
    let (mut last, mut replacements) = (0, 0);
    for (name, path) in builds.iter().cycle().take(20) {
        let library = load(path);
        let through = function(&library, name);
        replacements += usize::from(std::mem::replace(&mut last, through as usize) == last);
        let sample = sample_through(through);
        assert!(sample.is_cached && sample.agreed() > 5);
        assert_eq!(sample.stack.resolve()[0].function, *name);
    }
    assert!(replacements > 0, "no library took another's place");
}

#[test]
fn threads_agree_while_they_run_and_as_they_exit() {
    struct AtExit(mpsc::Sender<Sample>);

    impl Drop for AtExit {
        fn drop(&mut self) {
            self.0.send(below(3)).unwrap();
        }
    }

    thread_local!(static AT_EXIT: std::cell::OnceCell<AtExit> = const { std::cell::OnceCell::new() });
    let (sender, samples) = mpsc::channel();
    for (depth, sender) in vec![sender; 4].into_iter().enumerate() {
        std::thread::spawn(move || {
            sender.send(below(depth)).unwrap();
            AT_EXIT.with(|cell| _ = cell.set(AtExit(sender)));
        });
    }
    assert_eq!(samples.iter().filter(|sample| sample.is_cached && sample.agreed() > 3).count(), 8);
}
