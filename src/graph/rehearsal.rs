//! Planned captures: a rehearsal shows each block's size and lifetime, and the capture follows a plan from that.

use std::fmt;

use super::{Capture, CaptureOptions, Graph, Outputs};
use crate::device::OwnCapture;
use crate::pool::{Kind, Script};
use crate::report::Estimate;
use crate::{Error, Pool, Result, Stream};

/// What one run of a closure has allocated and freed, and the options to capture it with. It holds no device
/// memory.
#[derive(Clone)]
pub struct Rehearsal {
    script: Script,
    options: CaptureOptions,
}

impl Rehearsal {
    fn holds_outputs(&self) -> bool {
        self.options.transient != Some(true)
    }
}

impl Pool {
    /// [Rehearses](Self::rehearse) `body`, and then captures it [from that](Self::capture_rehearsed).
    ///
    /// The pool ends up hardly larger than the most that is live at once, and held outputs lie clear of every
    /// other graph's scratch, so that the graphs can replay in any order.
    ///
    /// ```
    /// # let alloc = graphpool::Allocator::for_device(0)?;
    /// # let (stream, pool) = (alloc.device().new_stream()?, alloc.private_pool());
    /// let (graph, output) = pool.capture_planned(&stream, Default::default(), |_| {
    ///     let _scratch = alloc.allocate(8 << 20, &stream)?;
    ///     alloc.allocate(4096, &stream)
    /// })?;
    /// assert_eq!(graph.strays(), Some(0));
    /// # Ok::<(), graphpool::Error>(())
    /// ```
    pub fn capture_planned<T: Outputs>(
        &self,
        stream: &Stream,
        options: CaptureOptions,
        mut body: impl FnMut(&Capture) -> Result<T>,
    ) -> Result<(Graph, T)> {
        let rehearsal = self.rehearse(stream, options, &mut body)?;
        self.capture_rehearsed(stream, &rehearsal, body)
    }

    /// Runs `body` for real, as [`warm_up`](Self::warm_up) does, notes its blocks, and drops what it returns.
    /// The pages that only it has needed are released.
    ///
    /// Only a capture shows how streams fork and join. So if `body` uses another stream it is called once more,
    /// in a capture that is thrown away. [`Capture::is_rehearsal`] is true both times.
    pub fn rehearse<T: Outputs>(
        &self,
        stream: &Stream,
        options: CaptureOptions,
        mut body: impl FnMut(&Capture) -> Result<T>,
    ) -> Result<Rehearsal> {
        self.allocator().device().check_stream(stream)?;
        stream.check_capturable()?;
        if options.dry_rehearsal {
            let script = self.rehearse_captured(stream, &options, body)?;
            return self.trim().map(|_| Rehearsal { script, options });
        }
        let (outputs, script) = self.run_warm_up(stream, &options, true, &mut body)?;
        drop(outputs);
        let script = match script {
            Some(script) => self.trim().map(|_| script)?,
            None => {
                let script = self.rehearse_captured(stream, &options, body)?;
                // What the warm-up allocated on the other streams went to the default pool.
                self.allocator().trim().map(|_| script)?
            }
        };
        Ok(Rehearsal { script, options })
    }

    fn rehearse_captured<T: Outputs>(
        &self,
        stream: &Stream,
        options: &CaptureOptions,
        body: impl FnOnce(&Capture) -> Result<T>,
    ) -> Result<Script> {
        let capture = Capture::open(self, stream, Kind::Own, options)?;
        let _never_ended = OwnCapture::begin(stream, options.mode)?;
        capture.recorder.begin_log();
        capture.route()?;
        let outputs = body(&capture);
        capture.refuse_event_tracking()?;
        let outputs = outputs?;
        stream.capture_id()?;
        capture.recorder.seal()?;
        capture.claim(&outputs);
        capture.check()?;
        capture.recorder.end_log().ok_or(Error::NotCapturing)
    }

    /// Like [`capture_with`](Self::capture_with), with each block where a plan from `rehearsal` puts it.
    ///
    /// A block that differs from the rehearsal's, or whose place is not free, goes wherever it would with no plan.
    /// That is just as correct, and [`Graph::strays`] counts it. A pool of segments has no plans.
    pub fn capture_rehearsed<T: Outputs>(
        &self,
        stream: &Stream,
        rehearsal: &Rehearsal,
        body: impl FnOnce(&Capture) -> Result<T>,
    ) -> Result<(Graph, T)> {
        stream.check_capturable()?;
        self.trim()?;
        self.capture_with(stream, rehearsal.options.clone(), |capture| {
            capture.recorder.follow(&rehearsal.script, rehearsal.holds_outputs())?;
            body(capture)
        })
    }

    /// What the pool will reserve once `rehearsals` have been captured in that order. It trims the pool.
    ///
    /// This is exact if no capture strays, and the graphs and their held outputs are all kept. It leaves out the
    /// driver's own memory for each graph, which only [`Graph::driver_bytes`] can measure.
    pub fn estimate<'a>(
        &self,
        rehearsals: impl IntoIterator<Item = &'a Rehearsal>,
    ) -> Result<Estimate> {
        let prospect = |rehearsal: &'a Rehearsal| {
            (
                rehearsal.options.name.as_deref().unwrap_or_default(),
                &rehearsal.script,
                rehearsal.holds_outputs(),
            )
        };
        self.project(&rehearsals.into_iter().map(prospect).collect::<Vec<_>>())
    }
}

impl fmt::Debug for Rehearsal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rehearsal").field("options", &self.options).finish_non_exhaustive()
    }
}
