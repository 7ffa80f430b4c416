//! Supervises this node's ranks: turns process and signal activity into events for the [`Policy`], and
//! applies its effects.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringleader::{Config, Failure};
use ringleader_shared::timer::ActiveTimer;

use super::args::Args;
use super::forwarder::spawn_output_forwarder;
use super::nodes::{NodeAssignment, Rendezvous};
use super::policy::{Effect, Event, Policy, PolicyOptions};
use super::process_tree::{self, ChildStateChange, ProcessTree};
use super::rank_command::{RankSlot, build_rank_command};
use super::root_cause::{JobSummary, describe_exit_status};
use super::signal_relay::SignalRelay;
use crate::output::{Stream, print_message};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs the job, restarting it up to `args.max_restarts` times, and returns the launcher's exit code.
pub fn supervise_job(args: &Args, process_tree: ProcessTree) -> Result<u8> {
    let (local_world_size, rendezvous) =
        (args.ranks.resolve_count()?, Rendezvous::start_or_locate_coordinator(args)?);
    if let Some(address) = rendezvous.server.as_ref().and_then(|server| server.get_http_address()) {
        print_message(format_args!("the status page is at http://{address}/"));
    }
    // The launchers' communicator inherits only the settings that affect connectivity.
    let mut config =
        Config::default().interrupt(move || process_tree.poll_termination_signal(Duration::ZERO));
    for name in ["timeout", "dead_after", "link", "port"] {
        config = args
            .flags
            .get_value(name)
            .into_iter()
            .try_fold(config, |config, value| config.set(name, &value))?;
    }
    let mut restart_count = 0;
    loop {
        let assignment = rendezvous.assign_ranks(local_world_size, args.nodes, config.clone())?;
        let options = PolicyOptions {
            grace_period: args.get_grace_period(),
            max_restarts: args.max_restarts,
            world_size: assignment.world_size,
            first_rank: assignment.get_global_rank(0),
            is_multi_node: args.nodes.is_some(),
        };
        let mut attempt = JobAttempt {
            args,
            process_tree,
            rendezvous: &rendezvous,
            assignment,
            local_world_size: local_world_size.max(),
            policy: Policy::new(options, restart_count),
            signal_relay: SignalRelay::new(process_tree, &args.program),
            output_threads: Vec::new(),
            start_time: Instant::now(),
            uptime: ActiveTimer::default(),
        };
        attempt.run_ranks()?;
        let (root_cause, exit_code) = attempt.policy.get_outcome(attempt.get_job_summary().as_ref());
        let Some(root_cause) = root_cause else { return Ok(exit_code) };
        print_message(&root_cause);
        attempt.assignment.launcher_comm.iter().for_each(|launcher_comm| launcher_comm.abort(&root_cause));
        let Some(message) = attempt.policy.try_consume_restart("restarting all ranks") else {
            return Ok(exit_code);
        };
        print_message(message);
        restart_count = attempt.policy.get_restart_count();
    }
}

struct JobAttempt<'a> {
    args: &'a Args,
    process_tree: ProcessTree,
    rendezvous: &'a Rendezvous,
    assignment: NodeAssignment,
    /// The number of ranks that this node starts.
    local_world_size: usize,
    policy: Policy,
    signal_relay: SignalRelay,
    output_threads: Vec<JoinHandle<()>>,
    start_time: Instant,
    uptime: ActiveTimer,
}

