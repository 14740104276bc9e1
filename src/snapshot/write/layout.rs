//! The keys of a file: PyTorch's, and beside them a `graphpool` dict that its tools ignore.

use std::io::{self, Write};

use super::{Entry, Nest, Sink};
use crate::snapshot::{
    Action, Block, BlockState, Event, FrameId, PoolIndex, Segment, Snapshot, StackId, VERSION,
};

/// How much is gathered for one write.
const CHUNK: usize = 1 << 16;

pub(super) fn write<'a>(
    snapshot: &'a Snapshot,
    sink: impl Sink<'a>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut file = Layout { snapshot, sink, out };
    file.dict(|file| {
        // This goes first, since it defines the stacks.
        file.key("graphpool").dict(Layout::header)?;
        file.key("segments").list(&snapshot.segments, Layout::segment)?;
        let own = snapshot.device.index;
        file.key("device_traces").list(0..=own, |file, device| {
            file.list(if device == own { &snapshot.events[..] } else { &[] }, Layout::event)
        })
    })?;
    file.out.write_all(file.sink.buffer())?;
    file.out.flush()
}

struct Layout<'a, 'o, S> {
    snapshot: &'a Snapshot,
    sink: S,
    out: &'o mut dyn Write,
}

impl<'a, S: Sink<'a>> Layout<'a, '_, S> {
    fn header(&mut self) -> io::Result<()> {
        let snapshot = self.snapshot;
        self.int("version", VERSION);
        self.int("rank", snapshot.rank);
        self.int("step", snapshot.step);
        self.int("device", u64::from(snapshot.device.index));
        self.text("device_name", snapshot.device.name.as_deref());
        self.int("capacity", snapshot.device.capacity);
        self.int("limit", snapshot.device.limit);
        let mut missing = snapshot.missing;
        self.flag("began_mid_run", missing.began_mid_run);
        missing.counts().into_iter().for_each(|(key, count)| self.int(key, *count));
        self.int("pinned_host_bytes", Some(snapshot.pinned_host_bytes).filter(|&bytes| bytes > 0));
        self.int(
            "pinned_host_events",
            Some(snapshot.pinned_host_events).filter(|&events| events > 0),
        );
        self.tables()?;
        let Some(shortage) = &snapshot.out_of_memory else { return Ok(()) };
        self.key("out_of_memory").dict(|file| {
            file.int("size", shortage.request);
            file.int("device_free", shortage.device_free);
            file.flag("hidden_by_capture", shortage.hidden_by_capture);
            file.pool("pool_id", shortage.pool)?;
            file.stack(shortage.stack)
        })
    }

    fn tables(&mut self) -> io::Result<()> {
        let Snapshot { pools, notes, stacks, .. } = self.snapshot;
        self.key("pools").list(pools, |file, pool| {
            file.dict(|file| {
                file.key("id").sink.pair(pool.id);
                file.text("name", pool.name.as_deref());
                Ok(())
            })
        })?;
        self.key("notes").list(notes, |file, note| {
            file.sink.text(note);
            Ok(())
        })?;
        self.key("frames").list((0..).zip(&stacks.frames), |file, (id, frame)| {
            file.dict(|file| {
                file.text("name", Some(&frame.function));
                file.text("filename", frame.file.as_deref().or(Some("??")));
                file.int("line", u64::from(frame.line.unwrap_or(0)));
                Ok(())
            })?;
            file.sink.define(Entry::Frame(FrameId(id)));
            Ok(())
        })?;
        self.key("stacks").list((0..=stacks.stacks.len() as u32).map(StackId), |file, id| {
            file.list(stacks.frame_ids(id), |file, &frame| {
                stacks.frame(frame).ok_or_else(|| dangling("frame"))?;
                file.sink.refer(Entry::Frame(frame));
                Ok(())
            })?;
            file.sink.define(Entry::Stack(id));
            Ok(())
        })
    }

