//! Tests of the state machine, on a virtual clock.

use ringleader_shared::call::{Operation, Signature};
use ringleader_shared::failure::{Death, Failure};
use ringleader_shared::ids::{GroupId, HostId, MemberId, Rank};
use ringleader_shared::launch::{LaunchConflict, UnnamedLaunch};
use ringleader_shared::message::{
    CommitState, EpochMessage, GroupProgress, Heartbeat, LeaveMessage, MembershipEvent, WaitReason,
};
use ringleader_shared::plan::{LinkChoice, Member, Plan};

use ringleader_shared::report::Health;

use super::*;

/// A [`Cluster`] and the messages that it has sent. Worker `n` has session `n` and member id `n`.
struct TestCluster {
    cluster: Cluster,
    now: Duration,
    sent: Vec<(u64, ToWorker)>,
}

fn make_join_request(worker: u64, world_size: &str) -> JoinRequest {
    let member = Member {
        id: MemberId(worker),
        hostname: Text("host".into()),
        pid: 100 + worker as u32,
        host: HostId(0),
        kernel_id: 0,
        cores: vec![1],
        zone: Text::default(),
        link: LinkChoice::Auto,
        hosts_coordinator: false,
        port: 0,
        addresses: Vec::new(),
    };
    let (job, world_size) = (JobName::default(), world_size.parse().unwrap());
    JoinRequest {
        job,
        world_size,
        rank: None,
        dead_after: None,
        unnamed_launch: None,
        member,
        history: JoinHistory::None,
    }
}

impl TestCluster {
    fn new() -> Self {
        let settings = Settings { id_base: 0, dead_after: None, may_be_restart: false };
        Self { cluster: Cluster::new(settings), now: Duration::ZERO, sent: Vec::new() }
    }

    fn with_running_job(world_size: &str, worker_count: u64) -> Self {
        let mut test_cluster = Self::new();
        (0..worker_count).for_each(|worker| test_cluster.send_join(make_join_request(worker, world_size)));
        test_cluster.advance_time(0.6, &(0..worker_count).collect::<Vec<_>>());
        test_cluster
    }

    fn apply_event(&mut self, event: Event) {
        for effect in self.cluster.handle_event(event, self.now) {
            if let Effect::Send(session, message) = effect {
                self.sent.push((session.0, message));
            }
        }
    }

    fn send_message(&mut self, worker: u64, message: ToCoordinator) {
        self.apply_event(Event::Message(SessionId(worker), message));
    }

    fn send_join(&mut self, join: JoinRequest) {
        self.send_message(join.member.id.0, ToCoordinator::Join(Box::new(join)));
    }

    fn send_ready(&mut self, worker: u64, entered: u64, committed: u64) {
        let commit_state = CommitState { entered, committed, holds_state: true };
        self.send_message(worker, ToCoordinator::Ready(self.get_plan(worker).id, commit_state));
    }

    /// Advances the clock by `seconds`, while `active_workers` send a heartbeat on every tick.
    fn advance_time(&mut self, seconds: f64, active_workers: &[u64]) {
        for _ in 0..(seconds / TICK_INTERVAL.as_secs_f64()).round() as u32 {
            self.now += TICK_INTERVAL;
            active_workers
                .iter()
                .for_each(|&worker| self.send_message(worker, ToCoordinator::Heartbeat(Box::default())));
            self.apply_event(Event::Tick);
        }
    }

    fn find_last_message<T>(&self, worker: u64, extract: impl Fn(&ToWorker) -> Option<T>) -> Option<T> {
        self.sent
            .iter()
            .rev()
            .filter(|(recipient, _)| *recipient == worker)
            .find_map(|(_, message)| extract(message))
    }

    fn get_plan(&self, worker: u64) -> Plan {
        self.find_last_message(worker, |message| {
            if let ToWorker::Epoch(rank_plan) = message { Plan::new(rank_plan) } else { None }
        })
        .unwrap()
    }

    fn get_refusal(&self, worker: u64) -> Option<Refusal> {
        self.find_last_message(worker, |message| {
            if let ToWorker::Refused(refusal) = message { Some(refusal.clone()) } else { None }
        })
    }

