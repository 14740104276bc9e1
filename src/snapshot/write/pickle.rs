//! Pickle protocol 4, in only the opcodes that PyTorch's web viewer knows.

use ahash::AHashMap;

use super::{Entry, Nest, Sink};
use crate::snapshot::opcode as op;

/// The viewer passes a batch's items as the arguments of one call, which takes only so many.
const BATCH: usize = 1000;
/// Words are the commonest values, so they get the memo's slots that one byte can name.
const WORD_SLOTS: u32 = 256;

pub(super) struct Pickle<'a> {
    buffer: Vec<u8>,
    /// Each open container, with the number of items in its current batch.
    nests: Vec<(Nest, usize)>,
    /// The memo's slot for each value that is in it.
    words: AHashMap<&'static str, u32>,
    texts: AHashMap<&'a str, u32>,
    entries: AHashMap<Entry, u32>,
}

impl Pickle<'_> {
    pub(super) fn new() -> Self {
        let (nests, words, texts, entries) = Default::default();
        Self { buffer: vec![op::PROTO, 4], nests, words, texts, entries }
    }

    /// Call before each value.
    fn item(&mut self) {
        if let Some((Nest::List, count)) = self.nests.last_mut() {
            if *count == BATCH {
                self.buffer.extend([op::APPENDS, op::MARK]);
                *count = 0;
            }
            *count += 1;
        }
    }

    fn put(&mut self, opcode: u8, argument: &[u8]) {
        self.buffer.push(opcode);
        self.buffer.extend_from_slice(argument);
    }

    /// An opcode that has one form for small arguments and one for large.
    fn sized(&mut self, [short, long]: [u8; 2], argument: u32) {
        match u8::try_from(argument) {
            Ok(argument) => self.put(short, &[argument]),
            Err(_) => self.put(long, &argument.to_le_bytes()),
        }
    }

    /// Writes `text` if `slot` is `fresh`, and refers to it otherwise.
    fn string(&mut self, text: &str, slot: u32, fresh: u32) {
        self.item();
        if slot == fresh {
            self.sized([op::SHORT_BINUNICODE, op::BINUNICODE], text.len() as u32);
            self.buffer.extend_from_slice(text.as_bytes());
            self.sized([op::BINPUT, op::LONG_BINPUT], slot);
        } else {
            self.sized([op::BINGET, op::LONG_BINGET], slot);
        }
    }

    fn number(&mut self, int: u64) {
        let bytes = u128::from(int).to_le_bytes();
        match int {
            0..=0xFF => self.put(op::BININT1, &bytes[..1]),
            0x100..=0xFFFF => self.put(op::BININT2, &bytes[..2]),
            0x1_0000..=0x7FFF_FFFF => self.put(op::BININT, &bytes[..4]),
            _ => {
                // The top bit is the sign, so it must stay clear.
                let length = (int.ilog2() + 1) / 8 + 1;
                self.put(op::LONG1, &[length as u8]);
                self.buffer.extend_from_slice(&bytes[..length as usize]);
            }
        }
    }

    fn fresh_slot(&self) -> u32 {
        WORD_SLOTS + (self.texts.len() + self.entries.len()) as u32
    }
}

impl<'a> Sink<'a> for Pickle<'a> {
    const STACK_KEY: &'static str = "frames";

    fn open(&mut self, nest: Nest) {
        self.item();
        self.put(if nest == Nest::List { op::EMPTY_LIST } else { op::EMPTY_DICT }, &[op::MARK]);
        self.nests.push((nest, 0));
    }

    fn close(&mut self) {
        let is_list = matches!(self.nests.pop(), Some((Nest::List, _)));
        self.buffer.push(if is_list { op::APPENDS } else { op::SETITEMS });
        if self.nests.is_empty() {
            self.buffer.push(op::STOP);
        }
    }

    fn word(&mut self, word: &'static str) {
        let fresh = self.words.len() as u32;
        debug_assert!(fresh < WORD_SLOTS);
        let slot = *self.words.entry(word).or_insert(fresh);
        self.string(word, slot, fresh);
    }

    fn text(&mut self, text: &'a str) {
        let fresh = self.fresh_slot();
        let slot = *self.texts.entry(text).or_insert(fresh);
        self.string(text, slot, fresh);
    }

    fn int(&mut self, int: u64) {
        self.item();
        self.number(int);
    }

    fn bool(&mut self, bool: bool) {
        self.item();
        self.buffer.push(if bool { op::NEWTRUE } else { op::NEWFALSE });
    }

    fn pair(&mut self, (first, second): (u64, u64)) {
        self.int(first);
        self.number(second);
        self.buffer.push(op::TUPLE2);
    }

    fn define(&mut self, entry: Entry) {
        let slot = self.fresh_slot();
        self.entries.insert(entry, slot);
        self.sized([op::BINPUT, op::LONG_BINPUT], slot);
    }

    fn refer(&mut self, entry: Entry) {
        self.item();
        self.sized([op::BINGET, op::LONG_BINGET], self.entries[&entry]);
    }

    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffer
    }
}
