//! Errors of calls that completed in the background, from their completion until the user is given them.
//!
//! An error leaves the table through the call's handle, or through `wait_all`, `commit` or `close`. One that
//! is still here when the process exits makes the exit status non-zero.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringleader_shared::fork::ForkGeneration;
use ringleader_shared::ids::GroupId;
use ringleader_shared::limits::MAX_GROUPS;

use crate::error::Error;

/// The most errors without a handle that the table keeps. Later ones are discarded; these are still reported.
const MAX_DETACHED_ERRORS: usize = MAX_GROUPS;

/// The id that all errors without a handle share, so that only the first of each group and kind is kept.
const DETACHED_ID: u64 = 0;

/// The first error of a table that was dropped while it was not empty, and the process that dropped it.
static ORPHANED_ERROR: Mutex<Option<(ForkGeneration, Error)>> = Mutex::new(None);
static TABLES: Mutex<Vec<Weak<UnreportedErrors>>> = Mutex::new(Vec::new());

/// Locates an error in [`UnreportedErrors`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ErrorKey {
    group: GroupId,
    /// Whether the call failed because its group had terminated, as opposed to a cause of its own.
    is_group_failure: bool,
    id: u64,
}

/// One table serves all groups and epochs of a rank. It has an entry for each failed call whose handle is
/// alive, and at most [`MAX_DETACHED_ERRORS`] others.
pub struct UnreportedErrors {
    process: ForkGeneration,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    errors: BTreeMap<ErrorKey, Error>,
    last_id: u64,
    is_stopped: bool,
}

impl UnreportedErrors {
    pub fn new() -> Arc<Self> {
        let table = Arc::new(Self { process: ForkGeneration::get_current(), entries: Mutex::default() });
        let mut tables = TABLES.lock();
        tables.retain(|table| table.strong_count() > 0);
        tables.push(Arc::downgrade(&table));
        table
    }

    pub(crate) fn insert_error(&self, group: GroupId, is_group_failure: bool, error: Error) -> ErrorKey {
        let mut entries = self.entries.lock();
        entries.last_id += 1;
        let key = ErrorKey { group, is_group_failure, id: entries.last_id };
        if !entries.is_stopped {
            entries.errors.insert(key, error);
        }
        key
    }

    /// Discards all errors, now and later. It is for a process whose exit status has been decided.
    pub fn stop_recording(&self) {
        *self.entries.lock() = Entries { is_stopped: true, ..Entries::default() };
    }

    pub(crate) fn remove_error(&self, key: ErrorKey) {
        self.entries.lock().errors.remove(&key);
    }

    /// Records that no handle can report the error at `key`.
    pub(crate) fn detach_error(&self, key: ErrorKey) {
        let errors = &mut self.entries.lock().errors;
        let detached_key = ErrorKey { id: DETACHED_ID, ..key };
        if let Some(error) = errors.remove(&key)
            && !errors.contains_key(&detached_key)
            && errors.keys().filter(|key| key.id == DETACHED_ID).count() < MAX_DETACHED_ERRORS
        {
            errors.insert(detached_key, error);
        }
    }

    /// Removes the errors that only repeat the termination of `group`.
    pub(crate) fn remove_group_failures(&self, group: GroupId) {
        self.take_first_in(group, true);
    }

    /// Removes all errors of `group` and returns the first.
    pub(crate) fn take_group_error(&self, group: GroupId) -> Option<Error> {
        self.take_first_in(group, false)
    }

    pub(crate) fn has_group_error(&self, group: GroupId) -> bool {
        self.entries.lock().errors.range(make_key_range(group, false)).next().is_some()
    }

    /// Removes the errors of all groups and returns the first.
    pub fn take_any_error(&self) -> Option<Error> {
        std::mem::take(&mut self.entries.lock().errors).into_values().next()
    }

    fn take_first_in(&self, group: GroupId, is_group_failure: bool) -> Option<Error> {
        let keys = make_key_range(group, is_group_failure);
        let removed: Vec<_> = self.entries.lock().errors.extract_if(keys, |_, _| true).collect();
        removed.into_iter().next().map(|(_, error)| error)
    }
}

/// Returns the keys of `group`'s errors: those of group failures if `is_group_failure`, and otherwise all.
fn make_key_range(group: GroupId, is_group_failure: bool) -> RangeInclusive<ErrorKey> {
    ErrorKey { group, is_group_failure, id: 0 }..=ErrorKey { group, is_group_failure: true, id: u64::MAX }
}

impl Drop for UnreportedErrors {
    fn drop(&mut self) {
        if self.process.is_current()
            && let Some(error) = self.take_any_error()
        {
            record_orphaned_error(error);
        }
    }
}

/// Keeps `error` for the exit handler, unless this process already has such an error.
pub fn record_orphaned_error(error: Error) {
    let mut orphaned = ORPHANED_ERROR.lock();
    orphaned.take_if(|(process, _)| !process.is_current());
    orphaned.get_or_insert((ForkGeneration::get_current(), error));
}

/// Returns an error of this process that the user was never given. It is meant for the exit handler, and
/// skips a lock that a forked child may have inherited in the locked state.
pub fn take_process_error() -> Option<Error> {
    let tables: Vec<_> = TABLES.try_lock()?.iter().filter_map(Weak::upgrade).collect();
    let orphaned = ORPHANED_ERROR.try_lock()?.take().filter(|(process, _)| process.is_current());
    let mut local_tables = tables.iter().filter(|table| table.process.is_current());
    orphaned.map(|(_, error)| error).or_else(|| local_tables.find_map(|table| table.take_any_error()))
}
