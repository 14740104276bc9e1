//! Passing mappings to another process.
//!
//! The user's socket carries one short message, with one end of a new socket: the *lifeline*. The mappings wait
//! in that as files, so a failure can never leave the user's socket with half a message. The sender then
//! [watches](lifelines) its own end, to learn when the receiver has finished or died.
//!
//! ```text
//! sender ──▶ receiver    a `Header`, and then batches of mappings: their lengths, with a file for each
//! receiver ──▶ sender    `USING`, with a file for its process; in the end, `DONE`
//! ```

mod lifelines;
mod wire;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

pub(super) use lifelines::Lifelines;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::{Device, DeviceResult, PAGE};
use crate::{Error, Result};

/// What the user's socket carries. The last character is the version of this protocol.
const GREETING: [u8; 8] = *b"gpshare1";
const USING: u8 = 1;
const DONE: u8 = 2;

/// Whether the pages are a host device's, the length of all the mappings, and the start and end of the shared
/// bytes as offsets in those.
type Header = [u64; 4];

/// The receiver's side of one share. Dropping it tells the sender that no work uses the bytes any more.
pub(crate) struct Arrival {
    lifeline: OwnedFd,
    /// The length of all the mappings together.
    pub len: u64,
    /// The offsets of the shared bytes in those.
    pub part: Range<u64>,
}

/// One of the sender's mappings.
pub(crate) struct Parcel {
    file: OwnedFd,
    pub len: u64,
}

impl Device {
    /// Sends `part` of some `mappings`, which ascend with no gap. `hold` must keep those as they are. It is dropped at
    /// the first sweep after the receiver has finished.
    pub(crate) fn send_mappings(
        &self,
        socket: &UnixStream,
        mappings: &[Range<u64>],
        part: Range<u64>,
        hold: Box<dyn Send>,
    ) -> Result<()> {
        let failed = |source| Error::Sharing { action: "send", source };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
            .map_err(|error| failed(error.into()))?;
        let start = mappings.first().map_or(part.start, |first| first.start);
        let end = mappings.last().map_or(start, |last| last.end);
        let header: Header =
            [self.is_host().into(), end - start, part.start - start, part.end - start];
        wire::send(&ours, bytemuck::bytes_of(&header), &[]).map_err(failed)?;
        for batch in mappings.chunks(wire::MAX_FILES) {
            let export =
                |span: &Range<u64>| self.relaxed(|backend| backend.export_mapping(span.clone()));
            let files: Vec<_> = batch.iter().map(export).collect::<DeviceResult<_>>()?;
            let lens: Vec<u64> = batch.iter().map(|span| span.end - span.start).collect();
            wire::send(&ours, bytemuck::cast_slice(&lens), &files).map_err(failed)?;
        }
        let refused = self.0.lifelines.lock().watch(ours, hold);
        // The hold is dropped here, with no lock held.
        refused.map_err(|(error, _hold)| failed(error))?;
        wire::send(socket, &GREETING, &[theirs]).map_err(failed)
    }

    /// Reads the next share from `socket`, and waits for one if the socket blocks.
    pub(crate) fn receive_mappings(&self, socket: &UnixStream) -> Result<Arrival> {
        let mut greeting = [0; GREETING.len()];
        let (_, mut files) = wire::receive(socket, &mut greeting).map_err(not_received)?;
        let lifeline = files.pop().filter(|_| greeting == GREETING).ok_or_else(garbled)?;
        let mut header = Header::default();
        let (read, _) =
            wire::receive(&lifeline, bytemuck::bytes_of_mut(&mut header)).map_err(not_received)?;
        let [is_host, len, start, end] = header;
        if read != size_of::<Header>() || !len.is_multiple_of(PAGE) || start > end || end > len {
            return Err(garbled());
        }
        if is_host != u64::from(self.is_host()) && len > 0 {
            let why = "one process has a GPU, and the other a host device";
            return Err(not_received(io::Error::new(ErrorKind::Unsupported, why)));
        }
        Ok(Arrival { lifeline, len, part: start..end })
    }

    /// Maps `parcel` at `start`, inside a reservation. It is unmapped like any other mapping.
    pub(crate) fn import(&self, parcel: Parcel, start: u64) -> DeviceResult<Range<u64>> {
        let span = start..start + parcel.len;
        self.relaxed(|backend| backend.import_mapping(span.clone(), parcel.file.as_fd()))
            .map(|()| span)
    }
}

impl Arrival {
    /// The next few mappings, which come to no more than the `remaining` bytes.
    pub(crate) fn next_batch(&self, remaining: u64) -> Result<Vec<Parcel>> {
        let mut lens = [0u64; wire::MAX_FILES];
        let (read, files) = wire::receive(&self.lifeline, bytemuck::bytes_of_mut(&mut lens))
            .map_err(not_received)?;
        let lens = &lens[..read / size_of::<u64>()];
        let total = lens.iter().copied().fold(0, u64::saturating_add);
        let are_pages = lens.iter().all(|&len| len > 0 && len.is_multiple_of(PAGE));
        if lens.is_empty() || lens.len() != files.len() || !are_pages || total > remaining {
            return Err(garbled());
        }
        Ok(files.into_iter().zip(lens).map(|(file, &len)| Parcel { file, len }).collect())
    }

    /// Tells the sender that work may use the bytes from now on.
    pub(crate) fn begin_use(&self) {
        // Before Linux 5.3 there is no such file. And if the sender has gone, nobody needs to know.
        let process = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        _ = wire::send(&self.lifeline, &[USING], process.as_slice());
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        _ = wire::send(&self.lifeline, &[DONE], &[]);
    }
}

fn not_received(source: io::Error) -> Error {
    Error::Sharing { action: "receive", source }
}

fn garbled() -> Error {
    let why = "the socket's next bytes are not from `Buffer::send`, or are from another release of graphpool";
    not_received(io::Error::new(ErrorKind::InvalidData, why))
}
