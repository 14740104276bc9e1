//! The host device's memory: real addresses, whose pages the kernel commits on first touch.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytemuck::Pod;
use rangemap::RangeSet;

use super::peers::Grants;
use super::{files, refuse};
use crate::device::memory::{len_of, preferred_address};
use crate::device::{DeviceError, DeviceErrorKind as Kind, DeviceResult, PAGE};

/// Every address in `mapped` is readable and writable, and only this value reaches it, unless it has been
/// [granted](Grants) to a peer.
pub(super) struct Memory {
    /// What the device is called among the grants.
    number: u64,
    /// Whether any of its pages have ever been granted to a peer.
    has_peers: bool,
    capacity: u64,
    pub used: u64,
    /// By start.
    reservations: BTreeMap<u64, Reservation>,
    /// By start.
    mappings: BTreeMap<u64, Mapping>,
    /// The union of `mappings`.
    mapped: RangeSet<u64>,
}

struct Mapping {
    end: u64,
    pages: Pages,
}

/// Another process can write the pages of a file at any time, just as it could on a GPU.
enum Pages {
    Private,
    Exported(File),
    /// These are the sender's, and do not count as used here.
    Imported,
}

/// Addresses aligned to a [`PAGE`], inside a larger mapping of the process.
struct Reservation {
    end: u64,
    outer: Range<u64>,
}

impl Memory {
    pub(super) fn new(number: u64, capacity: u64) -> Self {
        let (reservations, mappings, mapped) = Default::default();
        Self { number, has_peers: false, capacity, used: 0, reservations, mappings, mapped }
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.capacity - self.used
    }

    pub(super) fn reserve(&mut self, len: u64) -> DeviceResult<u64> {
        // As on a GPU, a range that has been given back is not the next to be reserved.
        let hint = preferred_address(len + PAGE);
        // SAFETY: with no flag, the address is only a hint, so this replaces nothing.
        let Some(outer) = (unsafe { blank(hint..hint + len + PAGE, 0) }) else {
            return refuse(
                "reserve",
                Kind::OutOfMemory,
                "the process has no such range of addresses",
            );
        };
        let start = outer.start.next_multiple_of(PAGE);
        self.reservations.insert(start, Reservation { end: start + len, outer });
        Ok(start)
    }

    pub(super) fn unreserve(&mut self, span: Range<u64>) -> DeviceResult<()> {
        let whole = self.reservations.get(&span.start).is_some_and(|found| found.end == span.end);
        if !whole || self.mapped.overlaps(&span) {
            return refuse("unreserve", Kind::InvalidValue, "not one whole, unmapped reservation");
        }
        self.reservations.remove(&span.start);
        Ok(())
    }

    fn check_vacant(&self, span: &Range<u64>) -> DeviceResult<()> {
        let reservation = self.reservations.range(..=span.start).next_back();
        let reserved = reservation.is_some_and(|(_, reservation)| span.end <= reservation.end);
        let aligned = span.start.is_multiple_of(PAGE) && span.end.is_multiple_of(PAGE);
        if span.is_empty() || !reserved || !aligned || self.mapped.overlaps(span) {
            return refuse("map", Kind::InvalidValue, "not whole, reserved and unmapped pages");
        }
        Ok(())
    }

    fn mapping(&mut self, call: &'static str, span: &Range<u64>) -> DeviceResult<&mut Mapping> {
        let whole = self.mappings.get_mut(&span.start).filter(|mapping| mapping.end == span.end);
        whole.map_or_else(|| refuse(call, Kind::InvalidValue, "not one whole mapping"), Ok)
    }

    fn add_mapping(&mut self, span: Range<u64>, pages: Pages) {
        self.mappings.insert(span.start, Mapping { end: span.end, pages });
        self.mapped.insert(span);
    }

    pub(super) fn map(&mut self, span: Range<u64>) -> DeviceResult<()> {
        self.check_vacant(&span)?;
        let len = span.end - span.start;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the span lies inside a reservation of ours.
        let commit = || unsafe { libc::mprotect(span.start as _, len as _, access) } == 0;
        if len > self.free_bytes() || !commit() {
            return refuse("map", Kind::OutOfMemory, "out of memory");
        }
        self.used += len;
        self.add_mapping(span, Pages::Private);
        Ok(())
    }

    /// Moves a mapping's pages into a file, unless they are in one already.
    pub(super) fn export(&mut self, span: Range<u64>) -> DeviceResult<OwnedFd> {
        let failed =
            |error: std::io::Error| DeviceError::new("export", Kind::Other, error.to_string());
        if let Pages::Private = self.mapping("export", &span)?.pages {
            let file = self.with_bytes(span.start, len_of(&span), |bytes| {
                let file = files::file_of(bytes)?;
                // SAFETY: we hold the only way to the bytes, and have finished reading them.
                unsafe { files::map_over(&span, file.as_fd()) }.map(|()| file)
            });
            self.mapping("export", &span)?.pages = Pages::Exported(file?.map_err(failed)?);
        }
        match &self.mapping("export", &span)?.pages {
            Pages::Exported(file) => Ok(file.try_clone().map_err(failed)?.into()),
            _ => refuse("export", Kind::InvalidValue, "the pages are another process's"),
        }
    }

