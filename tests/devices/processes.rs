//! Sharing a buffer with another process.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use graphpool::{Allocator, Backing, Buffer, Checks, Device, Error, Result};

use crate::growable::growable;
use crate::rig::*;

/// The first argument of the suite's own program, when it is to be the other process.
pub const CHILD: &str = "--receive-buffers";

const ADD_ONE: u8 = b'+';
const DROP: u8 = b'd';
const SEND_AND_EXIT: u8 = b's';

/// Receives a buffer on standard input, and then answers each command once it has carried that out.
pub fn child(device: &str) -> Result<()> {
    let device = if device == "host" { Device::host(Default::default()) } else { Device::cuda(0)? };
    let stream = device.new_stream()?;
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let (mut buffer, mut command) = (Some(Buffer::receive(&stream, &socket)?), [0]);
    while socket.read_exact(&mut command).is_ok() {
        match (command[0], &buffer) {
            (ADD_ONE, Some(buffer)) => {
                let bytes: Vec<u8> =
                    buffer.read::<u8>(&stream)?.iter().map(|byte| byte + 1).collect();
                buffer.write(&stream, &bytes)?;
            }
            (SEND_AND_EXIT, _) => {
                let own = Allocator::new(&device).allocate(3 * MIB, &stream)?;
                own.fill(&stream, 9)?;
                return own.send(&stream, &socket);
            }
            _ => buffer = None,
        }
        socket.write_all(&command).unwrap();
    }
    Ok(())
}

struct Receiver {
    process: Child,
    socket: UnixStream,
}

