//! Mock of NCCL's communicators and calls.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_uint};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, RwLock};

use crate::driver::{self, Stream, get_memory_slice};
use crate::mesh::{self, SocketMesh};
use crate::{arithmetic, read_env_setting};

const SYSTEM_ERROR: c_int = 2;
const INVALID_ARGUMENT: c_int = 4;
const INVALID_USAGE: c_int = 5;
const IN_PROGRESS: c_int = 7;

static LAST_ERROR: Mutex<&std::ffi::CStr> = Mutex::new(c"");

thread_local! {
    /// The nesting depth of `ncclGroupStart`, and the calls made since the outermost one.
    static GROUP_STATE: RefCell<(u32, Vec<(&'static Comm, Call)>)> = const { RefCell::new((0, Vec::new())) };
}

fn record_error(status: c_int, message: impl ToString) -> c_int {
    *LAST_ERROR.lock().unwrap() = Box::leak(CString::new(message.to_string()).unwrap().into_boxed_c_str());
    status
}

/// Returns an error status if `MOCK_NCCL_FAULT` is `fault`.
fn inject_fault(fault: &str) -> Option<c_int> {
    let is_selected = std::env::var("MOCK_NCCL_FAULT").is_ok_and(|selected| selected == fault);
    is_selected.then(|| record_error(SYSTEM_ERROR, format!("injected {fault} fault")))
}

/// A communicator. It is never freed, so that use after abort can be detected.
pub struct Comm {
    rank: usize,
    world_size: usize,
    gpu: usize,
    mesh: OnceLock<Result<SocketMesh, String>>,
    /// The calls that are in progress, and the number of times they have been polled.
    pending_calls: Mutex<(Vec<Call>, u32)>,
    is_aborted: AtomicBool,
    /// The status of a failure in the background, which only `ncclCommGetAsyncError` reports.
    async_status: OnceLock<c_int>,
    /// Read-locked by each simulated kernel while it may access its buffers.
    kernel_lock: RwLock<()>,
}

/// A call, modelled as sends followed by receives whose data is either reduced or concatenated.
struct Call {
    stream_handle: usize,
    channel: usize,
    sends: Vec<(usize, u64)>,
    source_ranks: Vec<usize>,
    block_bytes: usize,
    output_address: u64,
    reduction: Option<(c_int, c_int)>,
}

impl Comm {
    fn launch_calls(&'static self, calls: Vec<Call>) {
        let Some(handle) = calls.first().map(|call| call.stream_handle) else { return };
        // A non-blocking communicator launches from a new thread, so that thread resolves the handle.
        let resolve_handle = move || {
            driver::set_current_gpu(self.gpu);
            Stream::from_handle(handle)
        };
        let stream = std::thread::spawn(resolve_handle).join().unwrap();
        stream.enqueue_job(move || {
            let (_kernel_guard, Some(Ok(mesh))) = (self.kernel_lock.read().unwrap(), self.mesh.get()) else {
                return;
            };
            if let Some(status) = inject_fault("kernel") {
                return self.async_status.set(status).unwrap_or(());
            }
            for call in calls.iter().take_while(|_| !self.is_aborted.load(Relaxed)) {
                // SAFETY: `get_memory_slice` checks `source_address` against the live allocations.
                call.sends.iter().for_each(|&(peer_rank, source_address)| {
                    mesh.send_bytes(call.channel, peer_rank, unsafe {
                        get_memory_slice(source_address, call.block_bytes)
                    })
                });
            }
            for call in calls.iter().filter(|call| !call.source_ranks.is_empty()) {
                let receive_block = |&peer_rank: &usize| {
                    mesh.receive_bytes(call.channel, peer_rank, call.block_bytes, &self.is_aborted)
                };
                let Some(blocks) = call.source_ranks.iter().map(receive_block).collect::<Option<Vec<_>>>()
                else {
                    return;
                };
                let result = call.reduction.map_or_else(
                    || blocks.concat(),
                    |(dtype, op)| arithmetic::reduce_buffers(dtype, op, &blocks),
                );
                // SAFETY: `get_memory_slice` checks `output_address` against the live allocations.
                unsafe { get_memory_slice(call.output_address, result.len()) }.copy_from_slice(&result);
            }
        });
    }

    fn lock_pending_calls(&self) -> std::sync::MutexGuard<'_, (Vec<Call>, u32)> {
        assert!(!self.is_aborted.load(Relaxed), "a communicator is used after its abort");
        self.pending_calls.try_lock().expect("two threads use one communicator concurrently")
    }
}

#[repr(C)]
pub struct UniqueId([u64; 16]);

#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    optional_fields: [c_int; 3],
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> c_int {
    *version = read_env_setting("MOCK_NCCL_VERSION", 22803);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(_: c_int) -> *const c_char {
    c"the mock rejected the call".as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_: usize) -> *const c_char {
    LAST_ERROR.lock().unwrap().as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetUniqueId(id: *mut UniqueId) -> c_int {
    id.write_unaligned(UniqueId([mesh::create_unique_id(); 16]));
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankConfig(
    comm_out: *mut &'static Comm,
    world_size: c_int,
    id: UniqueId,
    rank: c_int,
    config: &Config,
) -> c_int {
    let is_valid = config.size >= 48
        && config.magic == 0xcafe_beef
        && config.version >= 21400
        && config.optional_fields == [c_int::MIN; 3];
    let Some(gpu) =
        driver::get_current_gpu().filter(|_| is_valid && config.blocking == 0 && id.0 == [id.0[0]; 16])
    else {
        return record_error(
            INVALID_ARGUMENT,
            "expected a valid non-blocking `config`, a valid `id` and a current GPU",
        );
    };
    let (rank, world_size) = (rank as usize, world_size as usize);
    let comm = Comm {
        rank,
        world_size,
        gpu,
        mesh: OnceLock::new(),
        pending_calls: Mutex::default(),
        is_aborted: false.into(),
        async_status: OnceLock::new(),
        kernel_lock: RwLock::default(),
    };
    let comm: &'static Comm = Box::leak(Box::new(comm));
    std::thread::spawn(move || {
        drop(comm.mesh.set(
            SocketMesh::connect_peers(id.0[0], world_size, rank, gpu).map_err(|error| error.to_string()),
        ))
    });
    *comm_out = comm;
    IN_PROGRESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommGetAsyncError(comm: &'static Comm, status: *mut c_int) -> c_int {
    let (calls, poll_count) = &mut *comm.lock_pending_calls();
    *poll_count += 1;
    *status = match comm.mesh.get() {
        None => IN_PROGRESS,
        Some(Err(message)) => record_error(INVALID_USAGE, message),
        Some(Ok(_)) if let Some(&status) = comm.async_status.get() => status,
        Some(Ok(_)) if !calls.is_empty() && *poll_count < 3 => IN_PROGRESS,
        Some(Ok(_)) => {
            comm.launch_calls(std::mem::take(calls));
            0
        }
    };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommFinalize(comm: &Comm) -> c_int {
    drop(comm.lock_pending_calls());
    if let Some(status) = inject_fault("finalize") {
        comm.async_status.get_or_init(|| status);
    }
    // The socket writer threads may still be sending.
    std::thread::sleep(std::time::Duration::from_millis(20));
    IN_PROGRESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(comm: &Comm) -> c_int {
    drop(comm.lock_pending_calls());
    comm.is_aborted.store(true, Relaxed);
    drop(comm.kernel_lock.write());
    inject_fault("abort").unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> c_int {
    GROUP_STATE.with_borrow_mut(|(depth, _)| *depth += 1);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> c_int {
    let calls = GROUP_STATE.with_borrow_mut(|(depth, calls)| {
        *depth -= 1;
        if *depth == 0 { std::mem::take(calls) } else { Vec::new() }
    });
    let Some(&(comm, _)) = calls.first() else { return 0 };
    let mut pending = comm.lock_pending_calls();
    if !pending.0.is_empty() || comm.mesh.get().is_none() {
        return record_error(INVALID_USAGE, "a call is made while the communicator is in progress");
    }
    *pending = (calls.into_iter().map(|(_, call)| call).collect(), 0);
    IN_PROGRESS
}

/// Determines which block of the input is sent to each rank, and from which ranks data is received.
enum TransferPattern {
    ToAll { root: Option<usize> },
    ToRoot(usize),
    Scatter,
    Send(usize),
    Receive(usize),
}

fn enqueue_call(
    comm: &'static Comm,
    pattern: TransferPattern,
    [input, output]: [u64; 2],
    count: usize,
    dtype: c_int,
    op: Option<c_int>,
    stream: usize,
) -> c_int {
    let is_fp8_unsupported = dtype >= 10 && op.is_some() && read_env_setting("MOCK_COMPUTE_MAJOR", 9) < 9;
    let is_on_device = |address| address == 0 || driver::get_address_gpu(address) == Some(comm.gpu);
    let is_valid = !is_fp8_unsupported
        && op.is_none_or(|op| op <= arithmetic::AVERAGE)
        && is_on_device(input)
        && is_on_device(output);
    let Some(block_bytes) = arithmetic::get_dtype_size(dtype).filter(|_| is_valid).map(|size| size * count)
    else {
        return record_error(
            INVALID_ARGUMENT,
            format!("unsupported dtype {dtype} or op {op:?}, or a buffer that is not on GPU {}", comm.gpu),
        );
    };
    let (iter_ranks, rank) = (|| 0..comm.world_size, comm.rank);
    let (channel, sends, source_ranks): (_, Vec<_>, Vec<_>) = match pattern {
        TransferPattern::ToAll { root: None } => {
            (0, iter_ranks().map(|peer_rank| (peer_rank, input)).collect(), iter_ranks().collect())
        }
        TransferPattern::ToAll { root: Some(root) } => (
            0,
            iter_ranks().filter(|_| root == rank).map(|peer_rank| (peer_rank, input)).collect(),
            vec![root],
        ),
        TransferPattern::ToRoot(root) => {
            (0, vec![(root, input)], iter_ranks().filter(|_| root == rank).collect())
        }
        TransferPattern::Scatter => (
            0,
            iter_ranks().map(|peer_rank| (peer_rank, input + (peer_rank * block_bytes) as u64)).collect(),
            iter_ranks().collect(),
        ),
        TransferPattern::Send(peer_rank) => (1, vec![(peer_rank, input)], vec![]),
        TransferPattern::Receive(peer_rank) => (1, vec![], vec![peer_rank]),
    };
    ncclGroupStart();
    // A call with a count of 0 is skipped, and does not synchronize the ranks.
    if block_bytes > 0 {
        let call = Call {
            stream_handle: stream,
            channel,
            sends,
            source_ranks,
            block_bytes,
            output_address: output,
            reduction: op.map(|op| (dtype, op)),
        };
        GROUP_STATE.with_borrow_mut(|(_, calls)| calls.push((comm, call)));
    }
    ncclGroupEnd()
}

macro_rules! define_nccl_calls {
    ($($name:ident($($argument:ident: $type:ty),*) => ($pattern:expr, $buffers:expr, $count:ident, $dtype:ident, $op:expr);)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: $type,)* comm: &'static Comm, stream: usize) -> c_int {
            enqueue_call(comm, $pattern, $buffers, $count, $dtype, $op, stream)
        }
    )*};
}

define_nccl_calls! {
    ncclAllReduce(input: u64, output: u64, count: usize, dtype: c_int, op: c_int) => (TransferPattern::ToAll { root: None }, [input, output], count, dtype, Some(op));
    ncclReduce(input: u64, output: u64, count: usize, dtype: c_int, op: c_int, root: c_int) => (TransferPattern::ToRoot(root as usize), [input, output], count, dtype, Some(op));
    ncclReduceScatter(input: u64, output: u64, count: usize, dtype: c_int, op: c_int) => (TransferPattern::Scatter, [input, output], count, dtype, Some(op));
    ncclBroadcast(input: u64, output: u64, count: usize, dtype: c_int, root: c_int) => (TransferPattern::ToAll { root: Some(root as usize) }, [input, output], count, dtype, None);
    ncclAllGather(input: u64, output: u64, count: usize, dtype: c_int) => (TransferPattern::ToAll { root: None }, [input, output], count, dtype, None);
    ncclSend(input: u64, count: usize, dtype: c_int, peer: c_int) => (TransferPattern::Send(peer as usize), [input, 0], count, dtype, None);
    ncclRecv(output: u64, count: usize, dtype: c_int, peer: c_int) => (TransferPattern::Receive(peer as usize), [0, output], count, dtype, None);
}
