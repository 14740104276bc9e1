//! From a tree of values to snapshots. Unknown keys are ignored, and most known ones may be absent.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use ahash::AHashMap;

use super::fields::{Fields, Source, each};
use super::frames::Frames;
use super::tree::{Tree, Value};
use super::{Result, infer, invalid, kinds, limits};
use crate::snapshot::{
    Action, Block, BlockState, DeviceInfo, Event, PoolIndex, PoolInfo, Segment, Shortage, Snapshot,
    VERSION,
};

pub(super) fn snapshots(tree: &Tree, root: Value) -> Result<Vec<Snapshot>> {
    let mut decoder = Decoder {
        source: Source::new(tree),
        frames: Frames::default(),
        devices: BTreeMap::new(),
        device: 0,
        pools: AHashMap::new(),
        notes: AHashMap::new(),
        records: 0,
        bytes: 0,
        pinned_host: (0, 0),
    };
    if let Some(kind) = kinds::by_shape(&decoder.source, root) {
        return Err(invalid(kind));
    }
    let is_ours = decoder.root(root)?;
    if decoder.devices.is_empty() {
        decoder.snapshot();
    }
    let stacks = Arc::new(decoder.frames.stacks);
    let finish = |(index, mut snapshot): (u8, Snapshot)| {
        snapshot.device.index = index;
        (snapshot.pinned_host_bytes, snapshot.pinned_host_events) = decoder.pinned_host;
        snapshot.stacks = stacks.clone();
        snapshot.segments.sort_by_key(|segment| segment.address);
        if !is_ours {
            infer::pools_and_start(&mut snapshot);
        }
        snapshot
    };
    Ok(decoder.devices.into_iter().map(finish).collect())
}

struct Decoder<'a> {
    source: Source<'a>,
    frames: Frames,
    devices: BTreeMap<u8, Snapshot>,
    /// The one that is being decoded.
    device: u8,
    pools: AHashMap<(u8, (u64, u64)), PoolIndex>,
    notes: AHashMap<(u8, Value), Option<NonZeroU32>>,
    records: u64,
    /// The sizes of all segments and events. While this fits, so does any sum that a reader takes.
    bytes: u64,
    /// The bytes and the events of pinned host memory.
    pinned_host: (u64, u64),
}

impl<'a> Decoder<'a> {
    /// Returns whether the file is one of ours.
    fn root(&mut self, root: Value) -> Result<bool> {
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        if let Some(segments) = self.source.tree.list(root) {
            return each("segments", segments, |segment| self.segment(segment)).map(|()| false);
        }
        let root = self.source.dict(root).ok();
        let root = root.filter(|root| root.get("segments").or(root.get("device_traces")).is_some());
        let root = root.ok_or_else(|| invalid("not a snapshot: it has no `segments`"))?;
        let header = root.get("graphpool");
        if let Some(header) = header {
            self.header(header).map_err(|error| error.at(format_args!("graphpool")))?;
        }
        each("segments", root.list("segments")?, |segment| self.segment(segment))?;
        for (device, &trace) in (0..).zip(root.list("device_traces")?) {
            let name = format!("device_traces[{device}]");
            let events = self.source.tree.list(trace).or((trace == Value::None).then_some(&[]));
            let events = events.ok_or_else(|| invalid(format!("`{name}` must be a list")))?;
            if !events.is_empty() {
                self.select(device)?;
            }
            each(&name, events, |event| self.event(event))?;
        }
        self.pinned_host.1 = self.pinned_host.1.max(root.list("host_traces")?.len() as u64);
        each("host_segments", root.list("host_segments")?, |segment| {
            let segment = self.record(segment)?;
            let size = segment.int("total_size")?.or(segment.int("size")?).unwrap_or(0);
            add(self.pinned_host.0, size).map(|sum| self.pinned_host.0 = sum)
        })?;
        Ok(header.is_some())
    }

