//! Random programs, run through a tree and uncaptured side by side, on real bytes. They move between
//! streams and threads, and a host value that their closures use can change.

use graphpool::{Buffer, Checks, Error, GraphTree, Input, Result, TreeOptions, TreeStats};
use proptest::prelude::*;

use crate::rig::*;

const VARIABLES: usize = 5;
const FUNCTIONS: u8 = 7;

#[derive(Clone, Copy, Debug)]
enum Argument {
    Lend(usize),
    Give(usize),
    Fix(usize),
    Weights,
}

#[derive(Clone, Debug)]
enum Action {
    /// The results go into the variables from `into` up.
    Call {
        function: u8,
        arguments: [Argument; 2],
        into: usize,
    },
    Fresh(usize),
    Clone(usize, usize),
    View(usize),
    Drop(usize),
    Read(usize),
    Step,
    ReplaceWeights,
    Trim,
    SwitchStream,
    SwitchThread,
    ChangeHostValue,
}

/// A loop body whose actions each run in the rounds that their mask selects, which makes branches.
fn programs() -> impl Strategy<Value = Vec<(u16, Action)>> {
    let variable = || 0..VARIABLES;
    let argument = || prop_oneof![3 => variable().prop_map(Argument::Lend), 2 => variable().prop_map(Argument::Give), 1 => variable().prop_map(Argument::Fix), 1 => Just(Argument::Weights)];
    let action = prop_oneof![
        12 => (0..FUNCTIONS, [argument(), argument()], variable()).prop_map(|(function, arguments, into)| Action::Call { function, arguments, into }),
        2 => variable().prop_map(Action::Fresh),
        2 => (variable(), variable()).prop_map(|(to, from)| Action::Clone(to, from)),
        1 => variable().prop_map(Action::View),
        4 => variable().prop_map(Action::Drop),
        4 => variable().prop_map(Action::Read),
        1 => prop_oneof![Just(Action::Step), Just(Action::ReplaceWeights), Just(Action::Trim)],
        2 => prop_oneof![2 => Just(Action::SwitchStream), 2 => Just(Action::SwitchThread), 1 => Just(Action::ChangeHostValue)],
    ];
    // A drop that only some rounds make is what lets an output outlive its recording.
    let masked = (action, any::<u16>(), 0..4u8).prop_map(|(action, mask, chance)| {
        let sometimes = chance == 0
            || matches!(action, Action::Drop(_) | Action::Clone(..) | Action::ChangeHostValue);
        (if sometimes { mask } else { u16::MAX }, action)
    });
    prop::collection::vec(masked, 1..16)
}

/// Functions 0 and 6 write to their first input, though only 0 is declared to. Function 5 uses `host_value`.
/// Each frees its inputs as early as it can.
fn function(rig: &Rig, number: u8, host_value: u8, mut x: Vec<Buffer>) -> Result<Vec<Buffer>> {
    let derive = |bytes, from: &Buffer| {
        let y = rig.filled(bytes, if number == 5 { host_value } else { number });
        rig.mix(&y, 3, from).map(|()| y)
    };
    let second = derive(600 * (1 + usize::from(number % 3)), &x.remove(1))?;
    rig.scratch(512 * usize::from(number))?;
    let first = x.remove(0);
    match number {
        0 | 6 => rig.mix(&first, 5, &second).map(|()| vec![]),
        1 => Ok(vec![first.view(first.len() / 2..first.len())?, second]),
        2 => Ok(vec![second.view(8..108)?, second]),
        _ => {
            rig.mix(&second, 7, &{ first })?;
            (0..number - 2).map(|_| derive(1200, &second)).collect()
        }
    }
}

/// One value, as the tree has it and as it should be.
#[derive(Clone)]
struct Value {
    real: Buffer,
    expected: Buffer,
    /// The earliest step in which its block can have been made by the tree.
    step: u32,
}

struct Machine<'a> {
    /// The first is the one in use. They differ only in their streams.
    rigs: [&'a Rig; 2],
    is_on_other_threads: bool,
    host_value: u8,
    /// The host value changes at every call that uses it, which is caught at any level.
    is_restless: bool,
    tree: GraphTree<u8>,
    variables: [Option<Value>; VARIABLES],
    weights: Value,
    step: u32,
    bytes: u8,
}

fn fresh(rig: &Rig, byte: u8) -> Value {
    Value { real: rig.filled(1200, byte), expected: rig.filled(1200, byte), step: u32::MAX }
}

