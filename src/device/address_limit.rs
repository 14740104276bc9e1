//! The limit that `ulimit -v` puts on a process's addresses. Those that a device reserves count too.

/// A limit on the process's addresses, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct AddressLimit {
    pub limit: u64,
    /// How many the process has not used.
    pub room: u64,
}

impl AddressLimit {
    /// `None` if there is no limit.
    pub(crate) fn now() -> Option<Self> {
        let mut limits = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limits` outlives the call.
        unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limits) };
        let limit = Some(limits.rlim_cur).filter(|&limit| limit != libc::RLIM_INFINITY)?;
        Some(Self { limit, room: limit.saturating_sub(used().unwrap_or(0)) })
    }
}

fn used() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:"))?;
    Some(size.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
