//! The driver's virtual memory management.

use std::ops::Range;

use cudarc::driver::sys::{self, CUdevice, CUmemAllocationProp, CUmemLocation};

use super::calls;
use super::code::Code;
use crate::device::memory::preferred_address;
use crate::device::{DeviceResult, PAGE, Residence};

pub(super) fn len(span: &Range<u64>) -> usize {
    (span.end - span.start) as usize
}

/// Whether `device` can back addresses a [`PAGE`] at a time.
pub(super) fn is_supported(device: CUdevice) -> bool {
    let attribute =
        sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let (mut supported, mut granularity) = (0, 0);
    // SAFETY: all that is pointed to outlives the calls.
    let asked = unsafe {
        driver!(cuDeviceGetAttribute(&mut supported, attribute as u32, device)).and_then(|()| {
            driver!(cuMemGetAllocationGranularity(
                &mut granularity,
                &properties(device),
                minimum as u32
            ))
        })
    };
    asked.is_ok() && supported != 0 && PAGE.is_multiple_of(granularity as u64)
}

pub(super) fn reserve(len: u64) -> DeviceResult<u64> {
    let hint = preferred_address(len);
    let mut start = 0;
    // SAFETY: `start` outlives the call, and the driver passes over a hint that is taken.
    unsafe { driver!(cuMemAddressReserve(&mut start, len as _, PAGE as _, hint, 0)) }?;
    Ok(start)
}

pub(super) fn residence(address: u64) -> DeviceResult<Residence> {
    let mut attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE as u32;
    let mut kind = 0u32;
    // SAFETY: all that is pointed to outlives the call, which gives 0 for an address that it does not know.
    unsafe {
        driver!(cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut kind).cast(), address))
    }?;
    Ok(match kind {
        0 => Residence::Unknown,
        _ if kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32 => Residence::PinnedHost,
        _ => Residence::Device,
    })
}

/// The address of the memory behind `handle`, if that is a texture object and is not on a CUDA array.
pub(super) fn behind_texture(handle: u64) -> Option<u64> {
    use sys::CUresourcetype::{CU_RESOURCE_TYPE_LINEAR, CU_RESOURCE_TYPE_PITCH2D};
    // A `CUDA_RESOURCE_DESC` begins with its type, and for both of these an address follows.
    let mut resource = [0u64; size_of::<sys::CUDA_RESOURCE_DESC>() / size_of::<u64>()];
    // SAFETY: `resource` outlives the call. A handle that names no texture is an invalid value.
    let code = unsafe { calls::cuTexObjectGetResourceDesc(resource.as_mut_ptr().cast(), handle) };
    let has_address = [CU_RESOURCE_TYPE_LINEAR, CU_RESOURCE_TYPE_PITCH2D]
        .into_iter()
        .any(|kind| resource[0] as u32 == kind as u32);
    (code == Code::SUCCESS && has_address).then_some(resource[1])
}

pub(super) fn map(device: CUdevice, span: Range<u64>) -> DeviceResult<()> {
    let (start, len) = (span.start, len(&span));
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location: location(device), flags };
    let mut pages = 0;
    // SAFETY: all that is pointed to outlives the calls. A mapping keeps its pages alive, so
    // releasing their handle at once leaves `cuMemUnmap` to free them.
    unsafe {
        driver!(cuMemCreate(&mut pages, len, &properties(device), 0))?;
        let mapped = driver!(cuMemMap(start, len, 0, pages, 0));
        _ = calls::cuMemRelease(pages);
        mapped?;
        driver!(cuMemSetAccess(start, len, &access, 1))
            .inspect_err(|_| _ = calls::cuMemUnmap(start, len))
    }
}

fn location(device: CUdevice) -> CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: the struct is a kind and then a device in every toolkit, though from 13.2 the second
    // field is a union, and so has another name.
    unsafe { std::mem::transmute([kind, device]) }
}

fn properties(device: CUdevice) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        // SAFETY: zero is valid for every field, and is the default for the others.
        ..unsafe { std::mem::zeroed() }
    }
}
