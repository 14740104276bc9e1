//! The `graphpool` command line.

mod replay;
mod run;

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
    /// Run a trace of allocations through the allocator, and report the memory it needed
    Replay(replay::Args),
}

/// Why a command did not succeed.
enum Failure {
    /// The input was fine, and showed a problem.
    Finding(String),
    BadInput(String),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Replay(args) => replay::main(&args),
    };
    let (code, message) = match result.and_then(|text| print(&text)) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Finding(message)) => (1, message),
        Err(Failure::BadInput(message)) => (2, message),
    };
    _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(code)
}

fn print(text: &str) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::BadInput(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}