    fn segment(&mut self, segment: &Segment) -> io::Result<()> {
        let sum = |states: &[BlockState], size: fn(&Block) -> u64| {
            let blocks = segment.blocks.iter().filter(|block| states.contains(&block.state));
            blocks.map(size).fold(0, u64::saturating_add)
        };
        let active = [BlockState::Live, BlockState::Pending];
        self.dict(|file| {
            file.int("device", u64::from(file.snapshot.device.index));
            file.int("address", segment.address);
            file.int("total_size", segment.size);
            file.int("allocated_size", sum(&[BlockState::Live], |block| block.size));
            file.int("active_size", sum(&active, |block| block.size));
            file.int("requested_size", sum(&active, |block| block.requested));
            file.int("stream", segment.stream);
            file.key("segment_type").sink.word(if segment.small { "small" } else { "large" });
            file.pool("segment_pool_id", Some(segment.pool))?;
            file.flag("is_expandable", segment.expandable);
            if segment.asleep {
                file.flag("asleep", true);
            }
            file.stack(StackId::NONE)?;
            file.key("blocks").list(&segment.blocks, Self::block)
        })
    }

    fn block(&mut self, block: &Block) -> io::Result<()> {
        self.dict(|file| {
            file.int("address", block.address);
            file.int("size", block.size);
            file.int("requested_size", block.requested);
            file.key("state").sink.word(match block.state {
                BlockState::Live => "active_allocated",
                BlockState::Pending => "active_pending_free",
                BlockState::GraphHeld | BlockState::Free => "inactive",
            });
            // PyTorch's viewer would not draw a fourth state.
            if block.state == BlockState::GraphHeld {
                file.flag("graph_held", true);
            }
            if block.pinned {
                file.flag("pinned", true);
            }
            file.stack(block.stack)
        })
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        self.dict(|file| {
            file.key("action").sink.word(event.action.name());
            let failed = event.action == Action::OutOfMemory;
            file.int(if failed { "device_free" } else { "addr" }, event.address);
            file.int("size", event.size);
            file.int("stream", event.stream);
            file.int("time_us", event.time_us);
            file.text("user_metadata", file.snapshot.note(event));
            file.pool("pool_id", event.pool)?;
            file.stack(event.stack)
        })
    }

    fn pool(&mut self, key: &'static str, pool: Option<PoolIndex>) -> io::Result<()> {
        if let Some(pool) = pool {
            let id = self.snapshot.pool(pool).ok_or_else(|| dangling("pool"))?.id;
            self.key(key).sink.pair(id);
        }
        Ok(())
    }

    fn stack(&mut self, stack: StackId) -> io::Result<()> {
        if stack.0 as usize > self.snapshot.stacks.stacks.len() {
            return Err(dangling("stack"));
        }
        self.key(S::STACK_KEY).sink.refer(Entry::Stack(stack));
        Ok(())
    }

    fn key(&mut self, key: &'static str) -> &mut Self {
        self.sink.word(key);
        self
    }

    fn int(&mut self, key: &'static str, int: impl Into<Option<u64>>) {
        int.into().into_iter().for_each(|int| self.key(key).sink.int(int));
    }

    fn text(&mut self, key: &'static str, text: Option<&'a str>) {
        text.into_iter().for_each(|text| self.key(key).sink.text(text));
    }

    fn flag(&mut self, key: &'static str, flag: bool) {
        self.key(key).sink.bool(flag);
    }

    fn dict(&mut self, fill: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        self.sink.open(Nest::Dict);
        fill(self)?;
        self.sink.close();
        Ok(())
    }

    fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.sink.open(Nest::List);
        for item in items {
            write(self, item)?;
            let buffer = self.sink.buffer();
            if buffer.len() >= CHUNK {
                self.out.write_all(buffer)?;
                buffer.clear();
            }
        }
        self.sink.close();
        Ok(())
    }
}

fn dangling(what: &str) -> io::Error {
    let message = format!("the snapshot refers to a {what} that it does not hold");
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
