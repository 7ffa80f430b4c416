//! Reserves the tag that distinguishes concurrent calls of `MPI_Comm_create_group` in one process.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ringleader::{Communicator, Error, Op, Result};

/// The highest tag that the MPI standard guarantees to be valid.
const MAX_TAG: c_int = 32767;

const MAX_ATTEMPT_COUNT: c_int = 16;

/// One tag for each group that this process is creating.
static RESERVED_TAGS: Mutex<BTreeSet<c_int>> = Mutex::new(BTreeSet::new());

fn lock_reserved_tags() -> MutexGuard<'static, BTreeSet<c_int>> {
    RESERVED_TAGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A tag that no other group of this process uses until this value is dropped.
pub struct ReservedTag(pub c_int);

impl ReservedTag {
    /// Reserves the same tag on all members of `comm`. It is collective. Each attempt tries a different hash
    /// of the group's name.
    pub fn reserve_for_group(comm: &Communicator) -> Result<Self> {
        for attempt in 0..MAX_ATTEMPT_COUNT {
            let add_byte = |tag, byte| (tag * (257 + attempt) + c_int::from(byte)) % MAX_TAG;
            let tag = comm.name().bytes().fold(attempt, add_byte);
            let reserved_tag = lock_reserved_tags().insert(tag).then(|| Self(tag));
            let mut is_reserved_on_all_ranks = [reserved_tag.is_some()];
            comm.all_reduce(&mut is_reserved_on_all_ranks, Op::And)?;
            if let (Some(reserved_tag), [true]) = (reserved_tag, is_reserved_on_all_ranks) {
                return Ok(reserved_tag);
            }
        }
        Err(Error::Backend(format!(
            "found no unused MPI tag for group {:?} in {MAX_ATTEMPT_COUNT} attempts; create fewer groups concurrently",
            comm.name()
        )))
    }
}

impl Drop for ReservedTag {
    fn drop(&mut self) {
        lock_reserved_tags().remove(&self.0);
    }
}
