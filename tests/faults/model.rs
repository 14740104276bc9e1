//! The closures that scenarios run. Each returns a copy of its input, and can fail between any two calls.

use graphpool::{Buffer, Checks, Result};

use crate::sweep::Run;
use crate::{KIB, MIB};

impl Run {
    /// Through scratch that has an arena to itself, unless poisoning that much would slow the sweep.
    pub fn chain(&self, input: &Buffer) -> Result<Buffer> {
        self.hazard()?;
        let bytes = if self.alloc.checks() == Checks::Full { KIB } else { MIB + KIB };
        let scratch = self.alloc.allocate(bytes, &self.main)?.view(0..KIB)?;
        self.hazard()?;
        scratch.copy_from(&self.main, input)?;
        self.hazard()?;
        let output = self.alloc.allocate(KIB, &self.main)?;
        self.hazard()?;
        output.copy_from(&self.main, &scratch)?;
        drop(scratch);
        self.hazard().map(|()| output)
    }

    /// By way of the other stream, whose input is freed and allocated over before the join.
    pub fn fork(&self, input: &Buffer) -> Result<Buffer> {
        let (main, side) = (&self.main, &self.side);
        let (scratch, output) = (self.chain(input)?, self.alloc.allocate(KIB, main)?);
        side.wait_for(main)?;
        self.hazard()?;
        output.copy_from(side, &scratch)?;
        self.hazard()?;
        drop(scratch);
        self.filled(main, KIB, 0xEE)?;
        self.hazard()?;
        self.alloc.persistent(|| self.filled(main, KIB, 0xEE).and_then(|_| self.hazard()))?;
        main.wait_for(side)?;
        self.hazard().map(|()| output)
    }
}
