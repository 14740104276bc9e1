//! Streaming several answers to one terminal. The oldest is shown as it comes, and the others catch up after it.

use std::collections::BTreeMap;
use std::io::Write;

use candle_core::Result;
use graphpool_candle::llama::{Event, RequestId, TextStream, Tokenizer};

pub struct Printer<'a> {
    tokenizer: &'a Tokenizer,
    answers: BTreeMap<RequestId, Answer<'a>>,
}

struct Answer<'a> {
    stream: TextStream<'a>,
    unshown: String,
    has_ended: bool,
}

impl<'a> Printer<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, answers: BTreeMap::new() }
    }

    pub fn begin(&mut self, id: RequestId, prompt: &str) -> Result<()> {
        let answer = Answer {
            stream: self.tokenizer.stream(),
            unshown: format!("> {prompt}\n"),
            has_ended: false,
        };
        self.answers.insert(id, answer);
        self.show()
    }

    pub fn add(&mut self, event: Event) -> Result<()> {
        if let Some(answer) = self.answers.get_mut(&event.request) {
            answer.unshown += &answer.stream.push(event.token)?;
            if event.finish.is_some() {
                answer.unshown += "\n\n";
                answer.has_ended = true;
            }
        }
        self.show()
    }

    fn show(&mut self) -> Result<()> {
        let mut terminal = std::io::stdout().lock();
        // Neither a prompt nor a model may give the terminal orders.
        let is_order =
            |character: char| character.is_control() && !['\n', '\t'].contains(&character);
        while let Some(mut oldest) = self.answers.first_entry() {
            let text = std::mem::take(&mut oldest.get_mut().unshown);
            terminal.write_all(text.replace(is_order, "\u{fffd}").as_bytes())?;
            if !oldest.get().has_ended {
                break;
            }
            oldest.remove();
        }
        Ok(terminal.flush()?)
    }
}