impl Machine<'_> {
    fn act(&mut self, action: &Action) {
        self.bytes = self.bytes.wrapping_add(1);
        match *action {
            Action::Call { function, arguments, into } => self.call(function, arguments, into),
            Action::Fresh(to) => self.variables[to] = Some(fresh(self.rigs[0], self.bytes)),
            Action::Clone(to, from) => self.variables[to] = self.variables[from].clone(),
            Action::View(of) => {
                for value in self.variables[of].iter_mut() {
                    let range = value.real.len().min(1)..value.real.len();
                    (value.real, value.expected) = (
                        value.real.view(range.clone()).unwrap(),
                        value.expected.view(range).unwrap(),
                    );
                }
            }
            Action::Drop(variable) => self.variables[variable] = None,
            Action::Read(variable) => {
                self.variables[variable].iter().for_each(|value| self.check(value))
            }
            Action::Step => {
                self.tree.step();
                self.step += 1;
            }
            Action::ReplaceWeights => self.weights = fresh(self.rigs[0], self.bytes),
            Action::Trim => _ = self.rigs[0].alloc.trim().unwrap(),
            Action::SwitchStream => {
                self.rigs.reverse();
                self.rigs[0].stream.wait_for(&self.rigs[1].stream).unwrap();
            }
            Action::SwitchThread => self.is_on_other_threads ^= true,
            // Once graphs are trusted, only the full level promises that no result is stale.
            Action::ChangeHostValue if self.rigs[0].alloc.checks() == Checks::Full => {
                self.host_value = self.host_value.wrapping_add(1)
            }
            Action::ChangeHostValue => {}
        }
    }

    fn call(&mut self, number: u8, arguments: [Argument; 2], into: usize) {
        let rig = self.rigs[0];
        self.host_value = self.host_value.wrapping_add(u8::from(self.is_restless && number == 5));
        let host_value = self.host_value;
        let values = arguments.map(|argument| {
            let value = match argument {
                Argument::Lend(variable) | Argument::Fix(variable) => {
                    self.variables[variable].clone()
                }
                Argument::Give(variable) => self.variables[variable].take(),
                Argument::Weights => Some(self.weights.clone()),
            };
            value.unwrap_or_else(|| fresh(rig, self.bytes))
        });
        let (oldest, first_step) = (values[0].step.min(values[1].step), values[0].step);
        let (expected, mut real): (Vec<_>, Vec<_>) =
            values.into_iter().map(|value| (value.expected, Some(value.real))).unzip();
        let inputs =
            real.iter_mut().zip(arguments).enumerate().map(|(index, (buffer, argument))| {
                let input = match argument {
                    Argument::Give(_) => buffer.take().unwrap().into(),
                    Argument::Lend(_) => Input::from(buffer.as_ref().unwrap()),
                    Argument::Fix(_) | Argument::Weights => Input::fixed(buffer.as_ref().unwrap()),
                };
                if (number, index) == (0, 0) { input.written() } else { input }
            });
        let results = match self
            .tree
            .run(number, &rig.stream, inputs, |x| function(rig, number, host_value, x))
        {
            Err(Error::Overwritten(_)) if oldest < self.step => return,
            results => results.unwrap(),
        };
        let expected = function(rig, number, host_value, expected).unwrap();
        assert_eq!(results.len(), expected.len());
        for (index, (real, expected)) in results.into_iter().zip(expected).enumerate() {
            let step = if (number, index) == (1, 0) { first_step } else { self.step };
            self.variables[(into + index) % VARIABLES] = Some(Value { real, expected, step });
        }
    }

    /// Only a value from before the last step may be lost.
    fn check(&self, value: &Value) {
        match value.real.read::<u8>(&self.rigs[0].stream) {
            Err(Error::Overwritten(_)) if value.step < self.step => {}
            bytes => {
                assert_eq!(bytes.unwrap(), value.expected.read::<u8>(&self.rigs[0].stream).unwrap())
            }
        }
    }

    fn run(rig: &Rig, program: &[(u16, Action)], options: TreeOptions) -> TreeStats {
        let tree = GraphTree::with_options(&rig.alloc, options.stacks(false));
        let other = rig.with_new_stream();
        let mut machine = Machine {
            rigs: [rig, &other],
            is_on_other_threads: false,
            host_value: 0,
            is_restless: program.len().is_multiple_of(3),
            tree,
            variables: Default::default(),
            weights: fresh(rig, 9),
            step: 0,
            bytes: 0,
        };
        for round in 0..16 {
            for (_, action) in program.iter().filter(|(mask, _)| mask >> round & 1 == 1) {
                match machine.is_on_other_threads {
                    true => on_another_thread(|| machine.act(action)),
                    false => machine.act(action),
                }
                rig.alloc.validate().unwrap();
            }
            machine
                .variables
                .iter()
                .flatten()
                .chain([&machine.weights])
                .for_each(|value| machine.check(value));
            machine.act(&Action::Step);
            // Most programs would otherwise spend every round tripping over what the last one left.
            machine.variables[2..].fill(None);
        }
        machine.tree.stats()
    }
}

suite! {
    fn every_read_gives_the_uncaptured_bytes_or_the_overwritten_error(rig: &Rig) {
        let limits = (prop_oneof![1..6usize, Just(1000)], 0..4usize, prop_oneof![(2200..3200u64).prop_map(|kib| kib << 10), Just(u64::MAX)]);
        let seen = std::cell::RefCell::new([0; 10]);
        rig.for_each_case(160, (limits, programs()), |rig, ((graphs, rerecordings, bytes), program)| {
            let options = TreeOptions::default().max_graphs(graphs).max_rerecordings(rerecordings).max_bytes(bytes);
            let s = Machine::run(rig, &program, options);
            let counts = [
                s.replays, s.restores, s.rerecorded_for_input, s.rerecorded_for_output,
                s.evicted_for_graphs, s.evicted_for_bytes, s.dropped_for_input, s.uncaptured_for_write,
                s.verifications, s.divergences,
            ];
            seen.borrow_mut().iter_mut().zip(counts).for_each(|(seen, count)| *seen += count);
        });
        assert!(!seen.borrow().contains(&0), "the programs missed some behaviour: {seen:?}");
    }
}
