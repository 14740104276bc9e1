//! What an [`Engine`](super::Engine) is asked for, and what it gives back.

use candle_core::{Result, bail};

use super::Config;
use crate::Sampling;

/// One text to continue.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    /// The prompt, and then the tokens that have been chosen.
    pub(super) tokens: Vec<u32>,
    /// How many more may be chosen.
    tokens_left: usize,
    pub(super) sampling: Sampling,
    /// `None` for the model's own.
    stop_tokens: Option<Vec<u32>>,
}

/// Names a request. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// One more token of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Whose token it is.
    pub request: RequestId,
    /// The token.
    pub token: u32,
    /// Why it is the request's last, if it is.
    pub finish: Option<Finish>,
}

/// Why a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The token is a stop token.
    Stop,
    /// The request has all the tokens that it asked for, or that the model has positions for.
    Length,
}

impl Request {
    /// Up to `max_tokens` after `prompt`, chosen greedily, until one of the model's stop tokens.
    pub fn new(prompt: impl Into<Vec<u32>>, max_tokens: usize) -> Self {
        Self {
            tokens: prompt.into(),
            tokens_left: max_tokens,
            sampling: Sampling::greedy(),
            stop_tokens: None,
        }
    }

    /// How its tokens are chosen.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// The tokens that end it, in place of the model's own.
    pub fn stop_tokens(self, tokens: impl Into<Vec<u32>>) -> Self {
        Self { stop_tokens: Some(tokens.into()), ..self }
    }

    pub(super) fn check(&self, config: &Config) -> Result<()> {
        let Config { vocabulary, max_len, .. } = *config;
        if !(1..=max_len).contains(&self.tokens.len()) {
            bail!(
                "the prompt has {} tokens, but the model takes from 1 to {max_len}",
                self.tokens.len()
            );
        }
        if let Some(token) = self.tokens.iter().find(|&&token| token as usize >= vocabulary) {
            bail!("the prompt has token {token}, but the vocabulary has only {vocabulary}");
        }
        if self.tokens_left == 0 {
            bail!("a request must ask for at least one token");
        }
        self.sampling.check()
    }

    /// Adds a token that has been chosen, and says whether that ends the request.
    pub(super) fn push(&mut self, token: u32, config: &Config) -> Option<Finish> {
        self.tokens.push(token);
        self.tokens_left -= 1;
        if self.stop_tokens.as_ref().unwrap_or(&config.stop_tokens).contains(&token) {
            return Some(Finish::Stop);
        }
        (self.tokens_left == 0 || self.tokens.len() > config.max_len).then_some(Finish::Length)
    }
}
