//! Following cached rules up an x86-64 stack.

use std::arch::asm;

use super::rule::Base;
use super::{Addresses, MAX_DEPTH, cache};

/// Fills `addresses`, or gives up at a frame that no rule describes.
#[inline(never)]
pub(super) fn walk(addresses: &mut Addresses) -> Option<()> {
    let (mut ip, mut sp, mut bp): (usize, usize, usize);
    // SAFETY: this only copies registers. The outputs are named so that none of them is `rbp`.
    unsafe {
        asm!(
            "lea rax, [rip]",
            "mov rcx, rsp",
            "mov rdx, rbp",
            out("rax") ip,
            out("rcx") sp,
            out("rdx") bp,
            options(nomem, preserves_flags),
        );
    }
    let mut rules = cache::Reader::default();
    // Pushing each address would take as long as finding it.
    let mut found = [0; MAX_DEPTH];
    let mut depth = 0;
    while depth < MAX_DEPTH {
        let rule = rules.get(ip, sp);
        let top = match rule.base() {
            Base::StackPointer => sp.wrapping_add(rule.frame_size()),
            Base::FramePointer => bp.wrapping_add(rule.frame_size()),
            Base::Outermost => break,
            Base::Unknown => return None,
        };
        // Callers lie above, unless the program has switched stacks.
        if top <= sp {
            return None;
        }
        // SAFETY: the frame is live, as it is ours or a caller's. Its unwind table, which panics and
        // exceptions trust too, says that it ends at `top` with a return address, and where in it
        // `rbp` was saved. The cache holds no rule for code that has since been unloaded.
        unsafe {
            ip = word_at(top - 8);
            if let Some(offset) = rule.saved_frame_pointer() {
                bp = word_at(top - offset);
            }
        }
        if ip == 0 {
            break;
        }
        sp = top;
        found[depth] = ip;
        depth += 1;
    }
    addresses.extend_from_slice(&found[..depth]);
    Some(())
}

/// # Safety
/// `address` must be that of eight bytes in a live frame of this thread.
#[inline]
unsafe fn word_at(address: usize) -> usize {
    // SAFETY: the caller's duty.
    unsafe { std::ptr::with_exposed_provenance::<usize>(address).read_unaligned() }
}
