//! Mock of the CUDA driver API: contexts, memory, streams and events.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};

use crate::read_env_setting;

const INVALID_VALUE: c_int = 1;
const NO_DEVICE: c_int = 100;
const INVALID_CONTEXT: c_int = 201;
const NOT_READY: c_int = 600;

/// A device address is a host address with `ordinal + 1` in the bits from this shift up, so that
/// dereferencing it on the host faults.
const GPU_SHIFT: u32 = 56;

/// The length in bytes of each device or pinned allocation, keyed by address.
static ALLOCATIONS: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());

const PER_THREAD_HANDLE: usize = 2;

/// Streams keyed by handle. A GPU's legacy default stream is keyed by that GPU's context, and a thread's default
/// stream by the sum of that and `THREAD_KEY`.
static STREAMS: Mutex<BTreeMap<usize, Stream>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The current GPU's ordinal plus one, or 0 if this thread has no context.
    static CURRENT_CONTEXT: Cell<usize> = const { Cell::new(0) };
    static THREAD_KEY: usize = fastrand::usize(1 << 20..1 << 60);
}

pub fn get_current_gpu() -> Option<usize> {
    CURRENT_CONTEXT.get().checked_sub(1)
}

pub fn set_current_gpu(gpu: usize) {
    CURRENT_CONTEXT.set(gpu + 1);
}

pub fn get_address_gpu(address: u64) -> Option<usize> {
    ((address >> GPU_SHIFT) as usize).checked_sub(1)
}

fn is_allocated(address: u64, len: usize) -> bool {
    let allocations = ALLOCATIONS.lock().unwrap();
    allocations
        .range(..=address)
        .next_back()
        .is_some_and(|(start, size)| address + len as u64 <= start + *size as u64)
}

/// Returns the `len` bytes at `address`. Panics if they are device memory outside a live allocation.
pub unsafe fn get_memory_slice<'a>(address: u64, len: usize) -> &'a mut [u8] {
    assert!(
        get_address_gpu(address).is_none() || is_allocated(address, len),
        "{len} bytes at {address:#x} are out of bounds, or freed"
    );
    std::slice::from_raw_parts_mut((address & ((1 << GPU_SHIFT) - 1)) as *mut u8, len)
}

#[derive(Clone, Copy, PartialEq)]
enum StreamKind {
    Legacy,
    PerThread,
    NonBlocking,
}

#[derive(Clone)]
pub struct Stream {
    jobs: Sender<Box<dyn FnOnce() + Send>>,
    gpu: Option<usize>,
    kind: StreamKind,
}

impl Stream {
    fn new(kind: StreamKind) -> Self {
        let (sender, job_receiver) = channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(move || {
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                job_receiver.iter().for_each(|job| job())
            }))
            .is_err()
            {
                std::process::abort();
            }
        });
        Self { jobs: sender, gpu: get_current_gpu(), kind }
    }

    /// Returns the stream for `handle`. Handles 0 and 1 denote the current GPU's legacy default stream, and
    /// 2 the calling thread's default stream.
    pub fn from_handle(handle: usize) -> Self {
        let mut streams = STREAMS.lock().unwrap();
        assert!(
            handle > 2 || get_current_gpu().is_some(),
            "the default stream is used without a current context"
        );
        let (key, kind) = match handle {
            0 | 1 => (CURRENT_CONTEXT.get(), StreamKind::Legacy),
            PER_THREAD_HANDLE => (THREAD_KEY.with(|key| key + CURRENT_CONTEXT.get()), StreamKind::PerThread),
            _ => return streams[&handle].clone(),
        };
        streams.entry(key).or_insert_with(|| Self::new(kind)).clone()
    }

    /// A job on the legacy stream follows the earlier jobs of all per-thread streams, and the reverse.
    pub fn enqueue_job(&self, job: impl FnOnce() + Send + 'static) {
        use StreamKind::{Legacy, PerThread};
        let streams = STREAMS.lock().unwrap();
        let is_dependency = |other: &&Self| {
            other.gpu == self.gpu
                && matches!((self.kind, other.kind), (Legacy, PerThread) | (PerThread, Legacy))
        };
        let record_marker = |other: &Self| {
            let (marker, set_marker) = create_marker();
            other.jobs.send(Box::new(set_marker)).unwrap();
            marker
        };
        let markers: Vec<_> = streams.values().filter(is_dependency).map(record_marker).collect();
        let run_job = move || {
            markers.iter().for_each(|marker| *marker.wait());
            job();
        };
        self.jobs.send(Box::new(run_job)).unwrap();
    }

    fn record_marker(&self) -> Arc<OnceLock<()>> {
        let (marker, set_marker) = create_marker();
        self.enqueue_job(set_marker);
        marker
    }
}

