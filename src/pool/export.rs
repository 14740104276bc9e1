//! Showing a block to another process.

use super::{Backing, Buffer};
use crate::{AddressProblem, Error, Result};

/// What another process needs in order to reach a block, by legacy IPC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IpcHandle {
    /// The `CUipcMemHandle` of the block's segment, for `cuIpcOpenMemHandle`. A host device's opens nowhere.
    pub segment: [u8; 64],
    /// How far into that the buffer starts.
    pub offset: u64,
}

impl Buffer {
    /// A handle by which another process can reach these bytes, for as long as the block lives here.
    ///
    /// It is an [`Error::WrongBacking`] unless the block's pool is made of [`Backing::Segments`]. The other
    /// process can reach the whole segment, and nothing orders its work with ours.
    pub fn export(&self) -> Result<IpcHandle> {
        let address = self.address();
        let unknown = || Error::BadAddress { address, problem: AddressProblem::Unknown };
        let (lane, slot) = self
            .block
            .and_then(|block| Some((block.lane.lock()?, block.slot)))
            .ok_or_else(unknown)?;
        if lane.backing() != Backing::Segments {
            return Err(Error::WrongBacking { action: "export a block", needs: Backing::Segments });
        }
        let first = lane.blocks[slot].address;
        let (segment, _) = lane.arenas[slot.arena()]
            .chunks()
            .find(|(segment, _)| segment.contains(&first))
            .ok_or_else(unknown)?;
        Ok(IpcHandle {
            segment: lane.core.device.export_segment(segment.start)?,
            offset: address - segment.start,
        })
    }
}
