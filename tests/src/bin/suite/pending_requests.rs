//! Many pending sends and receives: their memory is freed when they complete, and matching scales.

use std::sync::Arc;

use anyhow::{Result, ensure};
use ringleader::{Buffer, BufferMut, Storage};
use ringleader_tests::wait_until;

use crate::unreported_errors::run_pair;
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests:
        completed_sends_are_freed_while_receive_is_pending, posted_receives_match_in_any_tag_order,
        any_source_receives_keep_posting_order, polling_thread_does_not_starve_sender,
    );
}

fn completed_sends_are_freed_while_receive_is_pending() -> Result<()> {
    /// The strong count of the `Arc` is the number of live instances.
    struct CountedStorage {
        bytes: Vec<u8>,
        _counter: Arc<()>,
    }
    impl Storage for CountedStorage {
        fn buffer(&self) -> Buffer<'_> {
            (&self.bytes).into()
        }

        fn buffer_mut(&mut self) -> BufferMut<'_> {
            (&mut self.bytes).into()
        }
    }
    run_pair(|| {
        let comm = ringleader::join()?;
        if comm.rank() == 1 {
            let mut buffer = vec![0u8; 1 << 20];
            (0..500).try_for_each(|_| comm.receive(&mut buffer, 0, 0).map(drop))?;
            comm.barrier()?;
            return Ok(comm.send(&[1u8], 0, 1)?);
        }
        let (receive, counter) = (comm.receive_async(vec![0u8], 1, 1), Arc::new(()));
        for _ in 0..500 {
            drop(comm.send_async(
                CountedStorage { bytes: vec![0; 1 << 20], _counter: counter.clone() },
                1,
                0,
            ));
        }
        wait_until("the sends to be freed", || (Arc::strong_count(&counter) == 1).then_some(()))?;
        ensure!(!receive.is_done());
        comm.barrier()?;
        Ok(receive.wait().map(drop)?)
    })
}

fn posted_receives_match_in_any_tag_order() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        let mut tags: Vec<u64> = (0..100_000).collect();
        if comm.rank() == 0 {
            fastrand::Rng::with_seed(1).shuffle(&mut tags);
            comm.barrier()?;
            tags.iter().try_for_each(|&tag| comm.send(&[tag], 1, tag))?;
        } else {
            let handles: Vec<_> = tags.iter().map(|&tag| comm.receive_async(vec![0u64], 0, tag)).collect();
            comm.barrier()?;
            for (handle, tag) in handles.into_iter().zip(tags) {
                ensure!(handle.wait()?.0 == [tag]);
            }
        }
        Ok(comm.close()?)
    })
}

fn any_source_receives_keep_posting_order() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        let peer = 1 - comm.rank();
        let handles =
            [Some(peer), None, Some(peer), None].map(|source| comm.receive_async(vec![9u8], source, 0));
        comm.barrier()?;
        (0..4u8).try_for_each(|value| comm.send(&[value], peer, 0))?;
        for (value, handle) in (0..).zip(handles) {
            ensure!(handle.wait()?.0 == [value]);
        }
        Ok(comm.close()?)
    })
}

/// The stream of large messages ends only after a second thread's round trips have completed.
fn polling_thread_does_not_starve_sender() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        let peer = 1 - comm.rank();
        std::thread::scope(|scope| {
            let round_trips = scope.spawn(|| {
                (0..200).try_for_each(|_| comm.send_receive(&[0u8], peer, &mut [0u8], peer, 1).map(drop))
            });
            let mut buffer = vec![0u8; 4 << 20];
            while buffer[0] == 0 {
                if comm.rank() == 0 {
                    buffer[0] = round_trips.is_finished().into();
                    comm.send(&buffer, 1, 0)?;
                } else {
                    comm.receive(&mut buffer, 0, 0)?;
                }
            }
            Ok(round_trips.join().unwrap()?)
        })
    })
}
