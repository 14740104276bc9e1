//! Pickle's stack machine, less every opcode that names or calls Python code.

use std::io::{self, BufRead, BufReader, Read};

use super::tree::{Kind, Tree, Value};
use super::{ReadError, Result, invalid, limits};
use crate::snapshot::opcode as op;

pub(super) fn parse(input: BufReader<impl Read>) -> Result<(Tree, Value)> {
    let mut machine = Machine {
        input,
        offset: 0,
        tree: Tree::default(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        bytes: Vec::new(),
    };
    loop {
        let offset = machine.offset;
        if let Some(root) =
            machine.step().map_err(|error| error.at(format_args!("byte {offset}")))?
        {
            if machine.input.fill_buf()?.first() == Some(&op::PROTO) {
                return Err(invalid(
                    "the file holds several pickles: save each snapshot in a file of its own",
                ));
            }
            return Ok((machine.tree, root));
        }
    }
}

struct Machine<R> {
    input: BufReader<R>,
    offset: u64,
    tree: Tree,
    stack: Vec<Value>,
    /// The stack's height at each open mark. The stack is never lower than the last.
    marks: Vec<usize>,
    memo: Vec<Option<Value>>,
    /// The last argument of variable length.
    bytes: Vec<u8>,
}

impl<R: Read> Machine<R> {
    /// Runs one opcode. Returns the pickled value after the last.
    fn step(&mut self) -> Result<Option<Value>> {
        match self.read::<1>()?[0] {
            op::STOP => return self.top().map(Some),
            op::PROTO => match self.uint::<1>()? {
                2..=5 => {}
                other => return Err(invalid(format!("pickle protocol {other} is not known"))),
            },
            op::FRAME => _ = self.uint::<8>()?,
            op::MARK => {
                self.marks.push(self.stack.len());
                limits::DEPTH.check(self.marks.len() as u64)?;
            }
            op::POP => self.last(1).map(|start| self.stack.truncate(start))?,
            op::POP_MARK => self.marked().map(|start| self.stack.truncate(start))?,
            op::MEMOIZE => self.remember(self.memo.len() as u64)?,
            op::BINPUT => self.uint::<1>().and_then(|slot| self.remember(slot))?,
            op::LONG_BINPUT => self.uint::<4>().and_then(|slot| self.remember(slot))?,
            op::APPEND => self.last(1).and_then(|start| self.extend(Value::List, start))?,
            op::SETITEM => self.last(2).and_then(|start| self.extend(Value::Dict, start))?,
            op::APPENDS | op::ADDITEMS => {
                self.marked().and_then(|start| self.extend(Value::List, start))?;
            }
            op::SETITEMS => self.marked().and_then(|start| self.extend(Value::Dict, start))?,
            opcode => {
                self.tree.count_value()?;
                let value = self.value(opcode)?;
                self.stack.push(value);
                limits::LOOSE_VALUES.check(self.stack.len() as u64)?;
            }
        }
        Ok(None)
    }

    /// Runs an opcode that makes a value.
    fn value(&mut self, opcode: u8) -> Result<Value> {
        match opcode {
            op::BINGET => self.uint::<1>().and_then(|slot| self.recall(slot)),
            op::LONG_BINGET => self.uint::<4>().and_then(|slot| self.recall(slot)),
            op::NONE => Ok(Value::None),
            op::NEWTRUE | op::NEWFALSE => Ok(Value::Bool(opcode == op::NEWTRUE)),
            op::BININT1 => self.uint::<1>().map(|int| self.tree.add_int(int)),
            op::BININT2 => self.uint::<2>().map(|int| self.tree.add_int(int)),
            op::BININT => {
                Ok(i32::from_le_bytes(self.read()?).try_into().map_or(Value::Other, Value::Small))
            }
            op::LONG1 => self.counted::<1>().map(|()| self.long()),
            op::LONG4 => self.counted::<4>().map(|()| self.long()),
            op::BINFLOAT => self.read().map(|bytes| self.tree.add_float(f64::from_be_bytes(bytes))),
            op::SHORT_BINUNICODE => self.counted::<1>().and_then(|()| self.text()),
            op::BINUNICODE => self.counted::<4>().and_then(|()| self.text()),
            op::BINUNICODE8 => self.counted::<8>().and_then(|()| self.text()),
            op::SHORT_BINBYTES => self.counted::<1>().map(|()| Value::Other),
            op::BINBYTES => self.counted::<4>().map(|()| Value::Other),
            op::BINBYTES8 => self.counted::<8>().map(|()| Value::Other),
            op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => {
                self.tree.add_container(Value::List, Vec::new())
            }
            op::EMPTY_DICT => self.tree.add_container(Value::Dict, Vec::new()),
            op::TUPLE1 | op::TUPLE2 | op::TUPLE3 => {
                let start = self.last(usize::from(opcode - op::TUPLE1) + 1)?;
                self.gather(Value::List, start)
            }
            op::LIST | op::TUPLE | op::FROZENSET => {
                self.marked().and_then(|start| self.gather(Value::List, start))
            }
            op::DICT => self.marked().and_then(|start| self.gather(Value::Dict, start)),
            op::GLOBAL
            | op::STACK_GLOBAL
            | op::INST
            | op::OBJ
            | op::REDUCE
            | op::BUILD
            | op::NEWOBJ
            | op::NEWOBJ_EX => Err(ReadError::Code { offset: self.offset - 1 }),
            _ => Err(damaged(&format!("no snapshot has the opcode {opcode:#04x}"))),
        }
    }

    /// Where the last `count` values start.
    fn last(&self, count: usize) -> Result<usize> {
        let start = self.stack.len().checked_sub(count);
        let floor = self.marks.last().copied().unwrap_or(0);
        start.filter(|&start| start >= floor).ok_or_else(|| damaged("a value is missing"))
    }

    fn top(&self) -> Result<Value> {
        self.last(1).map(|index| self.stack[index])
    }

    /// Closes a mark, and says where the values after it start.
    fn marked(&mut self) -> Result<usize> {
        self.marks.pop().ok_or_else(|| damaged("a mark is missing"))
    }

    /// Moves the values from `start` on into a new container.
    fn gather(&mut self, kind: Kind, start: usize) -> Result<Value> {
        let container = self.tree.add_container(kind, Vec::new())?;
        self.fill(container, start).map(|()| container)
    }

    /// Moves the values from `start` on into the container below them.
    fn extend(&mut self, kind: Kind, start: usize) -> Result<()> {
        match self.stack[self.last(self.stack.len() - start + 1)?] {
            below @ (Value::List(index) | Value::Dict(index)) if below == kind(index) => {
                self.fill(below, start)
            }
            _ => Err(damaged("items are added to something that cannot hold them")),
        }
    }

    fn fill(&mut self, container: Value, start: usize) -> Result<()> {
        let items = &self.stack[start..];
        match container {
            Value::List(index) => self.tree.extend(index, items),
            Value::Dict(index) if items.len().is_multiple_of(2) => self.tree.extend(index, items),
            _ => return Err(damaged("a key has no value")),
        }
        self.stack.truncate(start);
        Ok(())
    }

    fn remember(&mut self, slot: u64) -> Result<()> {
        // Writers number their slots densely, so this only keeps one opcode from asking for 32 GiB.
        if slot > self.tree.values + (1 << 16) {
            return Err(damaged(&format!("memo slot {slot} is far beyond those in use")));
        }
        let slot = slot as usize;
        if slot >= self.memo.len() {
            self.memo.resize(slot + 1, None);
        }
        self.memo[slot] = Some(self.top()?);
        Ok(())
    }

    fn recall(&self, slot: u64) -> Result<Value> {
        let value = self.memo.get(slot as usize).copied().flatten();
        value.ok_or_else(|| damaged(&format!("memo slot {slot} is empty")))
    }

    /// `bytes` as a little-endian integer in two's complement.
    fn long(&mut self) -> Value {
        let (low, high) = self.bytes.split_at(self.bytes.len().min(8));
        if self.bytes.last() >= Some(&0x80) || high.iter().any(|&byte| byte != 0) {
            return Value::Other;
        }
        self.tree.add_int(little_endian(low))
    }

    fn text(&mut self) -> Result<Value> {
        // Python lets lone surrogates through, as in the name of a file that is not UTF-8.
        self.tree.add_text(&String::from_utf8_lossy(&self.bytes))
    }

    /// Reads a length of `N` bytes, and then that many into `bytes`.
    fn counted<const N: usize>(&mut self) -> Result<()> {
        let length = self.uint::<N>()?;
        limits::STRING_BYTES.check(length)?;
        self.bytes.resize(length as usize, 0);
        self.offset += length;
        self.input.read_exact(&mut self.bytes).map_err(ended)
    }

    fn uint<const N: usize>(&mut self) -> Result<u64> {
        self.read::<N>().map(|bytes| little_endian(&bytes))
    }

    fn read<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.offset += N as u64;
        // `read_exact` is not inlined, and would take a quarter of the whole read.
        if let Some(&bytes) = self.input.buffer().first_chunk() {
            self.input.consume(N);
            return Ok(bytes);
        }
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(ended).map(|()| bytes)
    }
}

/// Of at most 8 bytes.
#[inline]
fn little_endian(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(padded)
}

fn ended(error: io::Error) -> ReadError {
    if error.kind() == io::ErrorKind::UnexpectedEof { ReadError::Truncated } else { error.into() }
}

fn damaged(cause: &str) -> ReadError {
    invalid(format!("the pickle is damaged: {cause}"))
}
