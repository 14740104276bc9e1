//! Boiling one frame's DWARF down to two offsets.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, RegisterRule, UnwindContext,
    UnwindSection, UnwindTableRow, X86_64,
};

use super::objects::{self, Object};

/// How to get from a frame to its caller's, packed so that it fits one atomic with its key.
///
/// ```text
/// bits 0-1    the base            bits 3-9     the depth of the saved rbp in words, or 0
/// bit 2       may be unloaded     bits 10-27   the frame's size in words
/// ```
#[derive(Clone, Copy)]
pub(super) struct Rule(pub u32);

/// What the top of a frame is measured from.
#[derive(Clone, Copy)]
pub(super) enum Base {
    /// Something that takes a general unwinder, as in a signal frame or generated code.
    Unknown,
    StackPointer,
    FramePointer,
    /// Nothing: the frame has no caller.
    Outermost,
}

impl Rule {
    pub(super) const BITS: u32 = 28;
    pub(super) const UNKNOWN: Self = Self(Base::Unknown as u32);
    const MAY_BE_UNLOADED: u32 = 1 << 2;

    /// Reads the rule for the frame that `address` returns into.
    #[cold]
    pub(super) fn find(address: usize) -> Self {
        // The call may have been its function's last instruction.
        let call = address - 1;
        let found = objects::with_object_at(call, |object| {
            (Self::read(object, call as u64).unwrap_or(Self::UNKNOWN), object.is_permanent())
        });
        let (rule, is_permanent) = found.unwrap_or((Self::UNKNOWN, false));
        if is_permanent { rule } else { Self(rule.0 | Self::MAY_BE_UNLOADED) }
    }

    fn read(object: &Object<'_>, call: u64) -> Option<Self> {
        let index = object.unwind_index()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.as_ptr() as u64);
        let index = EhFrameHdr::new(index, NativeEndian).parse(&bases, 8).ok()?;
        let start = index.eh_frame_ptr().direct().ok()?;
        let frames = EhFrame::new(object.constants_from(start as usize)?, NativeEndian);
        let bases = bases.set_eh_frame(start);
        let function =
            index.table()?.fde_for_address(&frames, &bases, call, EhFrame::cie_from_offset).ok()?;
        if function.is_signal_trampoline() {
            return None;
        }
        let mut context = UnwindContext::new();
        Self::pack(function.unwind_info_for_address(&frames, &bases, &mut context, call).ok()?)
    }

    fn pack(row: &UnwindTableRow<usize>) -> Option<Self> {
        let words = |bytes: i64, bits: u32| {
            (bytes % 8 == 0 && (1..1 << bits).contains(&(bytes / 8))).then_some(bytes as u32 / 8)
        };
        match (row.register(X86_64::RA), row.register(X86_64::RSP)) {
            (RegisterRule::Undefined, _) => return Some(Self(Base::Outermost as u32)),
            (RegisterRule::Offset(-8), RegisterRule::Undefined) => {}
            _ => return None,
        }
        let (base, size) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => {
                (Base::StackPointer, offset)
            }
            CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => {
                (Base::FramePointer, offset)
            }
            _ => return None,
        };
        let saved = match row.register(X86_64::RBP) {
            RegisterRule::Undefined | RegisterRule::SameValue => 0,
            RegisterRule::Offset(offset) => words(offset.checked_neg()?, 7)?,
            _ => return None,
        };
        Some(Self(base as u32 | saved << 3 | words(size, 18)? << 10))
    }

    #[inline]
    pub(super) fn base(self) -> Base {
        match self.0 & 3 {
            0 => Base::Unknown,
            1 => Base::StackPointer,
            2 => Base::FramePointer,
            _ => Base::Outermost,
        }
    }

    /// Whether other code could one day have the same address.
    #[inline]
    pub(super) fn may_be_unloaded(self) -> bool {
        self.0 & Self::MAY_BE_UNLOADED != 0
    }

    /// How many bytes below the top of the frame the caller's `rbp` is, if it was saved.
    #[inline]
    pub(super) fn saved_frame_pointer(self) -> Option<usize> {
        Some((self.0 >> 3 & 0x7f) as usize * 8).filter(|&depth| depth != 0)
    }

    /// The bytes from the base to the top of the frame.
    #[inline]
    pub(super) fn frame_size(self) -> usize {
        (self.0 >> 10) as usize * 8
    }
}
