//! The calling thread's CPU affinity and context switches.

use ringleader_shared::plan::CoreSet;
use rustix::thread::CpuSet;

/// Returns the calling thread's CPU affinity mask.
pub fn get_allowed_cores() -> CoreSet {
    let affinity = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    let make_word =
        |first_core: usize| (0..64).filter(|bit| affinity.is_set(first_core + bit)).map(|bit| 1 << bit).sum();
    let mut cores: CoreSet = (0..CpuSet::MAX_CPU).step_by(64).map(make_word).collect();
    cores.truncate(cores.iter().rposition(|&word| word != 0).map_or(0, |last_index| last_index + 1));
    cores
}

/// Migrates the calling thread to another core of its affinity mask, if any, then restores the mask.
pub fn migrate_thread() {
    let Ok(affinity) = rustix::thread::sched_getaffinity(None) else { return };
    let mut other_cores = affinity;
    // SAFETY: `sched_getcpu` has no preconditions. The rustix wrapper crashes under valgrind.
    let Ok(core) = usize::try_from(unsafe { libc::sched_getcpu() }) else { return };
    other_cores.unset(core);
    if rustix::thread::sched_setaffinity(None, &other_cores).is_ok() {
        let _ = rustix::thread::sched_setaffinity(None, &affinity);
    }
}

/// Returns the calling thread's number of involuntary context switches.
pub fn get_involuntary_switch_count() -> u64 {
    // SAFETY: all-zero bytes are a valid `rusage`, and `getrusage` writes only to `usage`.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw as u64
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn thread_migration_preserves_affinity_mask() {
        let initial_cores = super::get_allowed_cores();
        super::migrate_thread();
        assert_eq!(super::get_allowed_cores(), initial_cores);
    }
}