    fn get_failure(&self, worker: u64) -> Option<Failure> {
        self.find_last_message(worker, |message| match message {
            ToWorker::EpochMessage(EpochMessage {
                event: MembershipEvent::EpochFailed(failure) | MembershipEvent::GroupFailed(_, failure),
                ..
            }) => Some(failure.clone()),
            _ => None,
        })
    }

    fn get_member_ids(&self, worker: u64) -> Vec<u64> {
        self.get_plan(worker).iter_members().map(|(_, member)| member.id.0).collect()
    }
}

#[test]
fn requested_ranks_are_assigned_and_others_are_contiguous_per_host() {
    let mut test_cluster = TestCluster::new();
    for (worker, host, rank) in
        [(0, 7, None), (1, 8, None), (2, 7, None), (3, 8, Some(Rank(0))), (4, 8, None)]
    {
        let mut join = JoinRequest { rank, ..make_join_request(worker, "5") };
        join.member.host = HostId(host);
        test_cluster.send_join(join);
    }
    assert_eq!(test_cluster.get_member_ids(0), [3, 0, 2, 1, 4]);
    assert_eq!(test_cluster.get_plan(0).ring, [0, 3, 4, 1, 2].map(Rank));
}

#[test]
fn ring_is_contiguous_per_zone() {
    let mut test_cluster = TestCluster::new();
    for (worker, zone) in [(0, "east"), (1, "west"), (2, "east"), (3, "west")] {
        let mut join = JoinRequest { rank: Some(Rank(worker as u32)), ..make_join_request(worker, "4") };
        (join.member.host, join.member.zone) = (HostId(worker), Text(zone.into()));
        test_cluster.send_join(join);
    }
    assert_eq!(test_cluster.get_plan(0).ring, [0, 2, 1, 3].map(Rank));
}

#[test]
fn pending_job_reports_missing_ranks_and_refuses_invalid_joins() {
    let mut test_cluster = TestCluster::new();
    test_cluster.send_join(JoinRequest { rank: Some(Rank(1)), ..make_join_request(0, "3") });
    test_cluster.send_join(JoinRequest { rank: Some(Rank(1)), ..make_join_request(1, "3") });
    test_cluster.send_join(make_join_request(2, "4"));
    test_cluster.send_join(JoinRequest { rank: Some(Rank(3)), ..make_join_request(3, "3") });
    test_cluster.advance_time(0.05, &[]);
    assert!(
        matches!(test_cluster.get_refusal(1), Some(Refusal::DuplicateRank(identity)) if identity.pid == 100)
    );
    assert!(matches!(test_cluster.get_refusal(2), Some(Refusal::WorldSize { .. })));
    assert!(matches!(test_cluster.get_refusal(3), Some(Refusal::Invalid(_))));
    let wait_reason = WaitReason::Ranks { present: 1, needed: 3, missing: vec![Rank(0), Rank(2)] };
    assert!(test_cluster.sent.contains(&(0, ToWorker::Waiting(wait_reason))));
}

#[test]
fn fixed_job_name_is_reserved_until_first_rank_leaves() {
    let mut test_cluster = TestCluster::with_running_job("2", 2);
    test_cluster.send_join(make_join_request(2, "2"));
    assert_eq!(test_cluster.get_refusal(2), Some(Refusal::Full(2)));
    let event = MembershipEvent::Left(LeaveMessage { rank: Rank(0), groups: Vec::new(), committed: 0 });
    test_cluster.send_message(
        0,
        ToCoordinator::EpochMessage(EpochMessage { epoch: test_cluster.get_plan(0).id, event }),
    );
    test_cluster.send_join(make_join_request(3, "1"));
    assert_eq!(test_cluster.get_member_ids(3), [3]);
    assert_eq!(test_cluster.get_failure(1), None);
}

#[test]
fn heartbeat_timeout_is_10_seconds_if_fixed_and_2_if_elastic() {
    for (world_size, seconds) in [("2", 10.0), ("1:2", 2.0)] {
        let mut test_cluster = TestCluster::with_running_job(world_size, 2);
        test_cluster.advance_time(seconds - 0.2, &[0]);
        assert_eq!(test_cluster.get_failure(0), None);
        assert_eq!(
            test_cluster.cluster.get_job_view(&JobName::default()).unwrap().ranks[1].health,
            Health::Suspect
        );
        test_cluster.advance_time(0.3, &[0]);
        assert!(
            matches!(test_cluster.get_failure(0), Some(Failure::Died(identity, Death::Silent(_))) if identity.pid == 101)
        );
        assert_eq!(test_cluster.get_refusal(1), Some(Refusal::Evicted));
    }
}

