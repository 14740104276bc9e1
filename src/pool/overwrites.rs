//! Which run last wrote each byte of a pool.
//!
//! A replay only takes a number. The map of bytes is brought up to date when an output is used, and
//! not even then if that output's own run was the last.

use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use rangemap::{RangeMap, RangeSet};

use super::block::Block;
use super::lane::Lane;
use crate::report::{Overwritten, Run};
use crate::{Error, Result};

/// A graph as its outputs know it. It keeps no memory. The atomics change only under the lane's lock.
pub(super) struct Writer {
    pub name: Arc<str>,
    /// The bytes that its capture allocated. Set when the capture ends.
    pub writes: OnceLock<RangeSet<u64>>,
    /// The number of its latest run, or 0.
    latest: AtomicU64,
    /// It is in [`Overwrites::recent`].
    queued: AtomicBool,
}

impl Writer {
    pub(super) fn new(name: Arc<str>) -> Arc<Self> {
        Arc::new(Self {
            name,
            writes: OnceLock::new(),
            latest: AtomicU64::new(0),
            queued: AtomicBool::new(false),
        })
    }
}

/// An output, with all that is needed to check it even after its block has gone.
#[derive(Clone)]
pub(super) struct Provenance {
    pub span: Range<u64>,
    requested: u64,
    site: &'static Location<'static>,
    written: Written,
}

#[derive(Clone)]
enum Written {
    /// By one particular run.
    Once(u64),
    /// Anew by each replay of a graph.
    Always(Arc<Writer>),
}

impl Provenance {
    /// Whether its graph has written it again since the run numbered `run`.
    pub(super) fn is_rewritten_after(&self, run: u64) -> bool {
        matches!(&self.written, Written::Always(writer) if writer.latest.load(Relaxed) > run)
    }
}

impl Block {
    pub(super) fn provenance(&self) -> Option<Provenance> {
        let written = if self.run != 0 {
            Written::Once(self.run)
        } else {
            Written::Always(self.writer()?.clone())
        };
        Some(Provenance { span: self.span(), requested: self.requested, site: self.site, written })
    }
}

#[derive(Default)]
pub(super) struct Overwrites {
    /// How many runs there have been.
    runs: u64,
    /// The graphs whose latest runs are not yet in `latest`.
    recent: Vec<Arc<Writer>>,
    latest: RangeMap<u64, Run>,
}

impl Overwrites {
    pub(super) fn runs(&self) -> u64 {
        self.runs
    }

    /// Numbers a replay of `writer`.
    #[inline]
    pub(super) fn replayed(&mut self, writer: &Arc<Writer>) -> u64 {
        self.runs += 1;
        writer.latest.store(self.runs, Relaxed);
        if !writer.queued.load(Relaxed) {
            writer.queued.store(true, Relaxed);
            self.recent.push(writer.clone());
        }
        self.runs
    }

    /// Numbers a replay that failed, and may have spoilt its bytes without writing its outputs.
    pub(super) fn spoilt(&mut self, writer: &Writer) {
        let run = self.begin(&writer.name, false);
        self.wrote_all(writer, &run);
    }

    /// Numbers a run that will report its bytes one by one, to [`wrote`](Self::wrote).
    pub(super) fn begin(&mut self, name: &Arc<str>, warm_up: bool) -> Run {
        self.catch_up();
        self.runs += 1;
        Run { number: self.runs, graph: name.clone(), warm_up }
    }

    pub(super) fn wrote(&mut self, span: Range<u64>, run: &Run) {
        self.latest.insert(span, run.clone());
    }

    pub(super) fn catch_up(&mut self) {
        let mut recent = std::mem::take(&mut self.recent);
        recent.sort_unstable_by_key(|writer| writer.latest.load(Relaxed));
        for writer in recent.drain(..) {
            writer.queued.store(false, Relaxed);
            let run = Run {
                number: writer.latest.load(Relaxed),
                graph: writer.name.clone(),
                warm_up: false,
            };
            self.wrote_all(&writer, &run);
        }
        self.recent = recent;
    }

    fn wrote_all(&mut self, writer: &Writer, run: &Run) {
        writer
            .writes
            .get()
            .into_iter()
            .flat_map(RangeSet::iter)
            .for_each(|span| self.wrote(span.clone(), run));
    }

    /// The latest run after run `written` to have touched `span`.
    fn after(&mut self, written: u64, span: &Range<u64>) -> Option<&Run> {
        if written == self.runs {
            return None;
        }
        self.catch_up();
        let runs = self.latest.overlapping(span).map(|(_, run)| run);
        runs.max_by_key(|run| run.number).filter(|run| run.number > written)
    }
}

impl Lane {
    /// Fails unless `output` holds what its own run wrote. `reader` is the graph that asks, if any.
    pub(super) fn check_written(
        &mut self,
        output: &Provenance,
        reader: Option<&str>,
    ) -> Result<()> {
        let written = match &output.written {
            Written::Once(run) => *run,
            Written::Always(writer) => match writer.latest.load(Relaxed) {
                0 => return Err(Error::Unwritten { graph: writer.name.to_string() }),
                run => run,
            },
        };
        let Some(by) = self.graphs_mut().overwrites.after(written, &output.span).cloned() else {
            return Ok(());
        };
        let (pool, reader) = (self.name.to_string(), reader.map(str::to_owned));
        let report =
            Overwritten { pool, bytes: output.requested, site: output.site, written, by, reader };
        Err(Error::Overwritten(Box::new(report)))
    }
}
