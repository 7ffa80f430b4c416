//! Simulates the coordinator and worker state machines on a virtual clock with seeded faults: delays,
//! dropped connections, partitions, crashes, graceful leaves and restarts.
//!
//! The faults stay within the design's fault model: at least one healthy rank always holds the state, and
//! a member of the newest epoch reconnects to a restarted coordinator within the grace period.

mod rank;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ringleader_coordinator::state::{Cluster, Effect, Event, SessionId, Settings, TICK_INTERVAL};
use ringleader_shared::ids::MemberId;
use ringleader_shared::limits::{COORDINATOR_IDLE_TIMEOUT, HEARTBEAT_INTERVAL, RECONNECT_GRACE_PERIOD};
use ringleader_shared::message::{ToCoordinator, ToWorker, WaitReason};

use rank::{GlobalHistory, SimulatedRank};

/// The `SIMULATION_SEEDS` environment variable overrides this count.
const DEFAULT_SEED_COUNT: u64 = 3000;
const FAULT_PHASE_DURATION: Duration = Duration::from_secs(30);
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// Number of randomly chosen message deliveries or rank steps between two ticks.
const ACTIONS_PER_TICK: usize = 24;

/// A worker's connection to the coordinator. `None` in either queue closes the connection.
#[derive(Default)]
struct SimulatedConnection {
    to_coordinator: VecDeque<Option<ToCoordinator>>,
    to_worker: VecDeque<Option<ToWorker>>,
    /// The term (restart count) of the coordinator that this connection was opened to.
    term: u128,
}

struct Node {
    rank: SimulatedRank,
    session: Option<SessionId>,
    /// The node neither sends nor receives messages before this time.
    partitioned_until: Duration,
    /// No fault is injected into the node before this time, so that it can restore a restarted coordinator.
    protected_until: Duration,
    last_message_time: Duration,
    last_heartbeat_time: Duration,
}

