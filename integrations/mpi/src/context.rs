//! A group's MPI communicator, and the conditions for freeing it and for finalising MPI.

use std::ffi::{CStr, c_int};
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

use mpi::environment::{Universe, is_finalized};
use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, Group};
use ringleader::{Communicator, Error, Result};

use crate::tag::ReservedTag;

/// Failures that affect all of this process's MPI communicators.
struct MpiFailures {
    /// MPI cannot cancel a collective, so afterwards no communicator may be freed.
    has_abandoned_collective: bool,
    /// The first error of `MPI_Comm_free`, which is called from a destructor. All later calls return it.
    free_error: Option<Error>,
}

/// The mutex also prevents freeing and finalising from running concurrently.
static FAILURES: Mutex<MpiFailures> =
    Mutex::new(MpiFailures { has_abandoned_collective: false, free_error: None });

fn lock_failures() -> MutexGuard<'static, MpiFailures> {
    FAILURES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn record_abandoned_collective() {
    lock_failures().has_abandoned_collective = true;
}

/// Returns an error if freeing any communicator has failed, after which MPI's state is undefined.
pub fn check_free_error() -> Result<()> {
    lock_failures().free_error.clone().map_or(Ok(()), Err)
}

/// Finalises MPI only if `is_healthy` and nothing has failed in MPI, because `MPI_Finalize` waits for all
/// ranks. Otherwise `mpirun` terminates the remaining processes.
pub fn finalize_mpi(universe: Option<Universe>, is_healthy: bool) {
    let failures = lock_failures();
    if is_healthy && !failures.has_abandoned_collective && failures.free_error.is_none() {
        drop(universe)
    } else {
        std::mem::forget(universe)
    }
}

/// Converts a return `code` other than `MPI_SUCCESS` to an error that names `operation`.
pub fn check_return_code(operation: impl Display, code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut length) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: `text` is longer than `MPI_MAX_ERROR_STRING` bytes.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut length) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Err(Error::Backend(format!("MPI failed with code {code} in {operation}: {text}")))
}

/// An MPI communicator with the same members as a group, in the same order.
pub struct MpiContext(ffi::MPI_Comm);

// SAFETY: MPI runs with `MPI_THREAD_MULTIPLE`, so any thread may use a handle.
unsafe impl Send for MpiContext {}

impl MpiContext {
    /// Creates the MPI communicator for `comm`. It is collective over the members of `comm` only.
    pub fn from_communicator(comm: &Communicator) -> Result<Self> {
        let tag = ReservedTag::reserve_for_group(comm)?;
        // The all-gather also acts as a barrier before `MPI_Comm_create_group`, which cannot be interrupted.
        let (world, mut ranks) = (SimpleCommunicator::world(), vec![0; comm.size()]);
        comm.all_gather(&[world.rank()], &mut ranks)?;
        let members = world.group().include(&ranks);
        // SAFETY: `world` and `members` are valid handles, and `handle` is initialised before it is used.
        unsafe {
            let mut handle = ffi::RSMPI_COMM_NULL;
            check_return_code(
                "MPI_Comm_create_group",
                ffi::MPI_Comm_create_group(world.as_raw(), members.as_raw(), tag.0, &mut handle),
            )?;
            let context = Self(handle);
            check_return_code(
                "MPI_Comm_set_errhandler",
                ffi::MPI_Comm_set_errhandler(handle, ffi::RSMPI_ERRORS_RETURN),
            )
            .map(|()| context)
        }
    }

    pub fn get_handle(&self) -> Result<ffi::MPI_Comm> {
        check_free_error()?;
        if is_finalized() { Err(Error::Backend("MPI has been finalized".into())) } else { Ok(self.0) }
    }
}

impl Drop for MpiContext {
    fn drop(&mut self) {
        let mut failures = lock_failures();
        if !failures.has_abandoned_collective && failures.free_error.is_none() && !is_finalized() {
            // SAFETY: the handle is valid, and no collective is in progress on it.
            let code = unsafe { ffi::MPI_Comm_free(&mut self.0) };
            failures.free_error = check_return_code("MPI_Comm_free", code).err();
        }
    }
}
