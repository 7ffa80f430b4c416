//! Dropping the handle of a receive loses no message, whatever stage the receive has reached.

use std::time::Duration;

use anyhow::{Result, ensure};
use ringleader::{Buffer, BufferMut, Storage};
use ringleader_tests::{Cluster, RankProgram, assert_all_succeed, wait_until};

use crate::TestRegistry;

pub fn register_tests(tests: &mut TestRegistry) {
    let layouts: [&[usize]; 2] = [&[2], &[1, 1]];
    tests.add_layout_tests("timeouts_lose_no_message", &layouts, |layout| {
        run_job(layout, run_receives_with_timeouts)
    });
    tests.add_layout_tests("received_messages_return_in_order", &layouts, |layout| {
        run_job(layout, run_dropped_results)
    });
    tests.add_layout_tests("shared_storage_is_still_filled", &[&[2]], |layout| {
        run_job(layout, run_shared_receive)
    });
}

fn run_job(layout: &[usize], program: RankProgram) -> Result<()> {
    assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, (), program)?).map(drop)
}

/// The short timeouts expire before a match, during a rendezvous and in the middle of a payload.
fn run_receives_with_timeouts() -> Result<()> {
    const MESSAGE_COUNT: usize = 40;
    let make_message = |index: usize| {
        let len = [0, 1, 1000, 16_000, 20_000, 2_000_000][index % 6];
        (index as u32..).take(len).collect::<Vec<_>>()
    };
    let comm = ringleader::join()?;
    if comm.rank() == 0 {
        comm.receive(&mut [0u8], 1, 1)?;
        (0..MESSAGE_COUNT).try_for_each(|index| comm.send(&make_message(index), 1, 0))?;
        return Ok(comm.close()?);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let receive = |source| comm.receive_async(Vec::<u32>::new(), source, 0);
    ensure!(
        runtime
            .block_on(async { tokio::time::timeout(Duration::from_millis(5), receive(Some(0))).await })
            .is_err()
    );
    comm.send(&[0u8], 0, 1)?;
    let mut rng = fastrand::Rng::with_seed(1);
    for index in 0..MESSAGE_COUNT {
        for _ in 0..4 {
            receive(rng.bool().then_some(0)).wait_for(Duration::from_micros(rng.u64(..400)));
        }
        ensure!(receive(Some(0)).wait()?.0 == make_message(index), "message {index} differs");
    }
    Ok(comm.close()?)
}

fn run_dropped_results() -> Result<()> {
    let comm = ringleader::join()?;
    if comm.rank() == 0 {
        (0..5u8).try_for_each(|value| comm.send(&[value], 1, 0))?;
        return Ok(comm.barrier()?);
    }
    let mut handles: Vec<_> = (0..4).map(|_| comm.receive_async(Box::<[u8]>::from([9; 3]), 0, 0)).collect();
    comm.wait_all()?;
    for index in [2, 0, 1, 0] {
        drop(handles.remove(index));
    }
    for value in 0..5u8 {
        ensure!(comm.receive_vec::<u8>(0, 0)?.0 == [value]);
    }
    Ok(comm.barrier()?)
}

fn run_shared_receive() -> Result<()> {
    /// Hands its element to the test when the library drops it.
    struct SharedStorage([u8; 1], std::sync::mpsc::Sender<u8>);
    impl Storage for SharedStorage {
        fn buffer(&self) -> Buffer<'_> {
            (&self.0).into()
        }

        fn buffer_mut(&mut self) -> BufferMut<'_> {
            (&mut self.0).into()
        }

        fn is_shared(&self) -> bool {
            true
        }
    }
    impl Drop for SharedStorage {
        fn drop(&mut self) {
            self.1.send(self.0[0]).unwrap();
        }
    }
    let comm = ringleader::join()?;
    let (sender, receiver) = std::sync::mpsc::channel();
    drop(comm.receive_async(SharedStorage([0], sender), 1 - comm.rank(), 0));
    comm.barrier()?;
    comm.send(&[7u8], 1 - comm.rank(), 0)?;
    ensure!(wait_until("the receive", || receiver.try_recv().ok())? == 7);
    Ok(comm.close()?)
}
