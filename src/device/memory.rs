//! Address reservations, and the pages behind them.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;

use super::backend::Backend;
use super::{Device, DeviceResult, Residence};
use crate::Result;
use crate::sync::atomic::{AtomicU64, Ordering};

/// Device memory is backed in multiples of this.
pub(crate) const PAGE: u64 = 2 << 20;

/// How many bytes `span` has.
pub(super) fn len_of(span: &Range<u64>) -> usize {
    (span.end - span.start) as usize
}

/// Where to ask for `len` addresses. The driver's own choice can be as low as 2³³, and the audit would take a
/// kernel's pair of small integers for one of those.
pub(super) fn preferred_address(len: u64) -> u64 {
    const PREFERRED: Range<u64> = 0x2b10_0000_0000..0x5000_0000_0000;
    static ASKED: AtomicU64 = AtomicU64::new(0);
    let asked = ASKED.fetch_add(len.next_multiple_of(1 << 30), Ordering::Relaxed);
    PREFERRED.start + asked % (PREFERRED.end - PREFERRED.start)
}

/// A copy of the bytes of `values`, as a device would read them. Padding has whatever was in memory.
pub(crate) fn bytes_of<T>(values: &[T]) -> Arc<[u8]> {
    let len = size_of_val(values);
    let mut bytes = vec![0u8; len];
    // The compiler knows `memcpy` by name, and would take padding to stay uninitialised in the copy.
    let copy: unsafe extern "C" fn(_, _, _) -> _ = black_box(libc::memcpy);
    if len > 0 {
        // SAFETY: both sides have `len` bytes, and the vector is new.
        unsafe { copy(bytes.as_mut_ptr().cast(), values.as_ptr().cast(), len) };
    }
    bytes.into()
}

impl Device {
    /// All of the device's memory, in bytes.
    pub fn capacity(&self) -> u64 {
        self.0.properties.capacity
    }

    /// The bytes that no program holds, by the driver's own count.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.relaxed(|backend| backend.free_bytes())?)
    }

    pub(crate) fn has_virtual_memory(&self) -> bool {
        self.0.properties.virtual_memory
    }

    pub(crate) fn residence(&self, address: u64) -> DeviceResult<Residence> {
        self.relaxed(|backend| backend.residence(address))
    }

    pub(crate) fn reserve(&self, len: u64) -> DeviceResult<Range<u64>> {
        self.relaxed(|backend| backend.reserve(len)).map(|start| self.note_span(start, len))
    }

    fn note_span(&self, start: u64, len: u64) -> Range<u64> {
        self.0.lowest_address.fetch_min(start, Ordering::Relaxed);
        start..start + len
    }

    /// Holds all of this device's blocks, and the host memory that the system maps.
    pub(super) fn likely_addresses(&self) -> Range<u64> {
        self.0.lowest_address.load(Ordering::Relaxed).min(1 << 46)..1 << 48
    }

    pub(crate) fn unreserve(&self, span: Range<u64>) -> DeviceResult<()> {
        self.relaxed(|backend| backend.unreserve(span))
    }

    pub(crate) fn map(&self, span: Range<u64>, peers: &[Device]) -> DeviceResult<()> {
        self.relaxed(|backend| backend.map(span, &backends_of(peers)))
    }

    /// Takes effect at once: no queued work may still touch `span`.
    pub(crate) fn unmap(&self, span: Range<u64>) -> DeviceResult<()> {
        self.relaxed(|backend| backend.unmap(span))
    }

    pub(crate) fn allocate_segment(&self, len: u64, peers: &[Device]) -> DeviceResult<Range<u64>> {
        self.relaxed(|backend| backend.allocate_segment(len, &backends_of(peers)))
            .map(|start| self.note_span(start, len))
    }

    pub(crate) fn export_segment(&self, start: u64) -> DeviceResult<[u8; 64]> {
        self.relaxed(|backend| backend.export_segment(start))
    }

    /// The driver may wait for the whole device here.
    pub(crate) fn free_segment(&self, span: Range<u64>) -> DeviceResult<()> {
        self.relaxed(|backend| backend.free_segment(span.start))
    }
}

/// Peers.
impl Device {
    pub(crate) fn admit_peer(&self, peer: &Device) -> DeviceResult<()> {
        self.relaxed(|backend| backend.admit_peer(peer.backend()))
    }

    pub(crate) fn open_mapping_to(&self, span: Range<u64>, peer: &Device) -> DeviceResult<()> {
        self.relaxed(|backend| backend.open_mapping_to(span, peer.backend()))
    }

    pub(crate) fn open_segment_to(&self, span: Range<u64>, peer: &Device) -> DeviceResult<()> {
        self.relaxed(|backend| backend.open_segment_to(span, peer.backend()))
    }
}

fn backends_of(devices: &[Device]) -> Vec<&dyn Backend> {
    devices.iter().map(Device::backend).collect()
}
