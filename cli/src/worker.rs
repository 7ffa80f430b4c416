//! `ringleader worker`: a rank that runs collectives in a loop and verifies their results.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ringleader::{Communicator, DType, Epoch, Error, Op};

use crate::flags::SettingFlags;
use crate::output::print_line;
use crate::signals::{self, SignalSet};
use crate::workload::{Operation, Workload};

const OPERATIONS: [Operation; 4] =
    [Operation::AllReduce, Operation::AllGather, Operation::ReduceScatter, Operation::Broadcast];

/// Time that the current step has to complete after a stop request, before it is interrupted.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// Ranks of an elastic job whose `--duration` deadlines fall within this window leave at the same step.
const LEAVE_COALESCING_WINDOW: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Leave the job this long after joining. By default, run until a termination signal is received.
    #[arg(long, value_name = "TIME", value_parser = ringleader::parse_duration)]
    duration: Option<Duration>,
    /// The buffer size of each collective, in bytes.
    #[arg(long, default_value = "1M", value_parser = ringleader::parse_size)]
    size: usize,
    /// The delay between steps. By default there is none.
    #[arg(long, value_name = "TIME", value_parser = ringleader::parse_duration)]
    pause: Option<Duration>,
    #[command(flatten)]
    flags: SettingFlags,
}

/// The worker's stop triggers: a termination signal, or the `--duration` deadline.
#[derive(Default)]
struct StopCondition {
    signal_time: OnceLock<Instant>,
    deadline: OnceLock<Instant>,
    is_elastic: OnceLock<bool>,
}

impl StopCondition {
    fn should_stop_within(&self, window: Duration) -> bool {
        self.signal_time.get().is_some()
            || self.deadline.get().is_some_and(|&deadline| Instant::now() + window >= deadline)
    }

    /// Returns whether the shutdown grace period has expired. In a fixed job only a signal, never the
    /// deadline, interrupts a step in progress, because that step may be about to report a failure.
    fn should_interrupt_step(&self) -> bool {
        let deadline = self.deadline.get().filter(|_| self.is_elastic.get() == Some(&true));
        self.signal_time.get().or(deadline).is_some_and(|time| time.elapsed() > SHUTDOWN_GRACE_PERIOD)
    }
}

pub fn main(args: &Args) -> Result<u8> {
    let (termination_signals, stop_condition) =
        (SignalSet::block_signals(&signals::TERMINATION_SIGNALS), Arc::new(StopCondition::default()));
    let (signal_condition, interrupt_condition) = (stop_condition.clone(), stop_condition.clone());
    std::thread::spawn(move || {
        termination_signals.wait_for_signal();
        signal_condition.signal_time.get_or_init(Instant::now);
    });
    let mut comm =
        args.flags.build_config()?.interrupt(move || interrupt_condition.should_interrupt_step()).join()?;
    let is_elastic = *stop_condition.is_elastic.get_or_init(|| comm.capabilities().elastic);
    if let Some(deadline) = args.duration.and_then(|duration| Instant::now().checked_add(duration)) {
        stop_condition.deadline.get_or_init(|| deadline);
    }

    let (mut step_count, mut epoch_workloads) = (0usize, None);
    loop {
        let result = comm.step(&mut step_count, |comm, &step| {
            check_collectives(comm, step, args.size, &mut epoch_workloads)?;
            let mut is_stop_requested = [stop_condition.should_stop_within(Duration::ZERO)];
            comm.all_reduce(&mut is_stop_requested, Op::Or)?;
            anyhow::Ok(is_stop_requested[0])
        });
        let is_stop_requested = match result {
            Err(error) if matches!(error.downcast_ref(), Some(Error::Interrupted)) => break,
            result => result?,
        };
        step_count += 1;
        if is_stop_requested && (!is_elastic || stop_condition.should_stop_within(LEAVE_COALESCING_WINDOW)) {
            break;
        }
        let pause_start = Instant::now();
        while let Some(remaining) = args
            .pause
            .and_then(|pause| pause.checked_sub(pause_start.elapsed()))
            .filter(|_| !stop_condition.should_stop_within(Duration::ZERO))
        {
            std::thread::sleep(remaining.min(SHUTDOWN_GRACE_PERIOD / 5));
        }
    }
    print_line(format_args!("done: steps={step_count} wrong=0"))?;
    Ok(0)
}

fn check_collectives(
    comm: &Communicator,
    step: usize,
    byte_count: usize,
    epoch_workloads: &mut Option<(Epoch, Vec<Workload>)>,
) -> Result<()> {
    if epoch_workloads.as_ref().is_none_or(|(epoch, _)| *epoch != comm.epoch()) {
        print_line(format_args!(
            "epoch={} rank={} world={} step={step}",
            comm.epoch(),
            comm.rank(),
            comm.size()
        ))?;
        let workloads =
            OPERATIONS.iter().map(|&operation| Workload::new(operation, DType::F32, byte_count, comm));
        *epoch_workloads = Some((comm.epoch(), workloads.collect::<Result<_, _>>()?));
    }
    for (operation, workload) in
        OPERATIONS.iter().zip(epoch_workloads.iter_mut().flat_map(|(_, workloads)| workloads))
    {
        workload.fill_input(step)?;
        workload.run_collective(comm)?;
        let mismatch_count = workload.count_mismatches()?;
        ensure!(
            mismatch_count == 0,
            "{mismatch_count} elements of the {operation} in step {step} differ from their expected values on rank {}",
            comm.rank()
        );
    }
    Ok(())
}
