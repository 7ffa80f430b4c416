//! Valid seed inputs for each fuzz target.

use std::time::Duration;

use ringleader_coordinator::fuzz::{Script, run_script};
use ringleader_shared::call::{Operation, Signature};
use ringleader_shared::failure::{Death, Failure, Identity};
use ringleader_shared::frame::encode_message;
use ringleader_shared::gpu::{BackendProposal, GpuInfo};
use ringleader_shared::ids::{EpochId, GroupId, HostId, MemberId, Rank, Text};
use ringleader_shared::message::{
    CommitState, DialRequest, EpochMessage, GroupLeave, GroupProgress, Heartbeat, JoinHistory, JoinRequest,
    LeaveMessage, MembershipEvent, TimeoutReport, ToCoordinator, ToWorker,
};
use ringleader_shared::plan::{LinkKind, Member};
use ringleader_shared::rank_metrics::{
    BackendKind, CallRecord, CallWait, LinkMetrics, OperationCounters, RankMetrics,
};

const EPOCH: EpochId = EpochId(1);
const GROUP: GroupId = GroupId(1);
const SAMPLE_DURATION: Duration = Duration::from_secs(40);

pub fn make_samples() -> Vec<Vec<u8>> {
    let mut samples = Vec::new();
    let mut add_sample = |target_index: u8, bytes: &[u8]| samples.push([&[target_index], bytes].concat());
    for world_size in ["3", "2:3"] {
        add_sample(0, &encode_message(&make_lifecycle_script(world_size)));
        let sent =
            run_script(make_lifecycle_script(world_size)).into_iter().filter(|(session, _)| session.0 == 1);
        let messages: Vec<_> = sent.map(|(_, message)| message).collect();
        add_sample(1, &encode_message(&messages));
        let rank_plan = messages.into_iter().find_map(|message| {
            if let ToWorker::Epoch(rank_plan) = message { Some(rank_plan) } else { None }
        });
        let history = JoinHistory::Member(rank_plan.expect("the job has started"));
        let joins = (0..3).map(|worker| {
            make_join_step(JoinRequest { history: history.clone(), ..make_join_request(worker, world_size) })
        });
        add_sample(
            0,
            &encode_message(&(
                true,
                joins.chain(make_lifecycle_script(world_size).1.into_iter().skip(3)).collect::<Vec<_>>(),
            )),
        );
    }
    // Point-to-point frames: an eager message, ready-to-send and its data, clear-to-send, and credits.
    let dtype_bits = (ringleader::DType::U8 as u64) << 8;
    let words = [
        vec![1 | dtype_bits, 0, 0, 8, 7],
        vec![2 | dtype_bits, 1, 9, 8],
        vec![4, 0, 9, 0, 7],
        vec![3, 0, 1, 0],
        vec![5, 0, 0, 64],
    ];
    add_sample(2, &words.concat().into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>());
    for text in ["tcp://[::1]:29700", "64MiB", "1.5s", "2:8", "30000-30010", "gpu[07-09,12],c"] {
        add_sample(3, text.as_bytes());
    }
    add_sample(4, &encode_message(&Signature::bare(2, Operation::AllReduce).pack()));
    samples
}

pub fn make_join_request(worker: u8, world_size: &str) -> JoinRequest {
    let member = Member {
        id: MemberId(worker.into()),
        hostname: Text("host".into()),
        pid: worker.into(),
        host: HostId((worker / 2).into()),
        kernel_id: 0,
        cores: vec![1],
        zone: Text::default(),
        link: Default::default(),
        hosts_coordinator: false,
        port: 1,
        addresses: vec![([127, 0, 0, 1], 1).into()],
    };
    let (world_size, rank) =
        (world_size.parse().expect("`world_size` must be valid"), Some(Rank(worker.into())));
    JoinRequest {
        job: Default::default(),
        world_size,
        rank,
        dead_after: None,
        unnamed_launch: None,
        member,
        history: JoinHistory::None,
    }
}