struct Simulation {
    rng: fastrand::Rng,
    now: Duration,
    coordinator: Option<(Cluster, Duration)>,
    restart_at: Duration,
    term: u128,
    connections: BTreeMap<SessionId, SimulatedConnection>,
    session_count: u64,
    nodes: Vec<Node>,
    member_count: u64,
    history: GlobalHistory,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut simulation = Self {
            rng: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            coordinator: None,
            restart_at: Duration::ZERO,
            term: 0,
            connections: BTreeMap::new(),
            session_count: 0,
            nodes: Vec::new(),
            member_count: 0,
            history: GlobalHistory::default(),
        };
        (0..4).for_each(|_| simulation.add_node(false));
        simulation
    }

    fn add_node(&mut self, is_joiner: bool) {
        self.member_count += 1;
        let (rank, zero) = (SimulatedRank::new(MemberId(self.member_count), is_joiner), Duration::ZERO);
        self.nodes.push(Node {
            rank,
            session: None,
            partitioned_until: zero,
            protected_until: zero,
            last_message_time: zero,
            last_heartbeat_time: zero,
        });
    }

    fn run_tick(&mut self, base_fault_period: u32) {
        self.now += TICK_INTERVAL;
        if self.coordinator.is_none() && self.now >= self.restart_at {
            self.term += 1;
            let settings = Settings { id_base: self.term << 32, dead_after: None, may_be_restart: true };
            self.coordinator = Some((Cluster::new(settings), self.now));
        }
        self.apply_coordinator_event(Event::Tick);
        for index in 0..self.nodes.len() {
            self.maintain_connection(index);
        }
        // Inject faults in bursts, so that some occur during a recovery.
        let mut fault_period = base_fault_period;
        for _ in 0..ACTIONS_PER_TICK {
            if fault_period > 0 && self.rng.u32(..fault_period) == 0 {
                self.inject_fault();
                fault_period = 12;
            }
            let index = self.rng.usize(..self.nodes.len());
            match self.rng.u32(..3) {
                0 => self.deliver_to_coordinator(),
                1 => self.deliver_to_worker(index),
                _ => self.advance_node(index),
            }
        }
        // Bound the message latency outside partitions by delivering queued messages at least every 300 ms.
        if self.rng.u32(..3) == 0 || self.now.as_millis().is_multiple_of(300) {
            for index in 0..self.nodes.len() {
                (0..8).for_each(|_| {
                    self.deliver_to_coordinator();
                    self.deliver_to_worker(index);
                });
            }
        }
    }

    fn maintain_connection(&mut self, index: usize) {
        let (now, node) = (self.now, &mut self.nodes[index]);
        let is_stale = node.session.is_some_and(|session| {
            self.connections.get(&session).is_none_or(|connection| connection.term != self.term)
        });
        let needs_connection =
            node.session.is_none() || (is_stale && now - node.last_message_time >= COORDINATOR_IDLE_TIMEOUT);
        if needs_connection && self.coordinator.is_some() && now >= node.partitioned_until && self.rng.bool()
        {
            self.session_count += 1;
            let to_coordinator =
                node.rank.membership.make_handshake_messages().into_iter().map(Some).collect();
            self.connections.insert(
                *node.session.insert(SessionId(self.session_count)),
                SimulatedConnection { to_coordinator, term: self.term, ..SimulatedConnection::default() },
            );
        }
        if now - node.last_heartbeat_time >= HEARTBEAT_INTERVAL {
            node.last_heartbeat_time = now;
            let mut messages = vec![ToCoordinator::Heartbeat(Box::default())];
            if node.rank.membership.wait_reason == Some(WaitReason::Majority) && self.rng.u32(..8) == 0 {
                let live_members: Vec<_> = self.nodes.iter().map(|node| node.rank.get_member_id()).collect();
                messages.extend(self.nodes[index].rank.detect_exits(&live_members));
            }
            self.send_to_coordinator(index, messages);
        }
    }

    fn send_to_coordinator(&mut self, index: usize, messages: impl IntoIterator<Item = ToCoordinator>) {
        if let Some(connection) =
            self.nodes[index].session.and_then(|session| self.connections.get_mut(&session))
        {
            connection.to_coordinator.extend(messages.into_iter().map(Some));
        }
    }

    fn deliver_to_coordinator(&mut self) {
        let is_partitioned = |session| {
            self.nodes.iter().any(|node| node.session == Some(session) && self.now < node.partitioned_until)
        };
        let pending_sessions = self.connections.iter().filter(|&(&session, connection)| {
            connection.term == self.term && !connection.to_coordinator.is_empty() && !is_partitioned(session)
        });
        let pending_sessions: Vec<_> = pending_sessions.map(|(&session, _)| session).collect();
        let Some(session) = self.rng.choice(pending_sessions) else { return };
        match self.connections.get_mut(&session).unwrap().to_coordinator.pop_front().unwrap() {
            Some(message) => self.apply_coordinator_event(Event::Message(session, message)),
            None => {
                self.connections.remove(&session);
                self.apply_coordinator_event(Event::Closed(session));
            }
        }
    }

    fn apply_coordinator_event(&mut self, event: Event) {
        let Some((cluster, start_time)) = &mut self.coordinator else { return };
        for effect in cluster.handle_event(event, self.now - *start_time) {
            let (session, message) = match effect {
                Effect::Send(session, message) => (session, Some(message)),
                Effect::Close(session) => (session, None),
                Effect::UpdateView(..) | Effect::Log(..) => continue,
            };
            if let Some(ToWorker::Epoch(plan)) = &message {
                self.history.record_plan(plan);
            }
            self.connections
                .get_mut(&session)
                .into_iter()
                .for_each(|connection| connection.to_worker.push_back(message.clone()));
        }
    }

    fn deliver_to_worker(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let connection = node
            .session
            .filter(|_| self.now >= node.partitioned_until)
            .and_then(|session| self.connections.get_mut(&session));
        match connection.and_then(|connection| connection.to_worker.pop_front()) {
            Some(Some(message)) => {
                node.last_message_time = self.now;
                node.rank.membership.handle_message(message);
            }
            Some(None) => self.close_connection(index),
            None => {}
        }
    }

    fn close_connection(&mut self, index: usize) {
        if let Some(connection) =
            self.nodes[index].session.take().and_then(|session| self.connections.get_mut(&session))
        {
            connection.to_coordinator.push_back(None);
        }
    }

    fn advance_node(&mut self, index: usize) {
        if self.nodes[index].rank.has_exited {
            self.remove_node(index);
            return self.add_node(true);
        }
        let node = &mut self.nodes[index];
        let messages =
            node.rank.perform_actions(&mut self.history, self.now >= node.partitioned_until, &mut self.rng);
        self.send_to_coordinator(index, messages);
    }

    fn remove_node(&mut self, index: usize) {
        self.close_connection(index);
        self.nodes.remove(index);
    }

    /// Returns the indices of the nodes that hold the newest state and keep it unless a fault is injected.
    fn find_stable_state_holders(&self) -> Vec<usize> {
        let is_stable_holder = |node: &Node| {
            // An eviction may still be in flight for a recently partitioned node.
            let is_connection_stable = node.partitioned_until.is_zero()
                || self.now > node.partitioned_until + RECONNECT_GRACE_PERIOD;
            is_connection_stable && node.rank.has_current_state(&self.history)
        };
        (0..self.nodes.len()).filter(|&index| is_stable_holder(&self.nodes[index])).collect()
    }

    fn inject_fault(&mut self) {
        let (index, state_holders) = (self.rng.usize(..self.nodes.len()), self.find_stable_state_holders());
        let can_inject_fault = self.now >= self.nodes[index].protected_until
            && state_holders.iter().any(|&holder_index| holder_index != index);
        let fault_duration = Duration::from_millis(self.rng.u64(..7000));
        match self.rng.u32(..8) {
            0 | 1 if can_inject_fault => self.remove_node(index),
            2 if can_inject_fault => {
                let leave_message = self.nodes[index].rank.make_leave_message();
                self.send_to_coordinator(index, leave_message);
                self.remove_node(index);
            }
            3 if can_inject_fault => self.nodes[index].partitioned_until = self.now + fault_duration,
            // Drop the connection and its in-flight messages to the coordinator.
            4 if can_inject_fault => {
                self.nodes[index]
                    .session
                    .and_then(|session| self.connections.get_mut(&session))
                    .into_iter()
                    .for_each(|connection| connection.to_coordinator.clear());
                self.close_connection(index);
                self.nodes[index].partitioned_until = self.nodes[index].partitioned_until.max(self.now);
            }
            5 if !state_holders.is_empty() && self.coordinator.is_some() => {
                self.crash_coordinator(state_holders[0], fault_duration / 2)
            }
            _ if self.nodes.len() < 6 => self.add_node(!self.history.is_empty()),
            _ => {}
        }
    }

    /// Crashes the coordinator for `outage`. Some of its in-flight messages are still delivered, and some
    /// workers do not observe their connection closing.
    fn crash_coordinator(&mut self, protected_index: usize, outage: Duration) {
        (self.coordinator, self.restart_at) = (None, self.now + outage);
        self.nodes[protected_index].protected_until = self.restart_at + RECONNECT_GRACE_PERIOD;
        for connection in self.connections.values_mut() {
            connection.to_worker.truncate(self.rng.usize(..=connection.to_worker.len()));
            connection.to_worker.extend((self.rng.u32(..4) > 0).then_some(None));
        }
    }
}