    fn header(&mut self, header: Value) -> Result<()> {
        let header = self.source.dict(header)?;
        if let Some(version) = header.int("version")?.filter(|&version| version > VERSION) {
            return Err(invalid(format!(
                "the format's version is {version}, and this reader knows {VERSION}: upgrade graphpool"
            )));
        }
        self.select(header.int("device")?.unwrap_or(0))?;
        let snapshot = self.snapshot();
        (snapshot.rank, snapshot.step) = (header.int("rank")?, header.int("step")?);
        snapshot.device = DeviceInfo {
            name: header.text("device_name")?.map(str::to_owned),
            capacity: header.int("capacity")?,
            limit: header.int("limit")?,
            ..DeviceInfo::default()
        };
        snapshot.missing.began_mid_run = header.flag("began_mid_run");
        for (key, count) in snapshot.missing.counts() {
            *count = header.int(key)?.unwrap_or(0);
        }
        self.pinned_host.0 = header.int("pinned_host_bytes")?.unwrap_or(0);
        self.pinned_host.1 = header.int("pinned_host_events")?.unwrap_or(0);
        self.frames.read_tables(&self.source, header)?;
        each("notes", header.list("notes")?, |note| self.note(note).map(drop))?;
        each("pools", header.list("pools")?, |pool| {
            let pool = self.source.dict(pool)?;
            let index = self.pool(pool.need("id", Fields::pair)?);
            let name = pool.text("name")?.map(|name| self.copy(name)).transpose()?;
            self.snapshot().pools[index.get()].name = name;
            Ok(())
        })?;
        if let Some(shortage) = header.get("out_of_memory") {
            let shortage = self.source.dict(shortage)?;
            self.snapshot().out_of_memory = Some(Shortage {
                request: shortage.need("size", Fields::int)?,
                pool: shortage.pair("pool_id")?.map(|id| self.pool(id)),
                device_free: shortage.int("device_free")?,
                hidden_by_capture: shortage.flag("hidden_by_capture"),
                stack: self.frames.stack_of(&self.source, shortage)?,
            });
        }
        Ok(())
    }

    fn segment(&mut self, segment: Value) -> Result<()> {
        let fields = self.record(segment)?;
        self.select(fields.int("device")?.unwrap_or(0))?;
        let address = fields.need("address", Fields::int)?;
        let (mut blocks, mut end) = (Vec::new(), address);
        each("blocks", fields.list("blocks")?, |block| {
            let block = self.block(block, end)?;
            end = add(end, block.size)?;
            blocks.push(block);
            Ok(())
        })?;
        let covered = end - address;
        let size = fields.int("total_size")?.unwrap_or(covered);
        if blocks.is_empty() {
            add(address, size)?;
            blocks = summary(address, size, fields.int("allocated_size")?.unwrap_or(0).min(size));
        } else if covered != size {
            return Err(invalid(format!(
                "its blocks add up to {covered} bytes, but it has {size}"
            )));
        }
        self.bytes = add(self.bytes, size)?;
        let segment = Segment {
            address,
            size,
            stream: fields.int("stream")?.unwrap_or(0),
            pool: self.pool(fields.pair("segment_pool_id")?.unwrap_or_default()),
            expandable: fields.flag("is_expandable"),
            small: fields.text("segment_type")? == Some("small"),
            asleep: fields.flag("asleep"),
            blocks,
        };
        self.snapshot().segments.push(segment);
        Ok(())
    }

    fn block(&mut self, block: Value, address: u64) -> Result<Block> {
        let fields = self.record(block)?;
        let size = fields.need("size", Fields::int)?;
        let state = match fields.need("state", Fields::text)? {
            "active_allocated" => BlockState::Live,
            state if state.starts_with("active") => BlockState::Pending,
            "inactive" if fields.flag("graph_held") => BlockState::GraphHeld,
            "inactive" => BlockState::Free,
            _ => return Err(invalid("`state` must be `inactive`, or start with `active`")),
        };
        // Older files keep a block's stack and requested size in a list of its tenants.
        let (tenant, requested) = match fields.list("history")?.first() {
            Some(&tenant) => (self.source.dict(tenant)?, "real_size"),
            None => (fields, "requested_size"),
        };
        let requested = match state {
            BlockState::Live | BlockState::Pending => tenant.int(requested)?.unwrap_or(size),
            // PyTorch leaves the last tenant's here.
            BlockState::GraphHeld | BlockState::Free => 0,
        };
        let stack = self.frames.stack_of(&self.source, tenant)?;
        Ok(Block {
            address,
            size,
            requested: requested.min(size),
            state,
            pinned: fields.flag("pinned"),
            stack,
        })
    }