    pub(super) fn import(&mut self, span: Range<u64>, file: BorrowedFd<'_>) -> DeviceResult<()> {
        self.check_vacant(&span)?;
        // SAFETY: the span lies inside a reservation of ours, and is not in use.
        unsafe { files::map_over(&span, file) }
            .or_else(|error| refuse("import", Kind::InvalidValue, error.to_string()))?;
        self.add_mapping(span, Pages::Imported);
        Ok(())
    }

    pub(super) fn unmap(&mut self, span: Range<u64>) -> DeviceResult<()> {
        if !matches!(self.mapping("unmap", &span)?.pages, Pages::Imported) {
            self.used -= span.end - span.start;
        }
        if self.has_peers {
            Grants::lock().revoke(&span);
        }
        self.mappings.remove(&span.start);
        self.mapped.remove(span.clone());
        // SAFETY: the span is ours, and `&mut self` shows that no slice of it is alive. Should this
        // fail, the old pages merely stay until the reservation goes.
        unsafe { blank(span, libc::MAP_FIXED) };
        Ok(())
    }

    pub(super) fn allocate_segment(&mut self, len: u64) -> DeviceResult<u64> {
        let start = self.reserve(len)?;
        self.map(start..start + len).inspect_err(|_| _ = self.reservations.remove(&start))?;
        Ok(start)
    }

    pub(super) fn free_segment(&mut self, start: u64) -> DeviceResult<()> {
        let end = self.reservations.get(&start).map_or(start, |reservation| reservation.end);
        self.unmap(start..end)?;
        self.unreserve(start..end)
    }

    pub(super) fn is_mapped(&self, span: &Range<u64>) -> bool {
        self.mapped.get(&span.start).is_some_and(|run| span.end <= run.end)
    }

    /// Lets the device numbered `peer` reach one whole mapping.
    pub(super) fn open_to(&mut self, span: Range<u64>, peer: u64) -> DeviceResult<()> {
        self.mapping("open_to", &span)?;
        self.has_peers = true;
        Grants::lock().add(peer, span);
        Ok(())
    }

    /// Whether work on this device can touch all of `span`, which may be a peer's.
    pub(super) fn can_reach(&self, span: &Range<u64>) -> bool {
        self.is_mapped(span) || Grants::lock().allow(self.number, span)
    }

    pub(super) fn with_bytes<T>(
        &mut self,
        start: u64,
        len: usize,
        act: impl FnOnce(&mut [u8]) -> T,
    ) -> DeviceResult<T> {
        if len == 0 {
            return Ok(act(&mut []));
        }
        let span = start..start.saturating_add(len as u64);
        let is_own = self.is_mapped(&span);
        let grants = (self.has_peers || !is_own).then(Grants::lock);
        if !is_own && !grants.as_ref().is_some_and(|grants| grants.allow(self.number, &span)) {
            let detail = format!("{len} bytes at {start:#x} are not mapped");
            return refuse("device work", Kind::IllegalAddress, detail);
        }
        // SAFETY: the bytes are mapped, and we hold `self` and, if a peer could reach them, the grants.
        Ok(act(unsafe { std::slice::from_raw_parts_mut(start as *mut u8, len) }))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for span in self.mapped.iter().filter(|_| self.has_peers) {
            Grants::lock().revoke(span);
        }
    }
}

/// Maps inaccessible, uncommitted pages.
///
/// # Safety
/// With `MAP_FIXED`, `span` must be the caller's, and no longer in use.
unsafe fn blank(span: Range<u64>, flags: i32) -> Option<Range<u64>> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let len = span.end - span.start;
    // SAFETY: the caller vouches for what is replaced.
    let start = unsafe { libc::mmap(span.start as _, len as _, libc::PROT_NONE, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| {
        // SAFETY: only advice, on the new mapping. Without it, one byte touched commits 2 MiB.
        _ = unsafe { libc::madvise(start, len as _, libc::MADV_NOHUGEPAGE) };
        start as u64..start as u64 + len
    })
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: `reserve` made this mapping, and nothing refers to it any more.
        unsafe { libc::munmap(self.outer.start as _, (self.outer.end - self.outer.start) as _) };
    }
}

/// A host device's memory, as a [`HostKernel`](crate::HostKernel) sees it.
///
/// An access to unmapped memory is an error. A kernel that returns one faults the device for good,
/// as it would a GPU.
pub struct HostMemory<'a>(pub(super) &'a mut Memory);

impl HostMemory<'_> {
    /// Copies `count` values from `address`.
    pub fn read<T: Pod>(&mut self, address: u64, count: usize) -> DeviceResult<Vec<T>> {
        let len = count.saturating_mul(size_of::<T>());
        self.0.with_bytes(address, len, |bytes| bytemuck::pod_collect_to_vec(bytes))
    }

    /// Copies `values` to `address`.
    pub fn write<T: Pod>(&mut self, address: u64, values: &[T]) -> DeviceResult<()> {
        let bytes = bytemuck::cast_slice(values);
        self.0.with_bytes(address, bytes.len(), |to| to.copy_from_slice(bytes))
    }
}

impl std::fmt::Debug for HostMemory<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostMemory").finish_non_exhaustive()
    }
}
