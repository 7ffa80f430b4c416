//! An NCCL communicator, and the mapping of calls to NCCL functions.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;
use ringleader_shared::call::{DType, Op, Operation};

use super::device::{self, Device};
use super::fallback::FallbackReason;
use super::library::{Comm, CommConfig, Library, SUCCESS, Status, UniqueId};
use crate::wait::{Progress, Waiter};
use ringleader_core::buffer::{Buffer, BufferMut};
use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};
use ringleader_core::schedule::Blocks;
use ringleader_core::stream::Stream;

/// `ncclUint8`. Calls that do not reduce transfer their data as bytes, regardless of dtype.
const NCCL_UINT8: c_int = 1;

const ABORTED: Error = Error::Closed("its NCCL communicator has been aborted");

struct Handle(Comm);

// SAFETY: NCCL allows any thread to use a communicator, and the `Nccl::comm` mutex serializes access.
unsafe impl Send for Handle {}

pub struct Nccl {
    library: &'static Library,
    pub device: Arc<Device>,
    /// `None` after the communicator has been aborted.
    comm: Mutex<Option<Handle>>,
    reduces_fp8: bool,
}

impl Nccl {
    pub fn init_communicator(
        library: &'static Library,
        device: Arc<Device>,
        id: &[u8],
        reduces_fp8: bool,
        waiter: &mut Waiter<'_>,
    ) -> Result<Self> {
        let id =
            UniqueId(id.try_into().map_err(|_| {
                Error::Gpu(format!("the NCCL unique ID has {} bytes, expected 128", id.len()))
            })?);
        let (mut comm, mut config, context) =
            (std::ptr::null_mut(), CommConfig::NON_BLOCKING, waiter.get_context());
        let status = device.run_in_context(|| {
            // SAFETY: `comm` and `config` are valid for writes, and `device` is current.
            Ok(unsafe {
                (library.init_rank)(
                    &mut comm,
                    context.get_size() as c_int,
                    id,
                    context.rank as c_int,
                    &mut config,
                )
            })
        })?;
        let nccl = Self {
            library,
            device,
            comm: Mutex::new((!comm.is_null()).then_some(Handle(comm))),
            reduces_fp8,
        };
        library.check_status(status)?;
        nccl.with_comm(|comm| nccl.wait_until_ready(comm, waiter))?;
        Ok(nccl)
    }

    /// Returns the reason why `call` must not run on NCCL, if there is one.
    #[inline]
    pub fn get_unsupported_reason(&self, call: &Call<'_>, is_reproducible: bool) -> Option<FallbackReason> {
        use FallbackReason::{IncorrectResult, Unsupported};
        let (op, dtype) = (call.op?, call.output.dtype());
        if self.get_nccl_codes(dtype, op).is_none() {
            Some(Unsupported(format!("NCCL cannot {op} {dtype} here")))
        } else if is_reproducible {
            Some(Unsupported("NCCL's reductions are not reproducible".into()))
        } else if dtype.is_float() && matches!(op, Op::Min | Op::Max) {
            Some(IncorrectResult("NCCL's minimum and maximum drop NaN"))
        } else if dtype == DType::F8E5M2 {
            Some(IncorrectResult("NCCL saturates f8e5m2 instead of overflowing to infinity"))
        } else {
            None
        }
    }