/// Returns a marker, and the job that sets it.
fn create_marker() -> (Arc<OnceLock<()>>, impl FnOnce() + Send) {
    let marker = Arc::<OnceLock<()>>::default();
    (marker.clone(), move || _ = marker.set(()))
}

/// Waits for all streams of `gpu`. Streams of other GPUs are not synchronized.
fn synchronize_device(gpu: Option<usize>) {
    let streams: Vec<_> =
        STREAMS.lock().unwrap().values().filter(|candidate| candidate.gpu == gpu).cloned().collect();
    streams.iter().for_each(|stream| *stream.record_marker().wait());
}

type Event = Mutex<Option<Arc<OnceLock<()>>>>;

/// Defines C functions that return 0 unless their body returns an error code. Those marked `#[context]`
/// return `INVALID_CONTEXT` if the thread has no current context.
macro_rules! define_driver_functions {
    ($($(#[$requirement:ident])? fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            $(if stringify!($requirement) == "context" && get_current_gpu().is_none() {
                return INVALID_CONTEXT;
            })?
            $body
            0
        }
    )*};
}

define_driver_functions! {
    fn cuInit(_: c_uint) { if read_env_setting("MOCK_GPUS", 8) == 0 { return NO_DEVICE; } }
    fn cuDeviceGetCount(count: *mut c_int) { *count = read_env_setting("MOCK_GPUS", 8); }
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) {
        if ordinal >= read_env_setting("MOCK_GPUS", 8) { return INVALID_VALUE; }
        *device = ordinal;
    }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int) { *uuid = [device as u8; 16]; }
    fn cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int) { cuDeviceGetUuid_v2(uuid, device); }
    // Attribute 75 is the major compute capability. All others, including memory pool support, are 0.
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, _: c_int) {
        *value = if attribute == 75 { read_env_setting("MOCK_COMPUTE_MAJOR", 9) } else { 0 };
    }
    fn cuGetErrorName(_: c_int, name: *mut *const c_char) { *name = c"CUDA_ERROR".as_ptr(); }
    fn cuGetErrorString(_: c_int, text: *mut *const c_char) { *text = c"the mock rejected the call".as_ptr(); }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int) { *context = device as usize + 1; }
    fn cuDevicePrimaryCtxRelease_v2(_: c_int) {}
    fn cuCtxGetCurrent(context: *mut usize) { *context = CURRENT_CONTEXT.get(); }
    fn cuCtxSetCurrent(context: usize) { CURRENT_CONTEXT.set(context); }
    #[context] fn cuCtxSynchronize() { synchronize_device(get_current_gpu()); }

    #[context] fn cuMemAlloc_v2(address: *mut u64, len: usize) { *address = allocate_memory(len, CURRENT_CONTEXT.get()); }
    #[context] fn cuMemHostAlloc(address: *mut u64, len: usize, _: c_uint) { *address = allocate_memory(len, 0); }
    #[context] fn cuMemFreeHost(address: u64) { cuMemFree_v2(address); }
    #[context] fn cuMemAllocAsync(address: *mut u64, len: usize, _: usize) { *address = allocate_memory(len, CURRENT_CONTEXT.get()); }
    #[context] fn cuMemFreeAsync(address: u64, stream: usize) {
        Stream::from_handle(stream).enqueue_job(move || {
            let len = ALLOCATIONS.lock().unwrap().remove(&address).unwrap();
            drop(Box::from_raw(get_memory_slice(address & ((1 << GPU_SHIFT) - 1), len)));
        });
    }
    fn cuMemFree_v2(address: u64) {
        synchronize_device(get_address_gpu(address).or(get_current_gpu()));
        let Some(len) = ALLOCATIONS.lock().unwrap().remove(&address) else { return INVALID_VALUE };
        drop(Box::from_raw(get_memory_slice(address & ((1 << GPU_SHIFT) - 1), len)));
    }
    // Assumes the attribute is the device ordinal, which is the only one that callers query.
    fn cuPointerGetAttribute(ordinal: *mut c_int, _: c_int, address: u64) {
        let Some(gpu) = get_address_gpu(address).filter(|_| is_allocated(address, 1)) else { return INVALID_VALUE };
        *ordinal = gpu as c_int;
    }
    #[context] fn cuMemcpyAsync(destination: u64, source: u64, len: usize, stream: usize) {
        let stream = Stream::from_handle(stream);
        stream.enqueue_job(move || std::ptr::copy(get_memory_slice(source, len).as_ptr(), get_memory_slice(destination, len).as_mut_ptr(), len));
        // Pageable memory is copied before the call returns.
        if !is_allocated(destination, len) || !is_allocated(source, len) { stream.record_marker().wait(); }
    }
    fn cuMemcpyHtoDAsync_v2(destination: u64, source: u64, len: usize, stream: usize) { assert_eq!(cuMemcpyAsync(destination, source, len, stream), 0); }
    fn cuMemcpyDtoHAsync_v2(destination: u64, source: u64, len: usize, stream: usize) { assert_eq!(cuMemcpyAsync(destination, source, len, stream), 0); }
    fn cuMemcpyDtoDAsync_v2(destination: u64, source: u64, len: usize, stream: usize) { assert_eq!(cuMemcpyAsync(destination, source, len, stream), 0); }
    #[context] fn cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: usize) { Stream::from_handle(stream).enqueue_job(move || get_memory_slice(address, len).fill(byte)); }

    #[context] fn cuStreamCreate(handle: *mut usize, _: c_uint) {
        *handle = fastrand::usize(1 << 20..1 << 60);
        STREAMS.lock().unwrap().insert(*handle, Stream::new(StreamKind::NonBlocking));
    }
    fn cuStreamDestroy_v2(handle: usize) { STREAMS.lock().unwrap().remove(&handle); }
    fn cuStreamSynchronize(stream: usize) { Stream::from_handle(stream).record_marker().wait(); }
    fn cuLaunchHostFunc(stream: usize, function: unsafe extern "C" fn(*mut c_void), argument: usize) {
        Stream::from_handle(stream).enqueue_job(move || function(argument as _));
    }

    #[context] fn cuEventCreate(event: *mut *mut Event, _: c_uint) { *event = Box::into_raw(Box::default()); }
    fn cuEventDestroy_v2(event: *mut Event) { drop(Box::from_raw(event)); }
    fn cuEventRecord(event: &Event, stream: usize) { *event.lock().unwrap() = Some(Stream::from_handle(stream).record_marker()); }
    fn cuEventQuery(event: &Event) { if event.lock().unwrap().as_ref().is_some_and(|marker| marker.get().is_none()) { return NOT_READY; } }
    fn cuEventSynchronize(event: &Event) { let marker = event.lock().unwrap().clone(); marker.iter().for_each(|marker| *marker.wait()); }
    fn cuStreamWaitEvent(stream: usize, event: &Event, _: c_uint) {
        let marker = event.lock().unwrap().clone();
        Stream::from_handle(stream).enqueue_job(move || marker.iter().for_each(|marker| *marker.wait()));
    }
}

/// Allocates `len` bytes filled with 0xcd, to expose reads of uninitialized memory.
fn allocate_memory(len: usize, context: usize) -> u64 {
    let len = len.max(1);
    let address =
        Box::into_raw(vec![0xcd_u8; len].into_boxed_slice()).addr() as u64 | (context as u64) << GPU_SHIFT;
    ALLOCATIONS.lock().unwrap().insert(address, len);
    address
}
