//! Telling which values point into host memory that the driver does not know.

use std::io::{ErrorKind, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;

use ahash::AHashMap;

use crate::device::{Device, Residence};

/// No system has smaller pages.
const HOST_PAGE: u64 = 4096;

/// Below this a value is far more likely to be a count, whatever is mapped there.
const LOWEST: u64 = 1 << 32;

/// Remembers its answers, so it must not outlive one comparison.
pub(super) struct HostPointers<'a> {
    device: &'a Device,
    by_page: AHashMap<u64, bool>,
    pipe: Option<(PipeReader, PipeWriter)>,
}

impl<'a> HostPointers<'a> {
    pub(super) fn new(device: &'a Device) -> Self {
        Self { device, by_page: AHashMap::new(), pipe: None }
    }

    pub(super) fn includes(&mut self, value: u64) -> bool {
        let page = value / HOST_PAGE * HOST_PAGE;
        if let Some(&known) = self.by_page.get(&page) {
            return known;
        }
        let answer = value >= LOWEST
            && self.device.residence(value) == Ok(Residence::Unknown)
            && self.is_readable(page);
        self.by_page.insert(page, answer);
        answer
    }

    /// Being mapped is not enough: the driver maps the device's unused addresses too, with no access.
    fn is_readable(&mut self, page: u64) -> bool {
        if self.pipe.is_none() {
            self.pipe = std::io::pipe().ok();
        }
        let Some((reader, writer)) = &mut self.pipe else {
            // SAFETY: an asynchronous `msync` changes nothing, and fails if the page is not mapped.
            return unsafe { libc::msync(page as _, 1, libc::MS_ASYNC) } == 0;
        };
        // SAFETY: the kernel reads the byte, and gives an error instead of a fault if it cannot.
        while unsafe { libc::write(writer.as_raw_fd(), page as _, 1) } != 1 {
            if std::io::Error::last_os_error().kind() != ErrorKind::Interrupted {
                return false;
            }
        }
        // This keeps the pipe from filling up.
        _ = reader.read_exact(&mut [0]);
        true
    }
}
