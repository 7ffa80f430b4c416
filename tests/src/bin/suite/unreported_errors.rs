//! An error that no handle has returned is reported by `wait_all`, `commit`, `close` or the exit status.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use anyhow::{Result, ensure};
use ringleader::{Backend, Communicator, Config, Op, Task};
use ringleader_tests::{Cluster, RankProgram, assert_all_succeed, get_rank_arguments, wait_until};

use crate::{TestRegistry, add_tests};

const REJECTION: &str = "xor is not defined for f32";

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests:
        rejection_with_dropped_handle_is_reported_once, error_returned_by_handle_is_not_repeated,
        call_on_closed_group_fails_commit, panic_in_spawned_call_fails_group, panic_in_backend_fails_group,
        unreported_error_fails_exit_status, exit_status_is_kept_unless_zero, handled_failure_exits_with_zero,
        exit_with_incomplete_collective_fails, rejected_eager_send_fails_close, panic_in_waker_fails_other_transfers,
        cancelled_receive_does_not_hide_failed_send, unacknowledged_send_fails_close,
    );
}

pub fn run_pair(program: RankProgram) -> Result<()> {
    assert_all_succeed(Cluster::new(1)?.spawn_job(&[2], (), program)?).map(drop)
}

#[track_caller]
pub fn assert_error_contains<T>(result: ringleader::Result<T>, fragment: &str) {
    let message = result.err().map(|error| error.to_string());
    assert!(
        message.as_ref().is_some_and(|message| message.contains(fragment)),
        "expected {fragment:?}, got {message:?}"
    );
}

fn start_rejected_call(comm: &Communicator) -> ringleader::Handle<Vec<f32>> {
    comm.all_reduce_async(vec![1.0f32; 4], Op::Xor)
}

fn rejection_with_dropped_handle_is_reported_once() -> Result<()> {
    run_pair(|| {
        let mut comm = ringleader::join()?;
        let cases: [(fn(&Communicator), _); _] = [
            (|comm| drop(start_rejected_call(comm)), REJECTION),
            (|comm| drop(comm.send_async(vec![1u8], 7, 0)), "7"),
            (|comm| drop(comm.receive_async(vec![1u8], 7, 0)), "7"),
            (|comm| drop(comm.spawn(|_| Err::<(), _>(ringleader::Error::Backend("user".into())))), "user"),
        ];
        for (start_call, fragment) in cases {
            start_call(&comm);
            assert_error_contains(comm.wait_all(), fragment);
            comm.wait_all()?;

            let group = comm.group("subgroup", 0..2)?.unwrap();
            start_call(&group);
            assert_error_contains(comm.commit(), fragment);
            comm.commit()?;

            start_call(&group);
            assert_error_contains(group.close(), fragment);
        }
        // A handle that is alive but was never asked counts as dropped, and still has the error afterwards.
        let handle = start_rejected_call(&comm);
        assert_error_contains(comm.close(), REJECTION);
        assert_error_contains(handle.wait(), REJECTION);
        Ok(())
    })
}

fn error_returned_by_handle_is_not_repeated() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        assert_error_contains(start_rejected_call(&comm).wait(), REJECTION);
        comm.wait_all()?;
        let handle = start_rejected_call(&comm);
        comm.barrier()?;
        ensure!(handle.peek_error().is_some() && comm.has_unreported_error());
        drop(comm);
        assert_error_contains(handle.wait(), REJECTION);
        Ok(())
    })
}

fn call_on_closed_group_fails_commit() -> Result<()> {
    run_pair(|| {
        let mut comm = ringleader::join()?;
        let group = comm.group("subgroup", 0..2)?.unwrap();
        group.clone().close()?;
        let handle = group.all_reduce_async(vec![1u8], Op::Sum);
        handle.help();
        ensure!(handle.wait_for(std::time::Duration::from_secs(60)));
        drop(handle);
        assert_error_contains(comm.commit(), "closed");
        Ok(comm.close()?)
    })
}

fn panic_in_spawned_call_fails_group() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        let group = comm.group("subgroup", 0..2)?.unwrap();
        comm.barrier()?;
        if comm.rank() == 0 {
            drop(group.spawn::<()>(|_| panic!("expected by the test")));
            assert_error_contains(group.wait_all(), "panicked");
        } else {
            assert_error_contains(group.barrier(), "panicked");
        }
        assert_error_contains(group.close(), "panicked");
        Ok(comm.barrier()?)
    })
}

fn panic_in_backend_fails_group() -> Result<()> {
    struct PanickingBackend;
    impl Backend for PanickingBackend {
        fn run(&mut self, _: &mut Task<'_, '_>) -> ringleader::Result<()> {
            panic!("expected by the test")
        }
    }
    run_pair(|| {
        let comm = Config::from_env()?.plug_in("panicking", |_| Ok(Box::new(PanickingBackend))).join()?;
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| comm.barrier()));
        ensure!(!matches!(result, Ok(Ok(()))) && !comm.status().healthy);
        assert_error_contains(comm.wait_all(), "panicked");
        Ok(())
    })
}

fn unreported_error_fails_exit_status() -> Result<()> {
    for runs_destructors in [true, false] {
        let cluster = Cluster::new(1)?;
        let ranks = cluster.spawn_job(&[2], runs_destructors, || {
            let comm = ringleader::join()?;
            drop(start_rejected_call(&comm));
            if get_rank_arguments() { Ok(()) } else { std::process::exit(0) }
        })?;
        for rank in ranks {
            rank.assert_failure_contains(&["never reported", REJECTION])?;
        }
    }
    Ok(())
}

