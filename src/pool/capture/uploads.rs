//! Uploads that are made during a capture. The graph gets its own copy of the bytes.

use crate::Result;
use crate::device::Stream;
use crate::history::Stack;
use crate::pool::lane::Shared;
use crate::pool::private::Constant;

/// If `stream` is capturing into a pool, captures a copy of `bytes` to `address`. Says whether it has.
pub(crate) fn capture_upload(
    shared: &Shared,
    stream: &Stream,
    address: u64,
    bytes: &[u8],
) -> Result<bool> {
    let target =
        stream.capture_id()?.and_then(|capture| shared.routes().target_of_capture(capture));
    let Some(target) = target else { return Ok(false) };
    if bytes.is_empty() {
        return Ok(true);
    }
    let stack = if target.stacks { Stack::take() } else { Stack::default() };
    let host = stream.store(address, bytes)?;
    if let Some(mut lane) = target.lane.lock()
        && let Some(recording) = lane.recording_mut()
    {
        if let Some(host) = &host {
            recording.add_host_data(host.start, || bytes.into());
        }
        recording.add_constant(Constant { address, bytes: bytes.len() as u64, stack }, host);
    }
    Ok(true)
}
