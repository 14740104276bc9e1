//! What the dynamic loader knows of the program and its libraries.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libc::{Elf64_Phdr, dl_phdr_info};

/// The program or a library. It cannot be unloaded while this is lent.
pub(super) struct Object<'a>(&'a dl_phdr_info);

/// Where an object is, for as long as it stays loaded.
#[derive(Clone, PartialEq, Eq)]
pub(in crate::history) struct Module {
    pub path: PathBuf,
    /// What was added to the addresses in its file.
    pub bias: usize,
    pub segments: Vec<Range<usize>>,
}

/// Shows `visit` each object until it has an answer. The loader's list is locked meanwhile.
fn find_map<T>(mut visit: impl FnMut(&Object<'_>) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(&Object<'_>) -> bool;

    unsafe extern "C" fn each(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader lends `info` for this call, and `visit` is the pointer made below.
        unsafe { (*visit.cast::<Visit<'_>>())(&Object(&*info)).into() }
    }

    let mut answer = None;
    let mut is_done: Visit<'_> = &mut |object| {
        answer = visit(object);
        answer.is_some()
    };
    // SAFETY: `each` takes its last argument for what this is, and keeps nothing.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut is_done).cast()) };
    answer
}

pub(super) fn with_object_at<T>(address: usize, read: impl Fn(&Object<'_>) -> T) -> Option<T> {
    find_map(|object| object.contains(address).then(|| read(object)))
}

/// How many objects have ever been unloaded.
pub(super) fn unloads() -> u64 {
    find_map(|object| Some(object.0.dlpi_subs)).unwrap_or(0)
}

/// Everything that is loaded now.
pub(in crate::history) fn modules() -> Vec<Module> {
    let (mut modules, program) = (Vec::new(), std::env::current_exe().unwrap_or_default());
    find_map::<()>(|object| {
        let path = if object.is_program() { program.clone() } else { object.name().into() };
        let segments = object.segments(libc::PT_LOAD).map(|(span, _)| span).collect();
        modules.push(Module { path, bias: object.0.dlpi_addr as usize, segments });
        None
    });
    modules
}

/// The exported function that `address` is in.
pub(in crate::history) fn exported_name(address: usize) -> Option<Vec<u8>> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` takes any address, and fills in `info` if it succeeds.
    let name = unsafe {
        (libc::dladdr(address as *const c_void, info.as_mut_ptr()) != 0)
            .then(|| info.assume_init().dli_sname as usize)?
    };
    // The name is in the library, so it is copied while that cannot be unloaded.
    with_object_at(name, |object| {
        Some(CStr::from_bytes_until_nul(object.constants_from(name)?).ok()?.to_bytes().to_vec())
    })?
}

impl Object<'_> {
    fn name(&self) -> &OsStr {
        // SAFETY: the loader's names are C strings.
        let name =
            (!self.0.dlpi_name.is_null()).then(|| unsafe { CStr::from_ptr(self.0.dlpi_name) });
        OsStr::from_bytes(name.unwrap_or_default().to_bytes())
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, &Elf64_Phdr)> {
        // SAFETY: the loader says that there are this many headers there.
        let all = unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        all.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.0.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            (start..start + header.p_memsz as usize, header)
        })
    }

    fn contains(&self, address: usize) -> bool {
        self.segments(libc::PT_LOAD).any(|(span, _)| span.contains(&address))
    }

    fn is_program(&self) -> bool {
        // SAFETY: this only reads what the kernel told the process at its start.
        self.0.dlpi_phdr as u64 == unsafe { libc::getauxval(libc::AT_PHDR) }
    }

    /// Whether it is loaded for as long as this code is: it is the program, the C library or us.
    pub(super) fn is_permanent(&self) -> bool {
        let needed = [libc::getauxval as *const (), unloads as *const ()];
        self.is_program() || needed.iter().any(|function| self.contains(function.addr()))
    }

    /// The bytes from `address` to the end of its segment, if that is read-only.
    pub(super) fn constants_from(&self, address: usize) -> Option<&[u8]> {
        let (span, _) = self.segments(libc::PT_LOAD).find(|(span, header)| {
            span.contains(&address) && header.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R
        })?;
        let start = std::ptr::with_exposed_provenance(address);
        // SAFETY: the segment is readable and constant, and stays mapped while `self` is lent.
        Some(unsafe { std::slice::from_raw_parts(start, span.end - address) })
    }

    /// The bytes that begin with its `.eh_frame_hdr`.
    pub(super) fn unwind_index(&self) -> Option<&[u8]> {
        self.constants_from(self.segments(libc::PT_GNU_EH_FRAME).next()?.0.start)
    }
}