    fn event(&mut self, event: Value) -> Result<()> {
        let fields = self.record(event)?;
        let name = fields.text("action")?;
        let action = Action::ALL.into_iter().find(|action| Some(action.name()) == name);
        // An annotation that names no block is of some other kind than PyTorch's.
        let is_known =
            |&action: &Action| action != Action::Annotate || fields.get("addr").is_some();
        let Some(action) = action.filter(is_known) else {
            let missing = &mut self.snapshot().missing;
            missing.unknown = missing.unknown.saturating_add(1);
            return Ok(());
        };
        let size = fields.int("size")?.unwrap_or(0);
        let address = match action {
            Action::OutOfMemory => fields.int("device_free")?.unwrap_or(0),
            Action::Snapshot => fields.int("addr")?.unwrap_or(0),
            _ => {
                self.bytes = add(self.bytes, size)?;
                fields.need("addr", Fields::int)?
            }
        };
        let event = Event {
            action,
            address,
            size,
            stream: fields.int("stream")?.unwrap_or(0),
            time_us: fields.int("time_us")?.unwrap_or(0),
            pool: fields.pair("pool_id")?.map(|id| self.pool(id)),
            stack: self.frames.stack_of(&self.source, fields)?,
            note: fields.get("user_metadata").map_or(Ok(None), |note| self.note(note))?,
        };
        self.snapshot().events.push(event);
        Ok(())
    }

    fn pool(&mut self, id: (u64, u64)) -> PoolIndex {
        *self.pools.entry((self.device, id)).or_insert_with(|| {
            let pools = &mut self.devices.entry(self.device).or_default().pools;
            pools.push(PoolInfo { id, name: None });
            PoolIndex::new(pools.len() - 1)
        })
    }

    fn note(&mut self, note: Value) -> Result<Option<NonZeroU32>> {
        let Some(text) = self.source.tree.text(note).filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        if let Some(&number) = self.notes.get(&(self.device, note)) {
            return Ok(number);
        }
        let text = self.copy(text)?;
        let notes = &mut self.snapshot().notes;
        notes.push(text);
        let number = NonZeroU32::new(notes.len() as u32);
        self.notes.insert((self.device, note), number);
        Ok(number)
    }

    fn copy(&mut self, text: &str) -> Result<String> {
        limits::NAME_BYTES.charge(&mut self.frames.name_bytes, text.len()).map(|()| text.to_owned())
    }

    fn select(&mut self, device: u64) -> Result<()> {
        self.device = device.try_into().map_err(|_| limits::DEVICES.exceeded())?;
        Ok(())
    }

    fn snapshot(&mut self) -> &mut Snapshot {
        self.devices.entry(self.device).or_default()
    }

    fn record(&mut self, record: Value) -> Result<Fields<'a>> {
        limits::RECORDS.charge(&mut self.records, 1)?;
        self.source.dict(record)
    }
}

/// Stands for the blocks of a segment that gives only its totals.
fn summary(address: u64, size: u64, live: u64) -> Vec<Block> {
    let free = Block { address: address + live, size: size - live, ..Block::default() };
    let live = Block { address, size: live, requested: live, state: BlockState::Live, ..free };
    [live, free].into_iter().filter(|block| block.size > 0).collect()
}

fn add(sum: u64, size: u64) -> Result<u64> {
    sum.checked_add(size).ok_or_else(|| invalid("the sizes add up to more than 64 bits can hold"))
}
