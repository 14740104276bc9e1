//! Reserving addresses, and asking the driver what lies behind one.

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute};

use super::calls;
use super::code::Code;
use super::pages::properties;
use crate::device::memory::preferred_address;
use crate::device::{DeviceResult, PAGE, Residence};

/// Whether `device` can back addresses a [`PAGE`] at a time.
pub(super) fn is_supported(device: CUdevice) -> bool {
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as u32;
    let mut granularity = 0;
    // SAFETY: all that is pointed to outlives the call.
    let asked = unsafe {
        driver!(cuMemGetAllocationGranularity(&mut granularity, &properties(device), minimum))
    };
    has(device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
        && asked.is_ok()
        && PAGE.is_multiple_of(granularity as u64)
}

/// A driver that does not know `attribute` does not have it.
pub(super) fn has(device: CUdevice, attribute: CUdevice_attribute) -> bool {
    let mut value = 0;
    // SAFETY: `value` outlives the call.
    let asked = unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute as u32, device)) };
    asked.is_ok() && value != 0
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
