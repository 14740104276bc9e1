//! JSON's grammar, with the open containers on a stack of our own.
//!
//! serde_json reads each string and number. It is not given the whole file because its visitors
//! recurse, and it buffers a string of any length before they can refuse it.

use std::io::BufRead;

use super::tree::{Kind, Tree, Value};
use super::{ReadError, Result, invalid, limits};

pub(super) fn parse(input: impl BufRead) -> Result<(Tree, Value)> {
    let mut parser = Parser { input, offset: 0, tree: Tree::default(), token: Vec::new() };
    match parser.document() {
        Ok(root) => Ok((parser.tree, root)),
        Err(error) => Err(error.at(format_args!("byte {}: not valid JSON", parser.offset))),
    }
}

struct Parser<R> {
    input: R,
    offset: u64,
    tree: Tree,
    token: Vec<u8>,
}

impl<R: BufRead> Parser<R> {
    fn document(&mut self) -> Result<Value> {
        // The items of all open containers, and each one's closing bracket and first item.
        let (mut items, mut open) = (Vec::new(), Vec::<(u8, usize)>::new());
        loop {
            self.tree.count_value()?;
            let wants_key = matches!(open.last(), Some((b'}', at)) if (items.len() - at) % 2 == 0);
            match self.peek()? {
                b'"' => items.push(self.string()?),
                _ if wants_key => return Err(invalid("expected a key in double quotes")),
                bracket @ (b'[' | b'{') => {
                    let end = if bracket == b'[' { b']' } else { b'}' };
                    self.consume(1);
                    open.push((end, items.len()));
                    limits::DEPTH.check(open.len() as u64)?;
                    if self.peek()? != end {
                        continue;
                    }
                }
                _ => items.push(self.literal()?),
            }
            // A value has ended. Close containers until one goes on.
            loop {
                let Some(&(end, start)) = open.last() else { return self.end().map(|()| items[0]) };
                let after_key = end == b'}' && (items.len() - start) % 2 == 1;
                match (self.peek()?, after_key) {
                    (b':', true) | (b',', false) => break self.consume(1),
                    (_, true) => return Err(invalid("expected `:`")),
                    (next, _) if next == end => self.consume(1),
                    _ => return Err(invalid(format!("expected `,` or `{}`", char::from(end)))),
                }
                let kind: Kind = if end == b']' { Value::List } else { Value::Dict };
                let container = self.tree.add_container(kind, items[start..].to_vec())?;
                items.truncate(start);
                items.push(container);
                open.pop();
            }
        }
    }

    fn string(&mut self) -> Result<Value> {
        self.consume(1);
        let (mut escaped, mut plain) = (false, true);
        self.take_until(|byte| {
            let ends = byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            plain &= !escaped;
            ends
        })?;
        self.consume(1);
        let text = String::from_utf8_lossy(&self.token);
        if plain {
            return self.tree.add_text(&text);
        }
        let text = serde_json::from_str::<String>(&format!("\"{text}\""));
        self.tree.add_text(&text.map_err(|_| invalid("a string has a bad escape"))?)
    }

    fn literal(&mut self) -> Result<Value> {
        self.take_until(|byte| !byte.is_ascii_alphanumeric() && !b"+-.".contains(&byte))?;
        Ok(match &self.token[..] {
            b"null" => Value::None,
            b"true" => Value::Bool(true),
            b"false" => Value::Bool(false),
            // Python writes these unless it is told not to.
            b"NaN" | b"Infinity" | b"-Infinity" => Value::Other,
            token => {
                let number: serde_json::Number =
                    serde_json::from_slice(token).map_err(|_| invalid("expected a value"))?;
                match number.as_u64() {
                    Some(int) => self.tree.add_int(int),
                    None => self.tree.add_float(number.as_f64().unwrap_or(f64::NAN)),
                }
            }
        })
    }

    /// Reads into `token`, up to a byte that `ends` it. A snapshot never ends in a token.
    fn take_until(&mut self, mut ends: impl FnMut(u8) -> bool) -> Result<()> {
        self.token.clear();
        loop {
            let chunk = self.input.fill_buf()?;
            let end = chunk.iter().position(|&byte| ends(byte));
            let taken = end.unwrap_or(chunk.len());
            self.token.extend_from_slice(&chunk[..taken]);
            self.consume(taken);
            limits::STRING_BYTES.check(self.token.len() as u64)?;
            match (end, taken) {
                (Some(_), _) => return Ok(()),
                (None, 0) => return Err(ReadError::Truncated),
                (None, _) => {}
            }
        }
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<u8> {
        loop {
            match *self.input.fill_buf()?.first().ok_or(ReadError::Truncated)? {
                byte if byte.is_ascii_whitespace() => self.consume(1),
                byte => return Ok(byte),
            }
        }
    }

    fn end(&mut self) -> Result<()> {
        match self.peek() {
            Ok(_) => Err(invalid("more follows the snapshot")),
            Err(ReadError::Truncated) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn consume(&mut self, count: usize) {
        self.input.consume(count);
        self.offset += count as u64;
    }
}
