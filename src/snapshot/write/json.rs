//! JSON, which has no shared values, so that frames and stacks are referred to by position.

use serde::Serialize;

use super::{Entry, Nest, Sink};

#[derive(Default)]
pub(super) struct Json {
    buffer: Vec<u8>,
    /// Each open container, with the number of keys and values in it.
    nests: Vec<(Nest, usize)>,
}

impl Json {
    /// Call before each key and value.
    fn separate(&mut self) {
        let Some((nest, count)) = self.nests.last_mut() else { return };
        if *count > 0 {
            self.buffer.push(if *nest == Nest::Dict && *count % 2 == 1 { b':' } else { b',' });
        }
        *count += 1;
    }

    fn value(&mut self, value: impl Serialize) {
        self.separate();
        serde_json::to_writer(&mut self.buffer, &value).expect("plain values, written to memory");
    }
}

impl Sink<'_> for Json {
    const STACK_KEY: &'static str = "stack";

    fn open(&mut self, nest: Nest) {
        self.separate();
        self.buffer.push(if nest == Nest::List { b'[' } else { b'{' });
        self.nests.push((nest, 0));
    }

    fn close(&mut self) {
        let is_list = matches!(self.nests.pop(), Some((Nest::List, _)));
        self.buffer.push(if is_list { b']' } else { b'}' });
        if self.nests.is_empty() {
            self.buffer.push(b'\n');
        }
    }

    fn word(&mut self, word: &'static str) {
        self.value(word);
    }

    fn text(&mut self, text: &str) {
        self.value(text);
    }

    fn int(&mut self, int: u64) {
        self.value(int);
    }

    fn bool(&mut self, bool: bool) {
        self.value(bool);
    }

    fn pair(&mut self, pair: (u64, u64)) {
        self.value(pair);
    }

    fn define(&mut self, _: Entry) {}

    fn refer(&mut self, entry: Entry) {
        self.value(match entry {
            Entry::Frame(frame) => frame.0,
            Entry::Stack(stack) => stack.0,
        });
    }

    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffer
    }
}
