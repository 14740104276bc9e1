//! Random closures are rehearsed and then captured, as they were or otherwise. No two live blocks may overlap.

use graphpool::{Buffer, Capture, CaptureOptions, Result, Stream};
use proptest::prelude::*;

use crate::rig::*;

#[derive(Clone, Debug)]
enum Step {
    Allocate { bytes: usize, stream: usize },
    Free(prop::sample::Index),
    Wait { stream: usize, on: usize },
}

fn programs() -> impl Strategy<Value = Vec<Step>> {
    let bytes = prop_oneof![1..3000usize, Just(4096), MIB / 2..3 * MIB];
    let stream = || prop_oneof![3 => Just(0), 1 => 1..3usize];
    let step = prop_oneof![
        4 => (bytes, stream()).prop_map(|(bytes, stream)| Step::Allocate { bytes, stream }),
        3 => any::<prop::sample::Index>().prop_map(Step::Free),
        1 => (0..3usize, 0..3usize).prop_map(|(stream, on)| Step::Wait { stream, on }),
    ];
    prop::collection::vec(step, 0..30)
}

/// Tags each block's ends, and as it frees one copies them to `seen`. Returns the blocks that are left, and
/// what `seen` should then hold.
fn run(
    rig: &Rig,
    streams: &[Stream; 3],
    program: &[Step],
    seen: &Buffer,
) -> Result<(Vec<Buffer>, Vec<u8>)> {
    let ends = |block: &Buffer| [block.view(0..1), block.view(block.len() - 1..block.len())];
    let (mut live, mut expected) = (Vec::<(Buffer, usize, u8)>::new(), Vec::new());
    let mut witness = |(block, stream, tag): &(Buffer, usize, u8)| {
        ends(block).into_iter().try_for_each(|end| {
            expected.push(*tag);
            seen.view(expected.len() - 1..expected.len())?.copy_from(&streams[*stream], &end?)
        })
    };
    streams[1..].iter().try_for_each(|fork| fork.wait_for(&streams[0]))?;
    for (step, tag) in program.iter().zip(1..) {
        match *step {
            Step::Allocate { bytes, stream } => {
                let block = rig.alloc.allocate(bytes, &streams[stream])?;
                assert!(live.iter().all(|(other, ..)| !overlap(&span(other), &span(&block))));
                ends(&block).into_iter().try_for_each(|end| end?.fill(&streams[stream], tag))?;
                live.push((block, stream, tag));
            }
            Step::Free(index) if !live.is_empty() => {
                witness(&live.swap_remove(index.index(live.len())))?
            }
            Step::Free(_) => {}
            Step::Wait { stream, on } => streams[stream].wait_for(&streams[on])?,
        }
        rig.alloc.validate().unwrap();
    }
    live.iter().try_for_each(witness)?;
    streams[1..].iter().try_for_each(|fork| streams[0].wait_for(fork))?;
    let outputs = live.into_iter().map(|(block, ..)| block);
    Ok((outputs.collect(), expected))
}

fn check(rig: &Rig, closures: &[(Vec<Step>, Option<Vec<Step>>)]) {
    let (streams, seen) =
        ([rig.stream.clone(), rig.new_stream(), rig.new_stream()], rig.buffer(64));
    let rehearse = |(program, _): &(Vec<Step>, _)| {
        let body = |_: &Capture| run(rig, &streams, program, &seen).map(|(outputs, _)| outputs);
        rig.pool.rehearse(&rig.stream, CaptureOptions::default(), body).unwrap()
    };
    let rehearsals: Vec<_> = closures.iter().map(rehearse).collect();
    let estimate = rig.pool.estimate(&rehearsals).unwrap();

    let mut graphs = Vec::new();
    for ((program, otherwise), rehearsal) in closures.iter().zip(&rehearsals) {
        // One that strays begins as it was rehearsed.
        let program = otherwise.as_ref().map_or(program.clone(), |rest| {
            [&program[..program.len() / 2], &rest[rest.len() / 2..]].concat()
        });
        let mut expected = Vec::new();
        let (graph, outputs) = rig
            .pool
            .capture_rehearsed(&rig.stream, rehearsal, |_| {
                let outputs;
                (outputs, expected) = run(rig, &streams, &program, &seen)?;
                Ok(outputs)
            })
            .unwrap();
        assert!(otherwise.is_some() || graph.strays() == Some(0));
        graphs.push((graph, outputs, expected));
    }

    for (graph, _, expected) in graphs.iter().chain(graphs.iter().rev()) {
        graph.replay(&rig.stream).unwrap();
        assert_eq!(seen.read::<u8>(&rig.stream).unwrap()[..expected.len()], expected[..]);
    }
    let outputs: Vec<_> = graphs.iter().flat_map(|(_, outputs, _)| outputs).collect();
    for (index, output) in outputs.iter().enumerate() {
        assert!(outputs[..index].iter().all(|other| !overlap(&span(other), &span(output))));
    }
    if closures.iter().all(|(_, otherwise)| otherwise.is_none()) {
        assert_eq!(rig.pool.stats().reserved_bytes, estimate.reserved_bytes);
        assert!(outputs.iter().all(|output| output.address_on(&rig.stream).is_ok()));
    }
}

suite! {
    fn no_plan_followed_or_strayed_from_overlaps_two_live_blocks(rig: &Rig) {
        let closures = prop::collection::vec((programs(), prop::option::weighted(0.25, programs())), 1..4);
        rig.for_each_case(96, closures, |rig, closures| check(rig, &closures));
    }
}
