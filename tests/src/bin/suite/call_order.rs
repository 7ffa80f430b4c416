//! Calls that look alike but are not the same call: those of several threads or tasks, and those whose
//! differences lie outside the count and the element type.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use ringleader::{Backend, Buffer, BufferMut, Call, Communicator, Config, Error, Op, Task};
use ringleader_tests::wait_until;

use crate::unreported_errors::{assert_error_contains, run_pair};
use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests:
        overlapping_blocking_collectives_fail_group, consecutive_threads_may_share_group,
        labels_detect_reordered_calls, counts_and_shape_do_not_cancel, complex_and_real_elements_mismatch,
        uneven_all_to_all_is_verified_for_plug_in, interrupt_ends_wait_behind_another_thread,
    );
}

/// Returns a new group that both ranks have finished creating, so that a failure cannot overtake its creation.
fn create_group(comm: &Communicator, name: &str) -> Result<Communicator> {
    let group = comm.group(name, 0..2)?.unwrap();
    comm.barrier()?;
    Ok(group)
}

fn overlapping_blocking_collectives_fail_group() -> Result<()> {
    run_pair(|| {
        const REASON: &str = "two threads made blocking collectives";
        let comm = ringleader::join()?;
        let group = create_group(&comm, "subgroup")?;
        if comm.rank() == 0 {
            std::thread::scope(|scope| {
                scope.spawn(|| assert_error_contains(group.all_reduce(&mut [1u32], Op::Sum), REASON));
                wait_until("the first call", || (group.status().active_calls == 1).then_some(())).unwrap();
                assert_error_contains(group.all_reduce(&mut [100u32], Op::Sum), REASON);
            });
        } else {
            assert_error_contains(group.receive(&mut [0u8], 0, 0), REASON);
            assert_error_contains(group.all_reduce(&mut [100u32], Op::Sum), REASON);
        }
        Ok(comm.barrier()?)
    })
}

fn consecutive_threads_may_share_group() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        for value in 0..20u32 {
            let (handle, mut sum) = (comm.all_reduce_async(vec![value], Op::Max), [value]);
            std::thread::scope(|scope| scope.spawn(|| comm.all_reduce(&mut sum, Op::Sum)).join().unwrap())?;
            ensure!(sum == [2 * value] && handle.wait()? == [value]);
        }
        Ok(comm.close()?)
    })
}

fn labels_detect_reordered_calls() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        let group = create_group(&comm, "subgroup")?;
        match comm.rank() {
            0 => group.with_label("loss").barrier()?,
            _ => group.with_label("other").run(Call::barrier().label("loss"))?,
        }
        comm.barrier()?;
        let label = ["loss", "accuracy"][comm.rank()];
        assert_error_contains(group.with_label(label).all_reduce_async(vec![1u32], Op::Sum).wait(), "label");
        Ok(comm.barrier()?)
    })
}

fn counts_and_shape_do_not_cancel() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        let counts = [[3, 1], [1, 3]][comm.rank()];
        let mut output = [0u8; 4];
        let call = Call::all_gather(&[1u8; 3], &mut output).counts(&counts).shape(&counts);
        assert_error_contains(create_group(&comm, "subgroup")?.run(call), "ranks disagree");
        Ok(comm.barrier()?)
    })
}

fn complex_and_real_elements_mismatch() -> Result<()> {
    run_pair(|| {
        let comm = ringleader::join()?;
        let (is_complex, mut values, mut others) = (comm.rank() == 0, [1.0f32; 8], [1.0f32; 8]);
        let result = create_group(&comm, "single")?
            .all_reduce(BufferMut::from(&mut values).with_complex(is_complex), Op::Sum);
        assert_error_contains(result, "complex");
        let tensors = [BufferMut::from(&mut values), BufferMut::from(&mut others).with_complex(is_complex)];
        assert_error_contains(create_group(&comm, "fused")?.all_reduce_many(tensors, Op::Sum), "complex");
        let group = create_group(&comm, "message")?;
        let result = match is_complex {
            true => group.send(Buffer::from(&values).with_complex(true), 1, 0).and_then(|()| group.barrier()),
            false => group.receive(&mut values, 0, 0).map(drop),
        };
        assert_error_contains(result, "sent 4 x complex f32, but rank 1 expected 8 x f32");
        Ok(comm.barrier()?)
    })
}

fn uneven_all_to_all_is_verified_for_plug_in() -> Result<()> {
    /// Accepts any all-to-all, as a library that compares nothing would.
    struct UncheckedBackend;
    impl Backend for UncheckedBackend {
        fn run(&mut self, task: &mut Task<'_, '_>) -> ringleader::Result<()> {
            if task.receive_counts().is_some() { Ok(()) } else { task.run_native() }
        }
    }
    run_pair(|| {
        let comm = Config::from_env()?.plug_in("unchecked", |_| Ok(Box::new(UncheckedBackend))).join()?;
        let group = create_group(&comm, "subgroup")?;
        group.run(Call::all_to_all(&[0u8; 2], &mut [0u8; 2]).counts(&[1, 1]).receive_counts(&[1, 1]))?;
        comm.barrier()?;
        let (receive_counts, mut output) = ([1 + comm.rank(), 1], vec![0u8; 2 + comm.rank()]);
        let result = group
            .run(Call::all_to_all(&[0u8; 2], &mut output).counts(&[1, 1]).receive_counts(&receive_counts));
        assert_error_contains(result, "rank 0 sent 1 x u8, but rank 1 expected 2 x u8");
        Ok(comm.barrier()?)
    })
}

fn interrupt_ends_wait_behind_another_thread() -> Result<()> {
    thread_local! {
        static IS_INTERRUPTED: AtomicBool = const { AtomicBool::new(false) };
    }
    run_pair(|| {
        let comm = Config::from_env()?.interrupt(|| IS_INTERRUPTED.with(|flag| flag.load(Relaxed))).join()?;
        let group = create_group(&comm, "subgroup")?;
        if comm.rank() == 0 {
            std::thread::scope(|scope| {
                // Rank 1 never makes this call.
                scope.spawn(|| assert_error_contains(group.barrier(), "interrupted"));
                wait_until("the first call", || (group.status().active_calls == 1).then_some(())).unwrap();
                IS_INTERRUPTED.with(|flag| flag.store(true, Relaxed));
                let receive = group.receive_async(vec![0u8], 1, 0);
                assert!(matches!(receive.wait(), Err(Error::Interrupted)));
                assert!(matches!(group.gpu().err(), Some(Error::Interrupted)));
                IS_INTERRUPTED.with(|flag| flag.store(false, Relaxed));
            });
        }
        Ok(comm.barrier()?)
    })
}
