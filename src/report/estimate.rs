//! How large a pool will be, and whose its bytes are.

/// What a pool will reserve once some rehearsed graphs have been captured into it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Estimate {
    /// Its [`reserved_bytes`](crate::Stats::reserved_bytes) then.
    pub reserved_bytes: u64,
    /// Of the graphs that it has already, and then of the new ones.
    pub shares: Vec<Share>,
}

/// How much of a pool one graph uses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// The graph's name.
    pub graph: String,
    /// All that it touches: its scratch, its outputs, and the earlier outputs that it reads.
    pub bytes: u64,
    /// The part of that which no other graph touches.
    pub exclusive_bytes: u64,
}
