//! graphpool's errors as candle's, with advice that a user of candle can follow.

use std::fmt;
use std::panic::Location;

use candle_core::Error;

/// What to do about a closure that keeps the tensors that it makes.
pub(crate) const KEEPS_TENSORS: &str = "a replay cannot hand new tensors to a model, as a cache that grows by `Tensor::cat` needs; use `graphpool_candle::KvCache`, write into one tensor with `slice_set`, or return them";

/// One of graphpool's reports, with our advice in place of its own.
pub(crate) struct Advised {
    error: graphpool::Error,
    /// The call that was given the closure.
    call: Option<&'static Location<'static>>,
}

/// graphpool's own error inside `error`, such as a leak report.
pub fn cause(error: &Error) -> Option<&graphpool::Error> {
    match error {
        Error::Cuda(inner) => inner.downcast_ref().map(|advised: &Advised| &advised.error),
        Error::Context { inner, .. }
        | Error::WithPath { inner, .. }
        | Error::WithBacktrace { inner, .. } => cause(inner),
        _ => None,
    }
}

pub(crate) fn theirs(error: graphpool::Error) -> Error {
    Advised { error, call: None }.into()
}

/// Like [`theirs`], for an error from the closure that was given to `call`.
pub(crate) fn theirs_at(error: graphpool::Error, call: &'static Location<'static>) -> Error {
    Advised { error, call: Some(call) }.into()
}

impl From<Advised> for Error {
    fn from(advised: Advised) -> Self {
        match advised.error {
            graphpool::Error::Other(other) => match other.downcast() {
                Ok(closures_own) => *closures_own,
                Err(other) => {
                    Advised { error: graphpool::Error::Other(other), ..advised }.into_cuda()
                }
            },
            _ => advised.into_cuda(),
        }
    }
}

impl Advised {
    fn into_cuda(self) -> Error {
        Error::Cuda(Box::new(self))
    }

    fn help(&self) -> Option<&'static str> {
        use graphpool::Error::{Diverged, InputDropped, Leak, Overwritten};
        match self.error {
            Leak(_) => Some(KEEPS_TENSORS),
            Diverged(_) => Some(
                "a graph freezes every host value, such as the position in candle's `KvCache`, the step of its `AdamW` or a rate; use the `KvCache` and optimizers of `graphpool_candle`, or pass the value in a tensor",
            ),
            InputDropped(_) => Some(
                "a graph goes on using the tensors and the seed of its capture; keep them and write to them with `slice_set`, or capture again; `Graph::allow_dropped_tensors` makes them constants",
            ),
            Overwritten(_) => Some("use it before that run, or keep it with `Output::copy`"),
            _ => None,
        }
    }
}

impl fmt::Display for Advised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.error.to_string();
        let (report, own_help) = text.split_at(text.find("\nhelp: ").unwrap_or(text.len()));
        f.write_str(report)?;
        // A program with no debug information has no other line to go by.
        if let Some(call) =
            self.call.filter(|_| !matches!(self.error, graphpool::Error::Diverged(_)))
        {
            write!(f, "\nnote: the closure is given at {}:{}", call.file(), call.line())?;
        }
        if self.call.is_some()
            && matches!(self.error, graphpool::Error::Leak(_) | graphpool::Error::Diverged(_))
        {
            f.write_str("\nnote: a model's cache may have taken steps that have not run, so clear it before going on")?;
        }
        match self.help() {
            Some(help) => write!(f, "\nhelp: {help}"),
            None => f.write_str(own_help),
        }
    }
}

impl fmt::Debug for Advised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Advised {}

#[cfg(test)]
mod tests {
    use graphpool::{Allocator, Device, HostOptions};

    use super::*;

    #[test]
    fn a_leak_has_candles_advice_and_the_closures_line() {
        let allocator = Allocator::new(&Device::host(HostOptions::default()));
        let (stream, mut cache) = (allocator.device().new_stream().unwrap(), Vec::new());
        let keep = |_: &_| allocator.allocate(8, &stream).map(|block| cache.push(block));
        let leak = allocator.private_pool().capture(&stream, keep).unwrap_err();

        let error = theirs_at(leak, Location::caller()).context("decoding");
        let text = error.to_string();
        assert!(matches!(cause(&error), Some(graphpool::Error::Leak(_))));
        assert!(text.ends_with(KEEPS_TENSORS) && !text.contains("persistent"), "{text}");
        assert!(text.contains(concat!("the closure is given at ", file!())), "{text}");
    }

    #[test]
    fn a_closures_own_error_comes_back_as_it_was() {
        let error = theirs(graphpool::Error::other(Error::Msg("mine".into())));
        assert!(matches!(error, Error::Msg(text) if text == "mine"));
    }
}