fn run_simulation(seed: u64) -> GlobalHistory {
    let mut simulation = Simulation::new(seed);
    while simulation.now < FAULT_PHASE_DURATION {
        simulation.run_tick(600);
    }
    while simulation.nodes.len() < 3 {
        simulation.add_node(true);
    }
    let initial_commit_count = simulation.history.get_commit_count();
    while simulation
        .nodes
        .iter()
        .filter(|node| node.rank.get_commit_count() > initial_commit_count + 3)
        .count()
        < simulation.nodes.len().min(5)
    {
        assert!(
            simulation.now < FAULT_PHASE_DURATION + RECOVERY_TIMEOUT,
            "no progress after the faults stopped"
        );
        simulation.run_tick(0);
    }
    simulation.history
}

#[test]
fn job_stays_consistent_under_faults_and_recovers_afterwards() {
    let (mut epoch_count, mut decision_counts) = (0, [0; 2]);
    let seed_count = std::env::var("SIMULATION_SEEDS")
        .map_or(DEFAULT_SEED_COUNT, |seed_count| seed_count.parse().unwrap());
    for seed in 0..seed_count {
        let history =
            std::panic::catch_unwind(|| run_simulation(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
        epoch_count += history.get_epoch_count();
        decision_counts = [0, 1]
            .map(|decision_index| decision_counts[decision_index] + history.decision_counts[decision_index]);
    }
    // Verify that the faults caused enough epoch changes and interrupted commits of both kinds.
    assert!(
        epoch_count > 3 * seed_count as usize
            && decision_counts.iter().all(|&count| count > seed_count as usize / 10),
        "too few faults took effect: {epoch_count} epochs, commit decisions {decision_counts:?}"
    );
    println!(
        "{seed_count} seeds, {epoch_count} epochs; interrupted commits: {} rolled back, {} committed",
        decision_counts[0], decision_counts[1]
    );
}