impl JobAttempt<'_> {
    /// Spawns the ranks, and returns when they and their descendants have exited and their output is written.
    fn run_ranks(&mut self) -> Result<()> {
        let result = self.monitor_ranks();
        process_tree::kill_descendants();
        for thread in self.output_threads.drain(..) {
            anyhow::ensure!(thread.join().is_ok(), "an output thread panicked");
        }
        result?;
        self.dispatch_signals(Duration::ZERO)?;
        if self.policy.is_healthy() { self.wait_for_other_nodes() } else { Ok(()) }
    }

    /// Returns the policy's clock, which stands still while the launcher is suspended.
    fn get_active_time(&self) -> Instant {
        self.start_time + self.uptime.get_elapsed()
    }

    fn monitor_ranks(&mut self) -> Result<()> {
        for local_rank in 0..self.local_world_size {
            // A rank must not start after a signal, because it would count as a recipient.
            self.dispatch_signals(Duration::ZERO)?;
            if self.policy.is_healthy() {
                self.spawn_rank(local_rank, false)?;
            }
        }
        while !self
            .policy
            .is_finished(self.get_active_time(), || !self.signal_relay.read_rank_trees().is_empty())
        {
            self.dispatch_signals(POLL_INTERVAL)?;
            for (signal, observer) in self.signal_relay.poll_sentinels() {
                self.dispatch_event(Event::Signal { signal, observer })?;
            }
            for (pid, change) in std::iter::from_fn(process_tree::poll_child_state) {
                match change {
                    ChildStateChange::Suspended(is_suspended) => {
                        self.dispatch_event(Event::RankSuspended { pid, is_suspended })?
                    }
                    ChildStateChange::Exited(status) => self.handle_child_exit(pid, status)?,
                }
            }
            if let Some(error) = self
                .assignment
                .launcher_comm
                .as_ref()
                .and_then(|launcher_comm| launcher_comm.status().last_error)
            {
                self.dispatch_event(Event::RemoteFailure(describe_remote_failure(&error)))?;
            }
            let job = self.policy.has_only_suspended_ranks().then(|| self.get_job_summary()).flatten();
            self.dispatch_event(Event::Tick { job })?;
            self.signal_relay.continue_termination();
        }
        Ok(())
    }

    /// Blocks until all nodes finish, because success requires all of them and they need the coordinator.
    fn wait_for_other_nodes(&mut self) -> Result<()> {
        match self.assignment.launcher_comm.as_ref().map(|launcher_comm| launcher_comm.barrier()) {
            None | Some(Ok(()) | Err(ringleader::Error::Interrupted)) => {}
            Some(Err(error)) => self.dispatch_event(Event::RemoteFailure(describe_remote_failure(&error)))?,
        }
        while self.assignment.numbering.is_none()
            && self.get_job_summary().is_some_and(|job| !job.has_ended)
            && !self.process_tree.poll_termination_signal(POLL_INTERVAL)
        {}
        Ok(())
    }

    /// Returns the coordinator's view of the job, or `None` if the coordinator is not in this process.
    fn get_job_summary(&self) -> Option<JobSummary> {
        let job = self.rendezvous.server.as_ref()?.get_job_view(&self.rendezvous.job)?;
        Some(JobSummary {
            world_size: job.world_size,
            has_ended: job.has_ended,
            member_pids: job.ranks.iter().map(|rank| rank.identity.pid).collect(),
            disconnect_times: job.ranks.iter().map(|rank| rank.loss_time).collect(),
            failure: job.failure,
        })
    }

    /// Waits up to `timeout` for a signal or a child's state change, and dispatches all queued signals.
    fn dispatch_signals(&mut self, mut timeout: Duration) -> Result<()> {
        while let Some((signal, observer)) = self.process_tree.poll_signal(std::mem::take(&mut timeout)) {
            self.dispatch_event(Event::Signal { signal, observer })?;
        }
        Ok(())
    }

    fn handle_child_exit(&mut self, pid: u32, status: ExitStatus) -> Result<()> {
        self.signal_relay.handle_child_exit(pid, status.signal().is_some());
        let mut job = None;
        if let Some(server) = &self.rendezvous.server
            && self.policy.is_rank_failure(pid, status)
        {
            let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
            server.report_exit(&hostname, pid, format!("it {}", describe_exit_status(status)));
            job = self.get_job_summary();
        }
        self.dispatch_event(Event::RankExited { pid, status, job })
    }

    fn dispatch_event(&mut self, event: Event) -> Result<()> {
        self.uptime.advance_to(Instant::now());
        for effect in self.policy.handle_event(event, self.get_active_time()) {
            match effect {
                Effect::ReplaceRank { local_rank } => self.spawn_rank(local_rank, true)?,
                Effect::NotifyRanks { signal, recipients } => {
                    self.signal_relay.notify_ranks(signal, recipients)
                }
                Effect::TerminateRanks { signal, recipients, signal_if_suspended } => {
                    self.signal_relay.terminate_ranks(signal, recipients, signal_if_suspended)
                }
                // Their descendants are killed when the attempt finishes.
                Effect::KillRanks => self.signal_relay.kill_ranks(),
                // On another thread, so that a stalled reader cannot delay signals and deadlines.
                Effect::PrintMessage(message) => {
                    self.output_threads.push(std::thread::Builder::new().spawn(|| print_message(message))?)
                }
            }
        }
        Ok(())
    }

    fn spawn_rank(&mut self, local_rank: usize, is_replacement: bool) -> Result<()> {
        let (local_world_size, restart_count) = (self.local_world_size, self.policy.get_restart_count());
        let mut command = build_rank_command(
            self.args,
            RankSlot { local_rank, local_world_size, is_replacement, restart_count },
            self.assignment.build_environment(self.rendezvous, local_rank, local_world_size),
        );
        let mut child = self
            .process_tree
            .spawn_child(&mut command)
            .with_context(|| format!("cannot start {:?}", self.args.program[0]))?;
        self.signal_relay.add_rank(child.id(), is_replacement);
        self.output_threads.retain(|thread| !thread.is_finished());
        if let (Some(stdout), Some(stderr)) = (child.stdout.take(), child.stderr.take()) {
            let rank = self.assignment.get_global_rank(local_rank);
            let prefix = rank.map_or(format!("[local {local_rank}] "), |rank| format!("[{rank}] "));
            self.output_threads.push(spawn_output_forwarder(prefix.clone(), stdout, Stream::Stdout)?);
            self.output_threads.push(spawn_output_forwarder(prefix, stderr, Stream::Stderr)?);
        }
        self.dispatch_event(Event::RankStarted { local_rank, pid: child.id(), is_replacement })
    }
}

/// Describes `error` of the launchers' communicator: another node's launcher has aborted or disconnected.
fn describe_remote_failure(error: &ringleader::Error) -> String {
    match error.failure() {
        Some(Failure::Aborted(node, reason)) => format!("{reason}, on {}", node.hostname),
        _ => format!("lost the connection to another node's launcher: {error}"),
    }
}
