//! The `graphpool` command line.

mod analysis;
mod diff;
mod files;
mod inspect;
mod memory;
mod replay;
mod text;
mod view;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Tools for graphpool, a CUDA allocator for programs that use CUDA graphs.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exits with 0 on success, 1 for a finding or out-of-memory, and 2 for bad input."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say what holds the memory in snapshots, what did at the peak, and why a request failed
    Inspect(inspect::Args),
    /// Say what grew and shrank between two snapshots
    Diff(diff::Args),
    /// Make a page with a snapshot's timeline and a map of its pools, which works offline
    View(view::Args),
    /// Run a trace or a snapshot's history through the allocator, and report the memory it needed
    Replay(replay::Args),
}

/// Why a command did not succeed.
enum Failure {
    /// The input was fine, and showed a problem.
    Finding(String),
    /// The same, where what the command printed has said so.
    Reported,
    BadInput(String),
}

fn main() -> ExitCode {
    memory::keep_to_what_is_available();
    let result = match Cli::parse().command {
        Command::Inspect(args) => inspect::main(&args),
        Command::Diff(args) => diff::main(&args),
        Command::View(args) => view::main(&args),
        Command::Replay(args) => replay::main(&args),
    };
    let (code, message) = match result {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Reported) => return ExitCode::from(1),
        Err(Failure::Finding(message)) => (1, message),
        Err(Failure::BadInput(message)) => (2, message),
    };
    _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(code)
}

fn print(text: impl std::fmt::Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::BadInput(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}