fn make_join_step(request: JoinRequest) -> (u8, Option<ToCoordinator>) {
    (request.member.id.0 as u8, Some(ToCoordinator::Join(Box::new(request))))
}

/// Returns a script in which three ranks join and send each type of in-epoch message. One rank dies, and the
/// others continue if `world_size` is elastic.
fn make_lifecycle_script(world_size: &str) -> Script {
    let make_epoch_message = |event| ToCoordinator::EpochMessage(EpochMessage { epoch: EPOCH, event });
    let failure = Failure::Died(
        Identity { rank: Rank(2), hostname: Text("host".into()), pid: 2 },
        Death::ConnectionClosed,
    );
    let group_leave = GroupLeave { group: GROUP, completed: 1, failure: Some(failure.clone()) };
    let ready = ToCoordinator::Ready(EPOCH, CommitState { entered: 1, committed: 1, holds_state: true });
    let gpu_info =
        Ok(GpuInfo { gpu_id: 1, nccl_version: 22803, supports_fp8: true, unique_id: Some(vec![1]) });
    let (members, group) = (vec![Rank(0), Rank(1)], GROUP);
    let proposal = ToCoordinator::GpuProposal(
        EPOCH,
        BackendProposal { group, members: members.clone(), call_number: 2, gpu_info },
    );
    let messages = [
        (0, make_heartbeat()),
        (1, make_heartbeat()),
        (0, proposal.clone()),
        (1, proposal),
        (0, ToCoordinator::RequestDial(EPOCH, Rank(1), DialRequest::Quic)),
        (1, ToCoordinator::LookupMember(EPOCH, Rank(2))),
        (1, ToCoordinator::PeersUnreachable(EPOCH, vec![(Rank(2), None)])),
        (
            0,
            ToCoordinator::TimedOut(
                EPOCH,
                TimeoutReport { group, members, call_number: 2, timeout: SAMPLE_DURATION },
            ),
        ),
        (0, make_epoch_message(MembershipEvent::GroupClosed(Rank(0), group_leave.clone()))),
        (0, make_epoch_message(MembershipEvent::EpochFailed(failure))),
        (0, ready.clone()),
        (1, ready),
        (
            0,
            make_epoch_message(MembershipEvent::Left(LeaveMessage {
                rank: Rank(0),
                groups: vec![group_leave],
                committed: 1,
            })),
        ),
    ];
    let joins = (0..3).map(|worker| make_join_step(make_join_request(worker, world_size)));
    (
        false,
        joins.chain(messages.map(|(worker, message)| (worker, Some(message)))).chain([(0, None)]).collect(),
    )
}

fn make_heartbeat() -> ToCoordinator {
    let (operation, group_name, duration) = (Operation::AllReduce, Text("world".into()), SAMPLE_DURATION);
    let call = Signature::bare(2, operation);
    let metrics = RankMetrics {
        counters: vec![OperationCounters {
            operation,
            backend: BackendKind::Native,
            buckets: [1; _],
            total_time: duration,
            bytes: 8,
            error_count: 0,
        }],
        waits: vec![CallWait {
            group: GROUP,
            group_name: group_name.clone(),
            call,
            ranks: (0..3).collect(),
            duration,
        }],
        recent_calls: vec![CallRecord { group_name, call, age: duration, duration: Some(duration) }],
        links: vec![LinkMetrics {
            peer: Rank(2),
            kind: LinkKind::Quic,
            round_trip_time: duration,
            sent_packets: 9,
            lost_packets: 1,
            sent_bytes: 9,
            busy_time: duration,
        }],
        ..RankMetrics::default()
    };
    let progress = GroupProgress {
        group: GROUP,
        entered: 2,
        completed: 1,
        blocked: Some(call),
        refused: None,
        has_gpu_decision: false,
    };
    ToCoordinator::Heartbeat(Box::new(Heartbeat { groups: vec![progress], is_waiting: true, metrics }))
}