impl Receiver {
    fn of(rig: &Rig, buffer: &Buffer) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        let process =
            command.args([CHILD, rig.device.name()]).stdin(OwnedFd::from(theirs)).spawn().unwrap();
        buffer.send(&rig.stream, &socket).unwrap();
        Self { process, socket }
    }

    fn ask(&mut self, command: u8) {
        self.socket.write_all(&[command]).and_then(|()| self.socket.read_exact(&mut [0])).unwrap();
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

/// `buffer` as a receiver in this process has it.
fn looped_back(rig: &Rig, buffer: &Buffer) -> Buffer {
    let (here, there) = UnixStream::pair().unwrap();
    buffer.send(&rig.stream, &here).and_then(|()| Buffer::receive(&rig.stream, &there)).unwrap()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    assert!(
        matches!(&result, Err(error @ Error::Sharing { .. }) if error.to_string().contains(words)),
        "{result:?}"
    );
}

suite! {
    fn two_processes_see_each_others_writes_until_the_receiver_lets_go(rig: &Rig) {
        rig.alloc.set_checks(Checks::Full);
        let whole = rig.filled(40 * MIB, 0);
        let part = whole.view(30 * MIB + 3..35 * MIB).unwrap();
        rig.stall(&rig.stream);
        part.fill(&rig.stream, 1).unwrap();
        let mut receiver = Receiver::of(rig, &part);
        receiver.ask(ADD_ONE);
        assert_holds(&part, &rig.stream, 2);
        assert_holds(&whole.view(0..30 * MIB + 3).unwrap(), &rig.stream, 0);

        let (shared, weak) = (span(&whole), part.downgrade());
        drop((whole, part));
        assert!(rig.trimmed() >= 40 * MIB && !overlap(&span(&rig.filled(40 * MIB, 9)), &shared));
        receiver.ask(ADD_ONE);
        assert_holds(&weak.upgrade().unwrap(), &rig.stream, 3);
        receiver.ask(DROP);
        eventually("the bytes are released", || rig.trimmed() == 0);
    }

    fn a_receiver_that_is_killed_leaks_nothing(rig: &Rig) {
        let before = rig.device.free_bytes().unwrap();
        let mut receiver = Receiver::of(rig, &rig.filled(64 * MIB, 1));
        receiver.ask(ADD_ONE);
        assert_eq!(rig.trimmed(), 64 * MIB);
        drop(receiver);
        eventually("the bytes are released", || rig.trimmed() == 0);
        eventually("the device has them back", || rig.device.free_bytes().unwrap() + 8 * MIB as u64 >= before);
    }

    fn a_buffer_outlives_its_sender(rig: &Rig) {
        let mut other = Receiver::of(rig, &rig.buffer(KIB));
        other.socket.write_all(&[SEND_AND_EXIT]).unwrap();
        let theirs = Buffer::receive(&rig.stream, &other.socket).unwrap();
        assert!(other.process.wait().unwrap().success());
        assert_holds(&theirs, &rig.stream, 9);
        assert_eq!(rig.trimmed(), 0);
    }

    fn a_share_that_nobody_receives_ends_with_its_socket(rig: &Rig) {
        let (here, there) = UnixStream::pair().unwrap();
        rig.buffer(KIB).send(&rig.stream, &here).unwrap();
        assert_eq!(rig.trimmed(), 2 * MIB);
        drop(there);
        assert_fails(rig.buffer(KIB).send(&rig.stream, &here), "cannot send");
        eventually("the bytes are released", || rig.trimmed() == 0);
    }

    fn the_receivers_streams_and_graphs_keep_the_bytes(rig: &Rig) {
        let (theirs, other) = (looped_back(rig, &rig.filled(4 * MIB, 7)), rig.new_stream());
        let (graph, by_graph) = rig.pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &theirs))).unwrap();
        drop(theirs);
        rig.trimmed();
        rig.scratch(4 * MIB).and_then(|()| graph.replay(&rig.stream)).unwrap();
        assert_holds(&by_graph, &rig.stream, 7);
        drop((graph, by_graph));
        // The slow paths of ordinary work are enough, with no trim.
        eventually("the sender has its block back", || {
            rig.pool.capture(&rig.stream, |_| rig.scratch(KIB)).unwrap();
            rig.alloc.default_pool_stats().live_blocks == 0
        });

        let theirs = looped_back(rig, &rig.filled(4 * MIB, 7));
        rig.stall(&other);
        let by_stream = rig.copy_on(&other, &theirs);
        drop(theirs);
        rig.trimmed();
        rig.scratch(4 * MIB).and_then(|()| rig.stream.synchronize()).unwrap();
        assert_holds(&by_stream, &other, 7);
    }

    fn shared_chunks_stay_through_a_sleep_and_a_shrink(rig: &Rig) {
        let (mut cache, private) = (growable(rig, 300 * MIB, 1), rig.filled(8 * MIB, 2));
        drop(looped_back(rig, &cache));
        let shared = cache.view(3 * MIB..5 * MIB).unwrap();
        let theirs = looped_back(rig, &shared);
        assert!(matches!(cache.resize(4 * MIB, &rig.stream), Err(Error::CannotShrink { .. })));
        cache.resize(10 * MIB, &rig.stream).unwrap();

        rig.alloc.sleep().unwrap();
        assert_eq!(rig.reserved(), 4 * MIB);
        theirs.fill(&rig.stream, 3).unwrap();
        drop(theirs);
        eventually("another sleep takes the rest", || rig.alloc.sleep().is_ok() && rig.reserved() == 0);
        rig.alloc.wake().unwrap();
        assert_holds(&shared, &rig.stream, 3);
        assert_holds(&cache.view(5 * MIB..10 * MIB).unwrap(), &rig.stream, 1);
        assert_holds(&private, &rig.stream, 2);
        eventually("the share ends", || cache.resize(0, &rig.stream).is_ok());
    }

    fn what_cannot_be_shared_is_named(rig: &Rig) {
        let (mut here, there) = UnixStream::pair().unwrap();
        let (_graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 1))).unwrap();
        assert_fails(output.send(&rig.stream, &here), "graph's output");
        assert_fails(looped_back(rig, &rig.buffer(KIB)).send(&rig.stream, &here), "another process");
        let segment = Allocator::with_backing(&rig.device, Backing::Segments).allocate(KIB, &rig.stream).unwrap();
        assert!(matches!(segment.send(&rig.stream, &here), Err(Error::WrongBacking { .. })));
        assert!(looped_back(rig, &rig.buffer(0)).is_empty());

        here.write_all(b"hello").unwrap();
        assert_fails(Buffer::receive(&rig.stream, &there), "not from `Buffer::send`");
        drop(here);
        assert_fails(Buffer::receive(&rig.stream, &there), "closed");
    }
}
