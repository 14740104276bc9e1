//! Pages that two processes' host devices can both map, because they lie in a file in memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, fstat, memfd_create};

/// A file with the same contents as `bytes`. Its pages of zeros take no memory.
pub(super) fn file_of(bytes: &[u8]) -> io::Result<File> {
    const ZEROS: [u8; 4096] = [0; 4096];
    let file = File::from(memfd_create("graphpool", MemfdFlags::CLOEXEC)?);
    file.set_len(bytes.len() as u64)?;
    let pages = (0..).step_by(ZEROS.len()).zip(bytes.chunks(ZEROS.len()));
    for (offset, page) in pages.filter(|&(_, page)| page != ZEROS) {
        file.write_all_at(page, offset)?;
    }
    Ok(file)
}

/// Maps all of `file` in the place of `span`.
///
/// # Safety
/// `span` must be the caller's, and nothing may be reading or writing it.
pub(super) unsafe fn map_over(span: &Range<u64>, file: BorrowedFd<'_>) -> io::Result<()> {
    let len = span.end - span.start;
    if fstat(file)?.st_size as u64 != len {
        return Err(io::Error::other("the file is not as long as the mapping"));
    }
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
    // SAFETY: the caller vouches for what is replaced.
    let start =
        unsafe { libc::mmap(span.start as _, len as _, access, flags, file.as_raw_fd(), 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
}