#[test]
fn suspending_job_or_coordinator_evicts_no_rank() {
    let mut test_cluster = TestCluster::with_running_job("1:2", 2);
    test_cluster.advance_time(600.0, &[]);
    test_cluster.advance_time(0.5, &[0]);
    test_cluster.advance_time(0.1, &[0, 1]);
    test_cluster.now += Duration::from_secs(600);
    test_cluster.advance_time(0.5, &[0]);
    test_cluster.advance_time(3.0, &[0, 1]);
    assert_eq!((test_cluster.get_failure(0), test_cluster.get_refusal(1)), (None, None));
}

#[test]
fn commit_succeeds_only_if_all_surviving_ranks_entered_it() {
    for (entered_by_other, expected_commit) in [(8, 8), (7, 7)] {
        let mut test_cluster = TestCluster::with_running_job("2:3", 3);
        test_cluster.apply_event(Event::Closed(SessionId(0)));
        test_cluster.send_ready(1, 8, 7);
        test_cluster.send_ready(2, entered_by_other, 7);
        assert_eq!(
            (test_cluster.get_member_ids(1), test_cluster.get_plan(1).committed),
            (vec![1, 2], expected_commit)
        );
    }
}

#[test]
fn job_below_min_size_waits_and_admits_joiner_without_state() {
    let mut test_cluster = TestCluster::with_running_job("2:2", 2);
    test_cluster.apply_event(Event::Closed(SessionId(1)));
    test_cluster.send_ready(0, 5, 5);
    test_cluster.advance_time(5.0, &[0]);
    assert_eq!(test_cluster.get_plan(0).epoch.0, 1);
    test_cluster.send_join(make_join_request(2, "2:2"));
    assert_eq!(
        (test_cluster.get_member_ids(2), test_cluster.get_plan(2).state_holders),
        (vec![0, 2], vec![true, false])
    );
}

#[test]
fn rank_with_most_broken_links_is_evicted() {
    let mut test_cluster = TestCluster::with_running_job("1:3", 3);
    test_cluster.advance_time(3.0, &[0, 1, 2]);
    test_cluster.send_message(
        0,
        ToCoordinator::PeersUnreachable(test_cluster.get_plan(0).id, vec![(Rank(1), None), (Rank(2), None)]),
    );
    assert!(matches!(test_cluster.get_failure(1), Some(Failure::Unreachable { .. })));
    (0..3).for_each(|worker| test_cluster.send_ready(worker, 0, 0));
    assert!(matches!(test_cluster.get_refusal(0), Some(Refusal::Dropped(_))));
    assert_eq!(test_cluster.get_member_ids(1), [1, 2]);
}

#[test]
fn restarted_coordinator_requires_majority_and_refuses_stale_epoch() {
    let old_plan = TestCluster::with_running_job("1:3", 3).get_plan(0).make_rank_plan(Rank(0));
    let make_rejoin_request = |worker| JoinRequest {
        history: JoinHistory::Member(old_plan.clone()),
        ..make_join_request(worker, "1:3")
    };
    let mut test_cluster = TestCluster::new();
    test_cluster.cluster.context.settings.id_base = 1 << 32;
    test_cluster.send_join(make_rejoin_request(0));
    test_cluster.send_ready(0, 3, 3);
    test_cluster.advance_time(20.0, &[0]);
    assert_eq!(test_cluster.get_plan(0).epoch.0, 1);
    test_cluster.send_join(make_rejoin_request(1));
    test_cluster.send_ready(1, 3, 3);
    assert_eq!((test_cluster.get_plan(0).epoch.0, test_cluster.get_member_ids(0)), (2, vec![0, 1]));
    test_cluster.send_join(make_rejoin_request(2));
    assert_eq!(test_cluster.get_refusal(2), Some(Refusal::Evicted));
}

