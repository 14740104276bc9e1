//! A decoder for checkpoints of the Llama family, as they are published: Llama 2 and 3, Qwen 2 and 3, and SmolLM2.
//!
//! ```no_run
//! use candle_core::Device;
//! use graphpool_candle::llama::{Engine, EngineOptions, Model, Request, Tokenizer};
//!
//! let (folder, device) = ("SmolLM2-135M-Instruct", Device::cuda_if_available(0)?);
//! let tokenizer = Tokenizer::open(folder)?;
//! let model = Model::open(folder, device.bf16_default_to_f32(), &device)?;
//! let mut engine = Engine::new(model, EngineOptions::default())?;
//!
//! engine.submit(Request::new(tokenizer.encode_chat("What is a GPU?")?, 100))?;
//! let mut text = tokenizer.stream();
//! while !engine.is_idle() {
//!     for event in engine.step()? {
//!         print!("{}", text.push(event.token)?);
//!     }
//! }
//! # Ok::<(), candle_core::Error>(())
//! ```

mod config;
mod engine;
mod files;
mod model;
mod request;
mod tokenizer;
mod weights;

pub use config::Config;
pub use engine::{Engine, EngineOptions};
pub use model::Model;
pub use request::{Event, Finish, Request, RequestId};
pub use tokenizer::{TextStream, Tokenizer};