    /// Returns the `ncclDataType_t` and `ncclRedOp_t` values of `dtype` and `op`, if NCCL supports them.
    #[inline]
    fn get_nccl_codes(&self, dtype: DType, op: Op) -> Option<(c_int, c_int)> {
        use DType::*;
        let types = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2];
        let types = &types[..types.len() - if self.reduces_fp8 { 0 } else { 2 }];
        // Integer mean is excluded, because NCCL's sum can overflow before the division.
        let ops = &[Op::Sum, Op::Product, Op::Max, Op::Min, Op::Mean][..4 + usize::from(dtype.is_float())];
        Some((
            types.iter().position(|&candidate| candidate == dtype)? as c_int,
            ops.iter().position(|&candidate| candidate == op)? as c_int,
        ))
    }

    #[inline]
    pub fn with_comm<T>(&self, body: impl FnOnce(Comm) -> Result<T>) -> Result<T> {
        let comm = self.comm.lock();
        let comm = comm.as_ref().ok_or(ABORTED)?;
        self.device.run_in_context(|| body(comm.0))
    }

    /// Enqueues validated `calls` on their streams, as one NCCL group.
    #[inline]
    pub(crate) fn enqueue_calls(
        &self,
        comm: Comm,
        calls: &[Call<'_>],
        waiter: &mut Waiter<'_>,
    ) -> Result<()> {
        let (library, context) = (self.library, waiter.get_context());
        // SAFETY: validation checked the buffer lengths, and the constructors of GPU buffers require them to
        // remain valid until their streams have completed the calls.
        let has_finished = unsafe {
            library.check_status((library.group_start)())?;
            let result = calls
                .iter()
                .try_for_each(|call| self.enqueue_call(comm, call, context.rank, context.get_size()));
            let end_result = library.check_status((library.group_end)());
            result.and(end_result)?
        };
        if has_finished { Ok(()) } else { self.wait_until_ready(comm, waiter) }
    }

    /// Waits for NCCL's background thread to finish pending work, including the initial connection setup.
    fn wait_until_ready(&self, comm: Comm, waiter: &mut Waiter<'_>) -> Result<()> {
        waiter.poll_until(|| self.is_ready(comm).map(Progress::from_done))
    }

    fn is_ready(&self, comm: Comm) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the caller holds the lock on `comm`, and `status` is valid for writes.
        self.library.check_status(unsafe { (self.library.async_error)(comm, &mut status) })?;
        self.library.check_status(status)
    }

    /// Fails if NCCL has reported an error or has been aborted. Returns false, having learned nothing, if another
    /// thread is using the communicator.
    pub fn try_check_health(&self) -> Result<bool> {
        let Some(comm) = self.comm.try_lock() else { return Ok(false) };
        self.is_ready(comm.as_ref().ok_or(ABORTED)?.0).map(|_| true)
    }

    /// Rejects arguments that are valid on the other backends but not on NCCL.
    #[inline]
    pub fn check_call(&self, call: &Call<'_>) -> Result<()> {
        match (call.get_stream(), call.operation, call.peer) {
            (None, ..) => Err(Error::Argument(format!(
                "every call in an NCCL batch must use GPU buffers, got {} on host buffers",
                call.operation
            ))),
            (_, Operation::Receive, None) => Err(Error::Argument(
                "NCCL cannot receive from any rank; expected an explicit source rank".into(),
            )),
            _ if call.has_block_list() => {
                let outputs = call.output_blocks.iter().chain([&call.output]).map(BufferMut::as_input);
                let buffers = call.input_blocks.iter().copied().chain([call.input]).chain(outputs);
                buffers
                    .filter(|buffer| buffer.len() > 0)
                    .try_for_each(|buffer| self.device.check_address(buffer.get_region().0))
            }
            _ => call.get_device_address().map_or(Ok(()), |address| self.device.check_address(address)),
        }
    }

    /// Enqueues `call`. Collectives that NCCL lacks are built from broadcast, reduce, send and receive.
    ///
    /// # Safety
    /// The buffers of `call` must have validated lengths and stay valid until its stream completes it.
    #[inline]
    unsafe fn enqueue_call(&self, comm: Comm, call: &Call<'_>, rank: usize, world_size: usize) -> Result<()> {
        let (nccl, dtype, stream) =
            (self.library, call.output.dtype(), call.get_stream().unwrap_or(Stream(0)));
        let (input, output) = (call.input.get_region(), call.output.as_buffer().get_region());
        let (data_type, op) = call.op.and_then(|op| self.get_nccl_codes(dtype, op)).unwrap_or_default();
        let (peer, count_elements) = (call.peer.unwrap_or(0), |bytes: usize| bytes / dtype.size());
        // NCCL skips empty calls, but may reject their null addresses first, so skip them here.
        let run_if_nonempty = |len: usize, invoke: &dyn Fn() -> Status| {
            if len == 0 { Ok(()) } else { nccl.check_status(invoke()).map(drop) }
        };
        let get_block = |buffer: Buffer<'_>, blocks: &Blocks, block_rank| {
            let block = blocks.get_source(buffer.as_raw_view(), block_rank);
            (block.as_ptr() as u64, block.len())
        };
        // SAFETY: the caller guarantees that the buffers are valid, and every block is within its buffer.
        unsafe {
            let enqueue_send = |(source, len), destination_rank: usize| {
                run_if_nonempty(len, &|| {
                    (nccl.send)(source, len, NCCL_UINT8, destination_rank as c_int, comm, stream.0)
                })
            };
            let enqueue_receive = |(destination, len), source_rank: usize| {
                run_if_nonempty(len, &|| {
                    (nccl.receive)(destination, len, NCCL_UINT8, source_rank as c_int, comm, stream.0)
                })
            };
            let enqueue_reduce = |(source, len), destination, root: usize| {
                run_if_nonempty(len, &|| {
                    (nccl.reduce)(
                        source,
                        destination,
                        count_elements(len),
                        data_type,
                        op,
                        root as c_int,
                        comm,
                        stream.0,
                    )
                })
            };
            let enqueue_broadcast = |source, (destination, len), root: usize| {
                run_if_nonempty(len, &|| {
                    (nccl.broadcast)(source, destination, len, NCCL_UINT8, root as c_int, comm, stream.0)
                })
            };
            match (call.operation, call.counts) {
                (Operation::AllReduce, _) => run_if_nonempty(input.1, &|| {
                    (nccl.all_reduce)(
                        input.0,
                        output.0,
                        count_elements(input.1),
                        data_type,
                        op,
                        comm,
                        stream.0,
                    )
                }),
                (Operation::Reduce, _) => enqueue_reduce(input, output.0, peer),
                (Operation::Broadcast, _) => enqueue_broadcast(input.0, output, peer),
                (Operation::Send, _) => enqueue_send(input, peer),
                (Operation::Receive, _) => enqueue_receive(output, peer),
                (Operation::AllGather, None) => run_if_nonempty(input.1, &|| {
                    (nccl.all_gather)(input.0, output.0, input.1, NCCL_UINT8, comm, stream.0)
                }),
                (Operation::ReduceScatter, None) => run_if_nonempty(output.1, &|| {
                    (nccl.reduce_scatter)(
                        input.0,
                        output.0,
                        count_elements(output.1),
                        data_type,
                        op,
                        comm,
                        stream.0,
                    )
                }),
                _ => {
                    let (inputs, outputs) = call.compute_blocks(rank, world_size);
                    (0..world_size).try_for_each(|block_rank| {
                        let (source, destination) = (
                            get_block(call.input, &inputs, block_rank),
                            get_block(call.output.as_input(), &outputs, block_rank),
                        );
                        match call.operation {
                            Operation::AllGather => enqueue_broadcast(
                                if block_rank == rank { input.0 } else { destination.0 },
                                destination,
                                block_rank,
                            ),
                            Operation::ReduceScatter => enqueue_reduce(
                                source,
                                if block_rank == rank { output.0 } else { source.0 },
                                block_rank,
                            ),
                            _ if block_rank == rank => device::copy_async(
                                destination.0,
                                source.0,
                                source.1.min(destination.1),
                                stream,
                            ),
                            _ => {
                                enqueue_send(source, block_rank).and(enqueue_receive(destination, block_rank))
                            }
                        }
                    })
                }
            }
        }
    }

    /// Flushes pending sends, which an abort would discard.
    pub fn finalize_communicator(&self, waiter: &mut Waiter<'_>) -> Result<()> {
        self.with_comm(|comm| {
            // SAFETY: `with_comm` holds the lock on `comm`.
            self.library.check_status(unsafe { (self.library.finalize)(comm) })?;
            self.wait_until_ready(comm, waiter)
        })
    }

    /// Cancels all calls and frees the communicator. On success NCCL does not access their buffers afterwards.
    pub fn abort_communicator(&self) -> Result<()> {
        // The lock is held throughout, so that a second caller also returns only after the abort.
        let mut comm = self.comm.lock();
        let mut abort = || match comm.take() {
            // SAFETY: `comm` was taken out of the mutex, so no thread can use it again.
            Some(comm) => self.library.check_status(unsafe { (self.library.abort)(comm.0) }).map(drop),
            None => Ok(()),
        };
        // NCCL releases the kernels even without a current context, so a failure to bind it skips nothing.
        let mut result_in_context = None;
        _ = self.device.run_in_context(|| {
            result_in_context = Some(abort());
            Ok(())
        });
        result_in_context.unwrap_or_else(abort)
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // The communicator is still alive only if its initialization failed, and the caller has that error.
        _ = self.abort_communicator();
    }
}