#[test]
fn heartbeats_detect_ranks_blocked_in_mismatched_calls() {
    let mut test_cluster = TestCluster::with_running_job("2", 2);
    let mut report_blocked_call = |worker, number, operation| {
        let blocked = Some(Signature::bare(number, operation));
        let progress = GroupProgress {
            group: GroupId(1),
            entered: number,
            completed: number - 1,
            blocked,
            refused: None,
            has_gpu_decision: false,
        };
        test_cluster.send_message(
            worker,
            ToCoordinator::Heartbeat(Box::new(Heartbeat { groups: vec![progress], ..Heartbeat::default() })),
        );
        test_cluster.advance_time(0.05, &[]);
        test_cluster.get_failure(0)
    };
    assert_eq!(report_blocked_call(0, 5, Operation::Gather), None);
    assert_eq!(report_blocked_call(1, 4, Operation::Scatter), None);
    assert_eq!(report_blocked_call(1, 5, Operation::Gather), None);
    assert!(
        matches!(report_blocked_call(1, 5, Operation::Scatter), Some(Failure::Mismatch(sides)) if sides.len() == 2)
    );
}

#[test]
fn large_job_sends_partial_member_list_and_supports_lookup() {
    let mut test_cluster = TestCluster::new();
    for worker in 0..1000 {
        let mut join = make_join_request(worker, "1000");
        join.member.host = HostId(worker / 4);
        test_cluster.send_join(join);
    }
    assert_eq!(test_cluster.get_member_ids(501), [499, 500, 501, 502, 503, 504]);
    assert_eq!(test_cluster.get_member_ids(0), [0, 1, 2, 3, 4, 999]);
    let plan = test_cluster.get_plan(501);
    assert!(ringleader_shared::frame::encode_message(&plan.make_rank_plan(Rank(501))).len() < 300);
    assert_eq!([3, 4, 999].map(|rank| plan.get_shared_memory_domain(Rank(rank))), [0, 1, 249]);
    test_cluster.send_message(501, ToCoordinator::LookupMember(plan.id, Rank(7)));
    assert!(
        matches!(test_cluster.sent.last(), Some((501, ToWorker::Member(_, Rank(7), member))) if member.pid == 107)
    );
}

#[test]
fn death_event_fails_epoch_after_rank_has_left() {
    let mut test_cluster = TestCluster::with_running_job("2:3", 3);
    let plan = test_cluster.get_plan(0);
    let make_epoch_message = |event| ToCoordinator::EpochMessage(EpochMessage { epoch: plan.id, event });
    test_cluster.send_message(
        2,
        make_epoch_message(MembershipEvent::Left(LeaveMessage {
            rank: Rank(2),
            groups: Vec::new(),
            committed: 0,
        })),
    );
    let death = Failure::Died(plan.get_identity(Rank(2)), Death::ConnectionClosed);
    test_cluster.send_message(0, make_epoch_message(MembershipEvent::EpochFailed(death.clone())));
    assert_eq!(test_cluster.get_failure(1), Some(death));
}

/// Returns the join request of launcher `worker`, which runs the command `command_hash` on `host`.
fn make_node_request(worker: u64, world_size: &str, host: u64, command_hash: u64) -> JoinRequest {
    let mut join = make_join_request(worker, world_size);
    join.member.host = HostId(host);
    join.unnamed_launch = Some(UnnamedLaunch {
        command_hash,
        launcher_id: worker,
        allows_shared_host: false,
        node_count: world_size.parse().ok(),
        scheduler_job_hash: None,
    });
    join
}

#[test]
fn conflicting_unnamed_launches_are_all_refused_in_every_arrival_order() {
    let shared_host = LaunchConflict::SharedHost(Text("host".into()));
    for (world_size, nodes, conflict) in [
        ("2", &[(0, 7), (1, 8)][..], LaunchConflict::DifferentCommands),
        ("1:4", &[(0, 7), (1, 8), (2, 7)], LaunchConflict::DifferentCommands),
        ("3", &[(0, 7), (0, 7), (1, 7)], shared_host.clone()),
        ("1:4", &[(0, 7), (0, 7), (1, 7)], shared_host),
        ("2", &[(0, 7), (1, 7), (2, 7), (3, 7)], LaunchConflict::TooManyNodes(2)),
    ] {
        for first_index in 0..nodes.len() {
            let mut test_cluster = TestCluster::new();
            for (worker, &(host, command_hash)) in
                (0..).zip(nodes.iter().cycle().skip(first_index).take(nodes.len()))
            {
                test_cluster.send_join(make_node_request(worker, world_size, host, command_hash));
                test_cluster.advance_time(0.4, &[]);
            }
            test_cluster.advance_time(3.0, &[]);
            assert!(!test_cluster.sent.iter().any(|(_, message)| matches!(message, ToWorker::Epoch(_))));
            for worker in 0..nodes.len() as u64 {
                assert_eq!(
                    test_cluster.get_refusal(worker),
                    Some(Refusal::AmbiguousLaunch(conflict.clone()))
                );
            }
            assert!(test_cluster.cluster.jobs.is_empty());
        }
    }
}

