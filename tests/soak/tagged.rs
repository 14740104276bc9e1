//! Blocks whose every byte is known.

use graphpool::{Buffer, Error, Result, Stream};

use crate::tally::Kind;
use crate::world::{KIB, World};

/// Larger reads would leave the C allocator holding memory that passes for a leak.
const PIECE: usize = 256 * KIB;

/// What graphs fill their scratch with. No tag has this value.
pub const SCRATCH: u8 = 0xFF;

pub struct Tagged {
    pub buffer: Buffer,
    pub tag: u8,
    /// The stream that writes the tag.
    pub stream: Stream,
}

impl Tagged {
    #[track_caller]
    pub fn new(world: &World, bytes: usize, stream: &Stream) -> Result<Self> {
        let (buffer, tag) = (world.alloc.allocate(bytes, stream)?, fastrand::u8(1..SCRATCH));
        buffer.fill(stream, tag)?;
        world.tally.add(Kind::Allocation, 1);
        Ok(Self { buffer, tag, stream: stream.clone() })
    }

    /// Reads it on its own stream.
    pub fn check(&self, world: &World) -> Result<()> {
        check(world, &self.buffer, &self.stream, self.tag)
    }
}

pub fn check(world: &World, buffer: &Buffer, stream: &Stream, tag: u8) -> Result<()> {
    for start in (0..buffer.len()).step_by(PIECE) {
        let bytes = buffer.view(start..buffer.len().min(start + PIECE))?.read::<u8>(stream)?;
        if bytes != vec![tag; bytes.len()] {
            let offset = bytes.iter().take_while(|&&byte| byte == tag).count();
            let (found, offset) = (bytes[offset], start + offset);
            return Err(Error::other(format!(
                "tag {tag} is {found} at byte {offset} of {buffer:?}"
            )));
        }
    }
    world.tally.add(Kind::TagChecked, 1);
    Ok(())
}
