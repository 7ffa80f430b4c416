//! Checks the shared-memory protocol with loom, under every interleaving and weak ordering.
//!
//! Loom fails a run in which two accesses to a cell race. The mock futex has no timeout, so a lost wake-up
//! is a deadlock, which loom also reports.

#[path = "../src/shm/protocol.rs"]
mod protocol;

use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use protocol::{Cursors, PipeEnd, RawDoorbell, RoundFlag};

mod sync {
    pub use loom::sync::atomic::{AtomicU64, fence};
    use loom::sync::{Condvar, Mutex};

    /// A futex word, with a mutex and condition variable that model the kernel's wait queue.
    #[derive(Default)]
    pub struct AtomicU32(loom::sync::atomic::AtomicU32, Mutex<()>, Condvar);

    impl std::ops::Deref for AtomicU32 {
        type Target = loom::sync::atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    pub fn wait_on_futex(word: &AtomicU32, expected: u32, _: std::time::Duration) {
        let queue = word.1.lock().unwrap();
        if word.load(std::sync::atomic::Ordering::Relaxed) == expected {
            drop(word.2.wait(queue));
        }
    }

    pub fn wake_futex_waiters(word: &AtomicU32) {
        let _queue = word.1.lock().unwrap();
        word.2.notify_all();
    }
}

#[derive(Default)]
struct Cell(UnsafeCell<u64>);

// SAFETY: loom checks every access to the cell and panics on a data race.
unsafe impl Sync for Cell {}

impl Cell {
    fn read_value(&self) -> u64 {
        // SAFETY: `with` panics if this read races with a write.
        self.0.with(|value| unsafe { *value })
    }

    fn write_value(&self, new_value: u64) {
        // SAFETY: `with_mut` panics if this write races with another access.
        self.0.with_mut(|value| unsafe { *value = new_value });
    }
}

fn wait_until(doorbell: &RawDoorbell, mut is_ready: impl FnMut() -> bool) {
    let mut is_done = false;
    while !is_done {
        let poll_ready = || {
            is_done = is_ready();
            is_done
        };
        doorbell.sleep_unless_ready(poll_ready, Duration::MAX);
    }
}

/// Model-checks `run_rank` on `rank_count` threads, with at most `max_preemptions` preemptions.
fn check_model<T: Default + Send + Sync + 'static>(
    rank_count: usize,
    max_preemptions: usize,
    run_rank: fn(&T, usize),
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(max_preemptions);
    model.check(move || {
        let shared = Arc::new(T::default());
        let spawn_rank = |rank| {
            let shared = shared.clone();
            loom::thread::spawn(move || run_rank(&shared, rank))
        };
        let peer_threads: Vec<_> = (1..rank_count).map(spawn_rank).collect();
        run_rank(&shared, 0);
        peer_threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[derive(Default)]
struct CollectiveBufferModel {
    doorbells: [RawDoorbell; 3],
    slots: [(RoundFlag, Cell); 6],
    pair_buffers: [Cell; 9],
}

/// Runs three rounds, so that every slot and pair buffer is reused.
fn run_rounds<const RANKS: usize>(model: &CollectiveBufferModel, rank: usize) {
    let list_peers = || (0..RANKS).filter(|&peer_rank| peer_rank != rank);
    for round in 1..=3 {
        let get_slot = |owner| &model.slots[protocol::get_slot_index(RANKS, owner, round)];
        let get_pair_buffer = |peer_rank, completed_round| {
            &model.pair_buffers[protocol::get_pair_buffer_index(RANKS, rank, peer_rank, completed_round)]
        };
        list_peers().for_each(|peer_rank| {
            get_pair_buffer(peer_rank, round - 1).write_value(100 * round + rank as u64)
        });
        get_slot(rank).1.write_value(10 * round + rank as u64);
        get_slot(rank).0.publish_round(round);
        protocol::ring_doorbells(list_peers().map(|peer_rank| &model.doorbells[peer_rank]));
        list_peers().for_each(|peer_rank| {
            wait_until(&model.doorbells[rank], || get_slot(peer_rank).0.has_round(round))
        });
        list_peers().for_each(|peer_rank| {
            assert_eq!(get_slot(peer_rank).1.read_value(), 10 * round + peer_rank as u64)
        });
        list_peers().for_each(|peer_rank| {
            assert_eq!(get_pair_buffer(peer_rank, round).read_value(), 100 * round + peer_rank as u64)
        });
    }
}

#[test]
fn two_ranks_swap_slots_without_data_race() {
    check_model(2, 3, run_rounds::<2>);
}

#[test]
fn three_ranks_double_buffer_slots_without_data_race() {
    check_model(3, 1, run_rounds::<3>);
}

#[derive(Default)]
struct PipeModel {
    doorbells: [RawDoorbell; 2],
    cursors: Cursors,
    ring_buffer: [Cell; 2],
}

#[test]
fn pipe_wraparound_preserves_data() {
    check_model(2, 3, |pipe: &PipeModel, rank| {
        let (mut pipe_end, mut transferred_count, is_writer) = (PipeEnd::new(2), 0, rank == 0);
        while transferred_count < 5 {
            let (requested_len, mut range) =
                (if is_writer { 1 } else { 5 - transferred_count as usize }, 0..0);
            wait_until(&pipe.doorbells[rank], || {
                range = if is_writer {
                    pipe_end.reserve_writable_range(&pipe.cursors, requested_len)
                } else {
                    pipe_end.reserve_readable_range(&pipe.cursors, requested_len)
                };
                !range.is_empty()
            });
            for cell in &pipe.ring_buffer[range] {
                transferred_count += 1;
                if is_writer {
                    cell.write_value(transferred_count)
                } else {
                    assert_eq!(cell.read_value(), transferred_count)
                }
            }
            if is_writer {
                pipe_end.publish_writes(&pipe.cursors)
            } else {
                pipe_end.release_reads(&pipe.cursors)
            }
            protocol::ring_doorbells([&pipe.doorbells[1 - rank]]);
        }
    });
}
