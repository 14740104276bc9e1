//! Programs of allocations, captures, replays and restores, against the shadow model of `tests/devices`.
#![no_main]

use arbitrary::{Result, Unstructured};
use graphpool::{Checks, Device, HostOptions};
use model::{Captured, Model, POOLS, Pick, STREAMS, Step};
use rig::{MIB, Rig};

/// Leaves out the model's own tests.
macro_rules! suite {
    ($($tests:tt)*) => {};
}

#[expect(dead_code, reason = "the fuzzer stands in for the strategies")]
#[path = "../../tests/devices/model.rs"]
mod model;
#[path = "../../tests/devices/registry.rs"]
mod registry;
#[expect(dead_code, reason = "most of it is for other tests")]
#[path = "../../tests/devices/rig.rs"]
mod rig;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok((seed, checks, program)) = case(&mut Unstructured::new(bytes)) else { return };
    Rig::run(Device::host(HostOptions::default().seed(seed)), |rig| {
        rig.alloc.set_checks(checks);
        Model::run(rig, &program);
    });
});

fn case(input: &mut Unstructured) -> Result<(u64, Checks, Vec<Step>)> {
    let seed = input.arbitrary::<u8>()?.into();
    let checks = *input.choose(&[Checks::Audit, Checks::Off, Checks::Full])?;
    let mut program = Vec::new();
    while !input.is_empty() {
        program.push(step(input)?);
    }
    Ok((seed, checks, program))
}

fn step(input: &mut Unstructured) -> Result<Step> {
    Ok(match input.choose_index(16)? {
        0 => Step::Allocate { bytes: size(input)?, stream: stream(input)? },
        1 => Step::Use { block: pick(input)?, stream: stream(input)? },
        2 => Step::Free(pick(input)?),
        3 => Step::Synchronize(stream(input)?),
        4 => Step::Trim,
        5 => {
            let (pool, stream) = (input.choose_index(POOLS)?, stream(input)?);
            let steps = std::iter::from_fn(|| captured(input).transpose());
            Step::Capture { pool, stream, steps: steps.collect::<Result<_>>()? }
        }
        6 => Step::Replay { graph: pick(input)?, stream: stream(input)? },
        7 => Step::DropGraph(pick(input)?),
        8 => Step::UseOutput { output: pick(input)?, stream: stream(input)? },
        9 => Step::Checkpoint { pool: input.choose_index(POOLS)? },
        10 => Step::AllocateGrowable { bytes: size(input)?, stream: stream(input)? },
        11 => Step::Resize { block: pick(input)?, bytes: size(input)? },
        12 => Step::Send(pick(input)?),
        13 => Step::DropReceived(pick(input)?),
        14 => Step::SleepAndWake { keeps_copy: input.arbitrary()? },
        _ => Step::Restore(pick(input)?),
    })
}

/// `None` ends the capture. So does the end of the input, which reads as zeros.
fn captured(input: &mut Unstructured) -> Result<Option<Captured>> {
    Ok(Some(match input.choose_index(8)? {
        0 => return Ok(None),
        1 | 2 => Captured::Allocate { bytes: size(input)?, stream: stream(input)? },
        3 => Captured::Use { block: pick(input)?, stream: stream(input)? },
        4 | 5 => Captured::Free(pick(input)?),
        6 => Captured::UseOutside { block: pick(input)?, stream: stream(input)? },
        _ => Captured::Wait { stream: stream(input)?, other: stream(input)? },
    }))
}

/// Every byte is written and compared, so large blocks are rare.
fn size(input: &mut Unstructured) -> Result<usize> {
    let [class, fraction] = input.arbitrary::<[u8; 2]>()?.map(usize::from);
    Ok(match class {
        0..240 => 1 + class % 16 * 256 + fraction,
        240..248 => 1 + fraction * MIB / 256,
        248..254 => MIB - 512 + fraction * 4,
        _ => MIB + fraction * 6 * MIB / 256,
    })
}

fn stream(input: &mut Unstructured) -> Result<usize> {
    input.choose_index(STREAMS)
}

fn pick(input: &mut Unstructured) -> Result<Pick> {
    input.arbitrary().map(Pick)
}