#[test]
fn running_unnamed_launch_refuses_only_the_conflicting_node() {
    for (world_size, host, command_hash) in [("2", 2, 7), ("2", 2, 8), ("1:4", 2, 8), ("1:4", 1, 7)] {
        let mut test_cluster = TestCluster::new();
        (0..2).for_each(|worker| test_cluster.send_join(make_node_request(worker, world_size, worker, 7)));
        test_cluster.advance_time(1.0, &[0, 1]);
        test_cluster.send_join(make_node_request(2, world_size, host, command_hash));
        assert!(matches!(test_cluster.get_refusal(2), Some(Refusal::AmbiguousLaunch(_))));
        test_cluster.advance_time(5.0, &[0, 1]);
        assert_eq!((test_cluster.get_member_ids(0), test_cluster.get_failure(0)), (vec![0, 1], None));
    }
}

#[test]
fn elastic_node_can_be_relaunched_on_its_host() {
    let mut test_cluster = TestCluster::new();
    (0..2).for_each(|worker| test_cluster.send_join(make_node_request(worker, "1:2", worker, 7)));
    test_cluster.apply_event(Event::Closed(SessionId(1)));
    test_cluster.send_join(make_node_request(2, "1:2", 1, 7));
    test_cluster.send_ready(0, 0, 0);
    assert_eq!(test_cluster.get_member_ids(2), [0, 2]);
}

#[test]
fn events_of_closed_groups_expire_and_those_of_open_groups_remain() {
    // More than `MAX_SMALL_JOB_RANKS`, so that group closures are deferred.
    let mut test_cluster = TestCluster::with_running_job("300", 300);
    let epoch = test_cluster.get_plan(0).id;
    let failure = Failure::TimedOut { after: Duration::ZERO, missing: Vec::new() };
    for group in (0..30_000).map(GroupId) {
        let group_leave = ringleader_shared::message::GroupLeave { group, completed: 0, failure: None };
        let failed = (group.0 < 100).then(|| MembershipEvent::GroupFailed(group, failure.clone()));
        for event in failed.into_iter().chain([MembershipEvent::GroupClosed(Rank(0), group_leave)]) {
            test_cluster.send_message(0, ToCoordinator::EpochMessage(EpochMessage { epoch, event }));
        }
    }
    let progress = GroupProgress {
        group: GroupId(5),
        entered: 0,
        completed: 0,
        blocked: None,
        refused: None,
        has_gpu_decision: false,
    };
    let heartbeat = Heartbeat { groups: vec![progress], ..Heartbeat::default() };
    test_cluster.send_message(1, ToCoordinator::Heartbeat(Box::new(heartbeat)));
    test_cluster.advance_time(11.0, &[]);

    // A member that reconnects and is blocked receives every retained event.
    test_cluster.sent.clear();
    test_cluster.send_message(1000, ToCoordinator::Join(Box::new(make_join_request(2, "300"))));
    let heartbeat = Heartbeat { is_waiting: true, ..Heartbeat::default() };
    test_cluster.send_message(1000, ToCoordinator::Heartbeat(Box::new(heartbeat)));
    let groups = test_cluster.sent.iter().filter_map(|(_, message)| match message {
        ToWorker::EpochMessage(EpochMessage { event: MembershipEvent::GroupFailed(group, _), .. }) => {
            Some(*group)
        }
        ToWorker::EpochMessage(EpochMessage { event: MembershipEvent::GroupClosed(_, leave), .. }) => {
            Some(leave.group)
        }
        _ => None,
    });
    assert_eq!(groups.collect::<Vec<_>>(), [GroupId(5); 2]);
}
