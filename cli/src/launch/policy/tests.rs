use std::assert_matches;
use std::os::unix::process::ExitStatusExt;

use Observer::{Launcher, Sentinel, Supervisor, Terminal};
use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1};

use super::*;

const GRACE_PERIOD: Duration = Duration::from_mins(5);

/// A policy with a virtual clock and three ranks, whose PIDs equal their ranks.
struct Simulation {
    policy: Policy,
    now: Instant,
    job: JobSummary,
}

impl Simulation {
    fn new(world_size: &str, max_restarts: u32) -> Self {
        let world_size = world_size.parse().unwrap();
        let options = PolicyOptions {
            grace_period: GRACE_PERIOD,
            max_restarts,
            world_size,
            first_rank: Some(0),
            is_multi_node: false,
        };
        let job = JobSummary {
            world_size,
            has_ended: false,
            failure: None,
            member_pids: vec![0, 1],
            disconnect_times: Vec::new(),
        };
        let mut simulation = Self { policy: Policy::new(options, 0), now: Instant::now(), job };
        for pid in 0..3 {
            simulation.send_event(Event::RankStarted {
                local_rank: pid as usize,
                pid,
                is_replacement: false,
            });
        }
        simulation
    }

    fn send_event(&mut self, event: Event) -> Vec<Effect> {
        self.policy.handle_event(event, self.now)
    }

    fn send_signal(&mut self, signal: i32, observer: Observer) -> Vec<Effect> {
        self.send_event(Event::Signal { signal, observer })
    }

    fn exit_rank(&mut self, pid: u32, exit_code: i32) -> Vec<Effect> {
        let (status, job) = (ExitStatus::from_raw(exit_code << 8), Some(self.job.clone()));
        self.send_event(Event::RankExited { pid, status, job })
    }

    fn exit_all_ranks(&mut self, exit_code: i32) {
        for pid in Vec::from_iter(self.policy.running_ranks.keys().copied()) {
            assert_eq!(self.exit_rank(pid, exit_code), []);
        }
    }

    fn advance_time(&mut self, duration: Duration) -> Vec<Effect> {
        self.now += duration;
        self.send_event(Event::Tick { job: Some(self.job.clone()) })
    }
}

#[test]
fn signal_is_relayed_once_to_processes_that_lack_it() {
    for (observers, recipients) in [
        (&[Launcher][..], Recipients::NoRanks),
        (&[Supervisor], Recipients::NoRanks),
        (&[Supervisor, Launcher], Recipients::NoRanks),
        (&[Terminal], Recipients::ProcessGroup),
        (&[Launcher, Sentinel, Launcher], Recipients::ProcessGroup),
        (&[Sentinel, Supervisor, Launcher], Recipients::AllProcesses),
    ] {
        let terminate = Effect::TerminateRanks { signal: SIGINT, recipients, signal_if_suspended: SIGCONT };
        for (signal, expected) in
            [(SIGINT, terminate), (SIGUSR1, Effect::NotifyRanks { signal: SIGUSR1, recipients })]
        {
            let mut simulation = Simulation::new("3", 0);
            observers.iter().for_each(|&observer| assert_eq!(simulation.send_signal(signal, observer), []));
            assert_eq!(simulation.advance_time(RELAY_DELAY), [expected], "{observers:?}");
            assert_eq!(simulation.advance_time(GRACE_PERIOD / 2), []);
        }
    }
}

#[test]
fn only_deliberate_second_signal_kills() {
    for (signal, observers, delay_ms, should_kill) in [
        (SIGINT, [Terminal, Terminal], 0, true),
        (SIGINT, [Terminal, Launcher], 10, false),
        (SIGINT, [Launcher, Launcher], 300, true),
        (SIGTERM, [Launcher, Launcher], 900, false),
        (SIGTERM, [Launcher, Launcher], 1000, true),
        (SIGTERM, [Launcher, Supervisor], 3000, false),
        (SIGTERM, [Supervisor, Launcher], 3000, false),
        (SIGHUP, [Launcher, Launcher], 3000, false),
    ] {
        let mut simulation = Simulation::new("3", 0);
        simulation.send_signal(signal, observers[0]);
        simulation.advance_time(Duration::from_millis(delay_ms));
        let effects = simulation.send_signal(signal, observers[1]);
        assert_eq!(effects.contains(&Effect::KillRanks), should_kill, "{signal} {observers:?} {delay_ms}");
    }
}