fn exit_status_is_kept_unless_zero() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let mut ranks = cluster.spawn_job(&[1], (), || {
        let comm = ringleader::join()?;
        drop(start_rejected_call(&comm));
        comm.barrier()?;
        std::process::exit(3)
    })?;
    ensure!(ranks.remove(0).wait_for_exit()?.0.code() == Some(3));
    Ok(())
}

/// The program has been given the group's failure, so the other calls that it ended are no new information.
fn handled_failure_exits_with_zero() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        if comm.rank() == 1 {
            comm.receive(&mut [0u8], 0, 0)?;
            comm.abort("expected by the test");
            return Ok(());
        }
        let mut handles: Vec<_> = (0..10).map(|_| comm.all_reduce_async(vec![1u8], Op::Sum)).collect();
        comm.send(&[0u8], 1, 0)?;
        assert_error_contains(handles.remove(0).wait(), "expected by the test");
        Ok(())
    })
}

fn exit_with_incomplete_collective_fails() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let mut ranks = cluster.spawn_job(&[2], (), || {
        let comm = ringleader::join()?;
        if comm.rank() == 0 {
            drop(comm.all_reduce_async(vec![1u8], Op::Sum));
            std::process::exit(0);
        }
        ensure!(comm.receive(&mut [0u8], 0, 0).is_err());
        Ok(())
    })?;
    ranks.remove(0).assert_failure_contains(&["exited before an asynchronous call completed"])?;
    assert_all_succeed(ranks).map(drop)
}

fn rejected_eager_send_fails_close() -> Result<()> {
    run_pair(|| {
        const MISMATCH: &str = "rank 0 sent 3 x f32, but rank 1 expected 3 x i32";
        let comm = ringleader::join()?;
        if comm.rank() == 0 {
            comm.send(&[1.0f32; 3], 1, 0)?;
            wait_until("the failure", || comm.has_unreported_error().then_some(()))?;
            assert_error_contains(comm.close(), MISMATCH);
        } else {
            assert_error_contains(comm.receive(&mut [0i32; 3], 0, 0), MISMATCH);
        }
        Ok(())
    })
}

fn panic_in_waker_fails_other_transfers() -> Result<()> {
    struct PanickingWaker;
    impl std::task::Wake for PanickingWaker {
        fn wake(self: Arc<Self>) {
            panic!("expected by the test")
        }
    }
    run_pair(|| {
        let comm = ringleader::join()?;
        if comm.rank() == 1 {
            comm.barrier()?;
            comm.send(&[1u8], 0, 0)?;
            assert_error_contains(comm.receive(&mut [0u8], 0, 0), "panicked");
            return Ok(());
        }
        let [mut first, second] = [0, 1].map(|tag| comm.receive_async(vec![0u8], 1, tag));
        let waker = Waker::from(Arc::new(PanickingWaker));
        ensure!(Pin::new(&mut first).poll(&mut Context::from_waker(&waker)).is_pending());
        comm.barrier()?;
        assert_error_contains(second.wait(), "panicked");
        Ok(())
    })
}

fn cancelled_receive_does_not_hide_failed_send() -> Result<()> {
    let cluster = Cluster::new(1)?;
    let mut ranks = cluster.spawn_job(&[2], (), || {
        let mut comm = ringleader::join()?;
        if comm.rank() == 1 {
            ensure!(comm.barrier().is_err());
            return Ok(());
        }
        comm.set_timeout(std::time::Duration::from_secs(1));
        drop(comm.send_async(vec![0u8; 1 << 20], 1, 0));
        let receive = comm.receive_async(vec![0u8], 1, 0);
        drop(comm);
        assert_error_contains(receive.wait(), "closed before a message arrived");
        Ok(())
    })?;
    ranks.remove(0).assert_failure_contains(&["never reported", "timeout"])?;
    assert_all_succeed(ranks).map(drop)
}

fn unacknowledged_send_fails_close() -> Result<()> {
    for is_subgroup in [true, false] {
        let cluster =
            Cluster::new(1)?.with_env("RINGLEADER_LINK", "quic").with_env("RINGLEADER_DEAD_AFTER", 600);
        let mut ranks = cluster.spawn_job(&[2], is_subgroup, || {
            let world = Config::from_env()?.timeout(std::time::Duration::from_secs(3)).join()?;
            let comm =
                if get_rank_arguments() { world.group("subgroup", 0..2)?.unwrap() } else { world.clone() };
            comm.send_receive(&[0u8], 1 - comm.rank(), &mut [0u8], 1 - comm.rank(), 0)?;
            println!("connected");
            std::io::stdin().read_line(&mut String::new())?;
            comm.send(&[1u8], 1, 0)?;
            println!("closed with {:?}", comm.close());
            Ok(())
        })?;
        ranks.iter_mut().try_for_each(|rank| rank.wait_for_line("connected").map(drop))?;
        ranks[1].send_signal(rustix::process::Signal::STOP);
        ranks[0].write_line("")?;
        let line = ranks[0].wait_for_line("closed with")?;
        ensure!(line.contains("has not acknowledged the last messages"), "{line}");
    }
    Ok(())
}
