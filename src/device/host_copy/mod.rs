//! Copies of device memory that wait on the host during a sleep.
//!
//! The bus is at its quickest with pinned memory, but pinning takes longer than the copy itself. So a copy that
//! is used once stays pageable, and many threads [move](transfer) it through small pinned buffers. One that is
//! kept for the next sleep is pinned, and the device then reaches it directly.

mod pages;
mod transfer;

use std::collections::BTreeMap;
use std::ops::Range;

use pages::{HostPages, has_room_for};
use rangemap::RangeSet;
pub(super) use transfer::Staging;
use transfer::{Mover, in_parallel};

use super::memory::len_of;
use super::{Device, DeviceResult};
use crate::{Error, Result};

/// The most addresses that one piece covers. A piece is one thread's unit of work.
const WINDOW: u64 = 32 << 20;

/// The host's side of some device memory.
#[derive(Default)]
pub(crate) struct HostCopy {
    /// By the first address of each one's window. No window spans two mappings.
    pieces: BTreeMap<u64, Piece>,
}

struct Piece {
    /// The device's bytes, which lie end to end in `pages`.
    spans: Vec<Range<u64>>,
    pages: HostPages,
}

impl HostCopy {
    /// Makes this ready to hold the bytes of `mappings` that are `wanted`. It reuses its pages where it can.
    pub(crate) fn arrange(
        &mut self,
        mappings: &[Range<u64>],
        wanted: &RangeSet<u64>,
    ) -> Result<()> {
        let mut earlier = std::mem::take(&mut self.pieces);
        for mapping in mappings {
            for start in mapping.clone().step_by(WINDOW as usize) {
                let end = mapping.end.min(start + WINDOW);
                let clip = |span: &Range<u64>| span.start.max(start)..span.end.min(end);
                let spans: Vec<_> = wanted.overlapping(start..end).map(clip).collect();
                let len = spans.iter().map(len_of).sum();
                let pages = match earlier.remove(&start) {
                    _ if len == 0 => continue,
                    Some(piece) if piece.pages.len() >= len => piece.pages,
                    _ => HostPages::new(len).ok_or(Error::HostOutOfMemory)?,
                };
                self.pieces.insert(start, Piece { spans, pages });
            }
        }
        Ok(())
    }

    /// Adds a copy of other mappings.
    pub(crate) fn append(&mut self, mut other: Self) {
        self.pieces.append(&mut other.pieces);
    }

    /// Drops what was copied from a mapping that has been released for good, and returns how much that was.
    pub(crate) fn forget(&mut self, mapping: Range<u64>) -> u64 {
        let gone = self.pieces.extract_if(mapping, |_, _| true);
        gone.map(|(_, piece)| piece.pages.len() as u64).sum()
    }

    /// How much host memory this takes.
    pub(crate) fn bytes(&self) -> u64 {
        self.pieces.values().map(|piece| piece.pages.len() as u64).sum()
    }

    /// Fills `copies` from the device, on which no work may still be writing those bytes. With `pins`, they are
    /// pinned as far as the host allows.
    pub(crate) fn download_all(device: &Device, copies: &mut [Self], pins: bool) -> Result<()> {
        let pieces = pieces_of(copies);
        let pageable = pageable_bytes(&pieces);
        // The system grants any mapping, and kills the process later if it cannot back that.
        if !has_room_for(pageable) {
            return Err(Error::HostOutOfMemory);
        }
        let download = |mover: &mut Mover, piece: &mut Piece| {
            if pins {
                piece.pages.pin(device);
            }
            mover.download(&piece.spans, &mut piece.pages)
        };
        Ok(in_parallel(pieces, pageable, || Mover::new(device, pageable), download)?)
    }

    /// Writes `copies` back to the device, and returns once the bytes have arrived.
    pub(crate) fn upload_all(device: &Device, copies: &mut [Self]) -> DeviceResult<()> {
        let pieces = pieces_of(copies);
        let pageable = pageable_bytes(&pieces);
        let upload =
            |mover: &mut Mover, piece: &mut Piece| mover.upload(&piece.spans, &piece.pages);
        in_parallel(pieces, pageable, || Mover::new(device, pageable), upload)
    }

    /// Drops `copies` on several threads, because unmapping can take as long as the upload did.
    pub(crate) fn release_all(copies: Vec<Self>) {
        let bytes = copies.iter().map(Self::bytes).sum();
        let pieces = copies.into_iter().flat_map(|copy| copy.pieces.into_values()).collect();
        let release = |(): &mut (), piece: Piece| {
            drop(piece);
            Ok(())
        };
        _ = in_parallel(pieces, bytes, || Ok(()), release);
    }
}

fn pieces_of(copies: &mut [HostCopy]) -> Vec<&mut Piece> {
    copies.iter_mut().flat_map(|copy| copy.pieces.values_mut()).collect()
}

fn pageable_bytes(pieces: &[&mut Piece]) -> u64 {
    let pageable = pieces.iter().filter(|piece| !piece.pages.is_pinned());
    pageable.map(|piece| piece.pages.len() as u64).sum()
}
