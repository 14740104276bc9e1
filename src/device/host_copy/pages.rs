//! Host memory in huge pages, which can be pinned.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::device::Device;
use crate::device::garbage::Garbage;

/// Lengths are rounded up to this, which is a whole number of pages on any system.
const GRANULE: usize = 64 << 10;

/// It is not worth asking the system about less memory than this.
const TRIFLE: u64 = 16 << 20;

pub(super) struct HostPages {
    /// Present until the drop.
    map: Option<MmapMut>,
    pinned_for: Option<Device>,
}

impl HostPages {
    /// At least `len` bytes, which take no memory until they are touched.
    pub(super) fn new(len: usize) -> Option<Self> {
        Some(Self { map: Some(map_huge(len)?), pinned_for: None })
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.pinned_for.is_some()
    }

    /// The pages stay pageable if the host will not pin them.
    pub(super) fn pin(&mut self, device: &Device) {
        // SAFETY: once the pages are pinned, the drop leaves them to a sweep, which unpins them first.
        let pin = |map| unsafe { pin(map, device) };
        if !self.is_pinned() && self.map.as_mut().is_some_and(pin) {
            self.pinned_for = Some(device.clone());
        }
    }
}

pub(super) fn map_huge(len: usize) -> Option<MmapMut> {
    let map = MmapMut::map_anon(len.next_multiple_of(GRANULE)).ok()?;
    // Small pages are only slower.
    _ = map.advise(Advice::HugePage);
    Some(map)
}

/// Pins `map` for `device`, and says whether the host has allowed that.
///
/// # Safety
/// If so, `map` must not be dropped while the device lasts, unless it has been unpinned.
pub(super) unsafe fn pin(map: &mut MmapMut, device: &Device) -> bool {
    // The driver would fault the pages in under a lock of its own, for one thread at a time.
    _ = map.advise(Advice::PopulateWrite);
    // SAFETY: the caller keeps the pages.
    let pinned = device.relaxed(|backend| unsafe { backend.pin_host(&raw mut map[..]) });
    pinned.inspect_err(|error| tracing::debug!(%error, "host memory stays pageable")).is_ok()
}

/// Whether the process can touch `bytes` more, within the host's memory and its control group's limit.
pub(super) fn has_room_for(bytes: u64) -> bool {
    // The estimate is rough, and the page tables need room too.
    bytes < TRIFLE || available_bytes().is_none_or(|available| bytes + bytes / 16 <= available)
}

fn available_bytes() -> Option<u64> {
    let (mut system, this) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    let only_this = ProcessesToUpdate::Some(&[this]);
    system.refresh_processes_specifics(only_this, false, ProcessRefreshKind::nothing());
    // A group's free memory leaves out its file cache, which would give way.
    let group = system.process(this).and_then(|process| process.cgroup_limits());
    let in_group = group.map_or(u64::MAX, |group| group.total_memory.saturating_sub(group.rss));
    (system.total_memory() > 0)
        .then(|| in_group.min(system.available_memory() + system.free_swap()))
}

impl Deref for HostPages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.map.as_deref().unwrap_or_default()
    }
}

impl DerefMut for HostPages {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.map.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        if let Some((device, map)) = self.pinned_for.take().zip(self.map.take()) {
            device.discard(Garbage::Pinned(map));
        }
    }
}
