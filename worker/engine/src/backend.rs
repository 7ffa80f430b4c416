//! The extension point for custom collective backends.

use ringleader_shared::call::{Algorithm, Op, Operation};

use crate::native::NativeBackend;
use crate::wait::{Progress, Waiter};
use ringleader_core::buffer::{Buffer, BufferMut};
use ringleader_core::call::Call;
use ringleader_core::error::{Error, Result};

/// Executes one group's collectives. Register it with `Config::plug_in`.
///
/// Before a backend receives a call, the arguments have been validated and the call's signature has been
/// verified to match on all ranks. Sends, receives and commits always use the native backend.
///
/// ```
/// use ringleader::{Backend, Config, Op, Result, Task};
///
/// struct Logged;
///
/// impl Backend for Logged {
///     fn run(&mut self, task: &mut Task<'_, '_>) -> Result<()> {
///         println!("{} of {} elements", task.operation(), task.input().count());
///         task.run_native()
///     }
/// }
///
/// let config = Config::default().plug_in("logged", |_| Ok(Box::new(Logged)));
/// config.threads(2, |comm| comm.all_reduce(&mut [1.0f32], Op::Sum))?;
/// # Ok::<(), ringleader::Error>(())
/// ```
pub trait Backend: Send {
    /// Executes the collective that `task` describes. An error fails the group on every rank.
    fn run(&mut self, task: &mut Task<'_, '_>) -> Result<()>;
}

/// A collective for a [`Backend`] to execute. Its arguments are those of [`Call`].
pub struct Task<'t, 'a> {
    pub(crate) call: &'t mut Call<'a>,
    pub(crate) native: &'t mut NativeBackend,
    pub(crate) waiter: Waiter<'t>,
}

impl Task<'_, '_> {
    /// Returns the collective operation to execute.
    pub fn operation(&self) -> Operation {
        self.call.operation
    }

    /// Returns the input buffer. In an in-place call it aliases the output buffer.
    pub fn input(&self) -> Buffer<'_> {
        self.call.input
    }

    /// Returns the output buffer.
    pub fn output(&mut self) -> BufferMut<'_> {
        self.call.output.reborrow()
    }

    /// Returns the reduction operator, or `None` if the operation does not reduce.
    pub fn op(&self) -> Option<Op> {
        self.call.op
    }

    /// Returns the root rank, or `None` if the operation has no root.
    pub fn root(&self) -> Option<usize> {
        self.call.peer
    }

    /// Returns the requested algorithm. It is [`Algorithm::Direct`] in `reproducible` mode.
    pub fn get_algorithm(&self) -> Algorithm {
        self.waiter.get_signature().algorithm
    }

    /// Returns the per-rank element counts that were set with [`Call::counts`].
    pub fn counts(&self) -> Option<&[usize]> {
        self.call.counts
    }

    /// Returns the per-rank element counts that were set with [`Call::receive_counts`].
    pub fn receive_counts(&self) -> Option<&[usize]> {
        self.call.receive_counts
    }

    /// Polls until `is_done` returns true. Fails if a rank dies, the timeout expires or the user interrupts.
    pub fn wait_until(&mut self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.waiter.poll_until(|| is_done().map(Progress::from_done))
    }

    /// Delegates the entire call to the native backend. All ranks must delegate the same calls.
    pub fn run_native(&mut self) -> Result<()> {
        self.native.run_collective(self.call, &mut self.waiter)
    }

    /// Runs `call` on the native backend as a nested collective of this task.
    pub fn run_part(&mut self, mut call: Call<'_>) -> Result<()> {
        if !call.is_collective() || call.get_stream().is_some() {
            return Err(Error::Argument(format!(
                "run_part: `call` must be a collective on host buffers, got {} with stream {:?}",
                call.operation,
                call.get_stream()
            )));
        }
        let mut waiter = self.waiter.create_nested_waiter(&call)?;
        let result = self.native.run_collective(&call, &mut waiter);
        call.normalize_bools();
        result
    }
}
