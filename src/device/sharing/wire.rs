//! Messages that carry open files over a Unix socket.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// The most that one message carries.
pub(super) const MAX_FILES: usize = 64;

const SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));

/// `bytes` must be few enough for the socket to take all or none of them.
pub(super) fn send(socket: impl AsFd, bytes: &[u8], files: &[OwnedFd]) -> io::Result<()> {
    let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&files));
    }
    match retry_on_intr(|| {
        sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
    }) {
        Err(Errno::TOOMANYREFS) => Err(too_many_files()),
        sent => Ok(sent.map(drop)?),
    }
}

/// Returns how much of `bytes` one message has filled, and its files.
pub(super) fn receive(socket: impl AsFd, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut slices = [IoSliceMut::new(bytes)];
    let message =
        retry_on_intr(|| recvmsg(&socket, &mut slices, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let mut files = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = part {
            files.extend(rights);
        }
    }
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(too_many_files());
    }
    if message.bytes == 0 {
        return Err(io::Error::new(
            ErrorKind::UnexpectedEof,
            "the other end of the socket is closed",
        ));
    }
    Ok((message.bytes, files))
}

fn too_many_files() -> io::Error {
    io::Error::other("each of its mappings takes a file on the way, and `ulimit -n` allows too few")
}