#[test]
fn expired_grace_period_is_not_success() {
    let mut simulation = Simulation::new("3", 0);
    simulation.send_signal(SIGTERM, Launcher);
    simulation.advance_time(RELAY_DELAY);
    simulation.exit_all_ranks(0);
    assert_eq!(simulation.policy.get_outcome(None), (None, 0));
    assert!(!simulation.policy.is_finished(simulation.now + GRACE_PERIOD / 2, || true));
    assert_matches!(simulation.advance_time(GRACE_PERIOD)[..], [Effect::KillRanks, Effect::PrintMessage(_)]);
    assert!(simulation.policy.is_finished(simulation.now, || true));
    assert_eq!(simulation.policy.get_outcome(None), (None, 143));
}

#[test]
fn failure_terminates_other_ranks_with_grace_period() {
    let mut simulation = Simulation::new("3", 0);
    assert_eq!(simulation.exit_rank(1, 7), []);
    assert_matches!(
        simulation.advance_time(ERROR_REPORT_DELAY)[..],
        [Effect::TerminateRanks { signal: SIGTERM, signal_if_suspended: SIGKILL, .. }]
    );
    assert_eq!(simulation.advance_time(GRACE_PERIOD / 2), []);
    assert!(simulation.advance_time(GRACE_PERIOD / 2).contains(&Effect::KillRanks));
    simulation.exit_all_ranks(1);
    assert_eq!(simulation.policy.get_outcome(None), (Some("rank 1 (pid 1) exited with status 7".into()), 7));
}

#[test]
fn signal_after_failure_is_not_relayed_and_prevents_restart() {
    let mut simulation = Simulation::new("3", 1);
    simulation.exit_rank(1, 7);
    simulation.advance_time(ERROR_REPORT_DELAY);
    assert_eq!(simulation.send_signal(SIGTERM, Launcher), []);
    assert_eq!(simulation.advance_time(RELAY_DELAY), []);
    assert_eq!(simulation.policy.get_outcome(None), (None, 7));
}

#[test]
fn descendants_of_successful_ranks_wait_only_for_late_signal() {
    let mut simulation = Simulation::new("3", 0);
    simulation.exit_all_ranks(0);
    let Simulation { policy, now, .. } = simulation;
    assert!(policy.is_finished(now, || false) && !policy.is_finished(now, || true));
    assert!(policy.is_finished(now + RELAY_DELAY, || true));
}

#[test]
fn elastic_job_replaces_then_shrinks_then_fails() {
    let mut simulation = Simulation::new("2:3", 1);
    assert_matches!(simulation.exit_rank(2, 1)[..], [_, Effect::ReplaceRank { local_rank: 2 }]);
    simulation.send_event(Event::RankStarted { local_rank: 2, pid: 3, is_replacement: true });
    assert_matches!(simulation.exit_rank(3, 1)[..], [Effect::PrintMessage(_)]);
    assert!(simulation.policy.is_healthy());
    assert_eq!(simulation.exit_rank(0, 5), []);
    assert_matches!(simulation.policy.get_outcome(None), (Some(_), 5));
}

#[test]
fn evicted_suspended_rank_is_killed_after_job_ends() {
    let mut simulation = Simulation::new("2:3", 0);
    simulation.send_event(Event::RankSuspended { pid: 2, is_suspended: true });
    (0..2).for_each(|pid| assert_eq!(simulation.exit_rank(pid, 0), []));
    assert_eq!(simulation.advance_time(RELAY_DELAY), []);
    simulation.job.has_ended = true;
    assert_eq!(simulation.advance_time(RELAY_DELAY), [Effect::KillRanks]);
    simulation.exit_all_ranks(1);
    assert_eq!(simulation.policy.get_outcome(None), (None, 0));
}
