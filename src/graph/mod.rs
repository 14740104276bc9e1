//! Capturing graphs into pools, and replaying them.

mod attach;
mod capture;
mod outputs;
mod replay;

pub use attach::Attachment;
pub use capture::{Capture, CaptureOptions};
pub use outputs::{Claims, Outputs};
pub use replay::Graph;
