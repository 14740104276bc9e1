//! Physical memory: making it, mapping it, and saying who else may reach it.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUdevice, CUmemAllocationProp, CUmemLocation};
use smallvec::SmallVec;

use super::calls;
use super::memory::has;
use crate::device::memory::len_of;
use crate::device::{DeviceErrorKind, DeviceResult};
use crate::sync::atomic::{AtomicBool, Ordering};

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
const AS_FILE: u32 = 1;

/// What a GPU offers to do with its pages. Pages can do only what was asked for as they were made, and a
/// library that fails to export some may never let go of them. So we ask for all of it, which costs little.
pub(super) struct Shareability {
    as_file: bool,
    by_rdma: bool,
    /// The driver has refused what it offers, as it may in a virtual machine.
    is_refused: AtomicBool,
}

impl Shareability {
    pub(super) fn of(device: CUdevice) -> Self {
        use sys::CUdevice_attribute::*;
        Self {
            as_file: has(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
            by_rdma: has(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            is_refused: AtomicBool::new(false),
        }
    }
}

/// A `CUmemGenericAllocationHandle`. The pages last for as long as they have a handle, a mapping or a file.
pub(super) struct Pages(u64);

impl Pages {
    pub(super) fn create(
        shareability: &Shareability,
        device: CUdevice,
        len: usize,
    ) -> DeviceResult<Self> {
        let plain = properties(device);
        if shareability.is_refused.load(Ordering::Relaxed) {
            return Self::create_with(&plain, len);
        }
        let mut shareable = plain;
        if shareability.as_file {
            // SAFETY: the field is a number with this value in every toolkit, though cudarc's type for it varies.
            unsafe { (&raw mut shareable.requestedHandleTypes).cast::<u32>().write(AS_FILE) };
        }
        shareable.allocFlags.gpuDirectRDMACapable = shareability.by_rdma.into();
        match Self::create_with(&shareable, len) {
            Err(error) if error.kind() != DeviceErrorKind::OutOfMemory => {
                let pages = Self::create_with(&plain, len)?;
                tracing::warn!(%error, "this GPU's memory cannot be shared with other processes or used for RDMA");
                shareability.is_refused.store(true, Ordering::Relaxed);
                Ok(pages)
            }
            created => created,
        }
    }

    fn create_with(properties: &CUmemAllocationProp, len: usize) -> DeviceResult<Self> {
        let mut handle = 0;
        // SAFETY: all that is pointed to outlives the call.
        unsafe { driver!(cuMemCreate(&mut handle, len, properties, 0)) }.map(|()| Self(handle))
    }

    /// The pages of the mapping at `address`.
    pub(super) fn behind(address: u64) -> DeviceResult<Self> {
        let mut handle = 0;
        // SAFETY: `handle` outlives the call.
        unsafe { driver!(cuMemRetainAllocationHandle(&mut handle, address)) }.map(|()| Self(handle))
    }

    pub(super) fn export(&self) -> DeviceResult<OwnedFd> {
        let mut file = -1;
        // SAFETY: the handle is live and `file` outlives the call, which opens a file that is ours alone.
        unsafe {
            driver!(cuMemExportToShareableHandle(&mut file, self.0, AS_FILE, 0))?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    pub(super) fn import(file: BorrowedFd<'_>) -> DeviceResult<Self> {
        let (mut handle, number) = (0, file.as_raw_fd() as usize);
        // SAFETY: `handle` outlives the call, and the driver does not keep the file.
        unsafe { driver!(cuMemImportFromShareableHandle(&mut handle, number, AS_FILE)) }
            .map(|()| Self(handle))
    }

    /// Maps the pages at `span` for work on `devices`. That leaves `cuMemUnmap` to free them.
    pub(super) fn map(self, span: Range<u64>, devices: &[CUdevice]) -> DeviceResult<()> {
        // SAFETY: the handle is live, and the rest are device addresses.
        unsafe { driver!(cuMemMap(span.start, len_of(&span), 0, self.0, 0)) }?;
        // SAFETY: takes only device addresses.
        let unmap = || _ = unsafe { calls::cuMemUnmap(span.start, len_of(&span)) };
        open_to(&span, devices).inspect_err(|_| unmap())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        _ = unsafe { calls::cuMemRelease(self.0) };
    }
}

/// Lets work on `devices` read and write a whole mapping. Other devices keep the access that they have.
pub(super) fn open_to(span: &Range<u64>, devices: &[CUdevice]) -> DeviceResult<()> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let describe = |&device| sys::CUmemAccessDesc { location: location(device), flags };
    let access: SmallVec<[_; 8]> = devices.iter().map(describe).collect();
    // SAFETY: `access` outlives the call.
    unsafe { driver!(cuMemSetAccess(span.start, len_of(span), access.as_ptr(), access.len())) }
}

fn location(device: CUdevice) -> CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: the struct is a kind and then a device in every toolkit, though from 13.2 the second
    // field is a union, and so has another name.
    unsafe { std::mem::transmute([kind, device]) }
}

/// Those of pages that cannot be shared.
pub(super) fn properties(device: CUdevice) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        // SAFETY: zero is valid for every field, and is the default for the others.
        ..unsafe { std::mem::zeroed() }
    }
}
