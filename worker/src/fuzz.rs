//! Fuzz entry points for the code that parses input from the coordinator, from peers and from settings.

use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::call::Operation;
use ringleader_shared::ids::{GroupId, Rank};
use ringleader_shared::message::{JoinRequest, ToWorker};

use ringleader_control::{ControlState, Membership};
use ringleader_core::group_state::GroupState;
use ringleader_core::handle::create_handle;
use ringleader_core::memory::{Source, Target};
use ringleader_core::unreported::UnreportedErrors;
use ringleader_engine::context::GroupContext;
use ringleader_engine::point_to_point::{AsyncRequest, Owner, PeerChannel, Request, RequestTable};
use ringleader_engine::topology::Topology;
use ringleader_transport::link::{Link, LinkResult, TrafficClass};

use crate::{Config, Handle, SETTINGS, Token};

/// Applies the coordinator `messages` to a worker that sent `join_request`.
pub fn handle_coordinator_messages(join_request: JoinRequest, messages: Vec<ToWorker>) {
    let control_state = ControlState::new(Membership::new(join_request));
    for message in messages {
        control_state.handle_message(message, |_| ());
        let membership = control_state.lock_membership();
        _ = (membership.make_handshake_messages(), membership.get_failure().map(ToString::to_string));
        _ = (
            membership.wait_reason.as_ref().map(ToString::to_string),
            membership.refusal.as_ref().map(ToString::to_string),
        );
        let plan_and_rank = membership.get_plan().cloned().zip(membership.get_rank());
        drop(membership);
        if let Some((plan, rank)) = plan_and_rank {
            let ranks: Vec<_> = plan.iter_ranks().collect();
            Topology::new(&plan, &ranks, rank.index());
            let group = GroupState::new(
                GroupId(1),
                "group",
                &ranks,
                plan.get_identity(rank),
                Box::new(drop),
                Default::default(),
                UnreportedErrors::new(),
            );
            control_state.register_group(plan.id, &Arc::new(group));
        }
        _ = (control_state.make_heartbeat(), control_state.make_leave_message());
    }
}

/// Feeds `bytes`, as data from a peer, to a rank with two pending receives and one pending send, with tags
/// 0 to 2. Returns the number of those transfers that succeeded.
pub fn receive_peer_bytes(bytes: &[u8]) -> usize {
    struct ReplayLink(Vec<u8>, usize);
    impl Link for ReplayLink {
        fn write_bytes(&mut self, header: Source<'_>, body: Source<'_>) -> LinkResult<usize> {
            Ok(header.len() + body.len())
        }

        fn get_completed_bytes(&mut self) -> u64 {
            u64::MAX
        }

        fn read_bytes(&mut self, destination: Target<'_>) -> LinkResult<usize> {
            let chunk = Source::from(&self.0[self.1..]).clamp_range(&(0..destination.len().min(13)));
            destination.copy_from(chunk);
            self.1 += chunk.len();
            Ok(chunk.len())
        }
    }
    // A malformed message fails the group for the rest of its epoch, so each input gets a worker of its own.
    let worker = Config::default().start_worker().expect("a single-rank worker starts without a coordinator");
    let plan = worker
        .0
        .control
        .state
        .lock_membership()
        .get_plan()
        .cloned()
        .expect("a single-rank worker starts in an epoch");
    let context = GroupContext::new(&worker.0.context, &plan, GroupId(1), "group", vec![Rank(0)])
        .expect("a single-rank group needs no network");
    let (mut channel, mut requests) = (
        PeerChannel::new(
            0,
            context.wrap_link(Box::new(ReplayLink(bytes.into(), 0)), TrafficClass::PointToPoint, 0),
        ),
        RequestTable::new(context.state.clone()),
    );
    let mut handles = Vec::new();
    for (tag, operation, len) in
        [(0, Operation::Receive, 8), (1, Operation::Receive, 40), (2, Operation::Send, 70_000)]
    {
        let (handle, promise) = create_handle(&context.state, None, None);
        let request = Request { operation, peer: Some(0), tag, timeout: Duration::MAX, is_exact: false };
        let transfer = requests.create_transfer(
            request,
            Owner::Async(Box::new(AsyncRequest {
                storage: vec![0u8; len].into_boxed_slice(),
                promise,
                locator: None,
                make_value: |_, _| (),
            })),
            ringleader_sys::clock::Ticks::read_clock(),
        );
        if operation == Operation::Send {
            channel.enqueue_send(transfer)
        } else {
            requests.post_receive(transfer)
        }
        handles.push(handle);
    }
    while channel
        .read_message(&mut requests, &context)
        .is_ok_and(|has_read| has_read | channel.write_messages(&mut requests))
    {}
    drop((channel, requests));
    handles.into_iter().flat_map(Handle::wait).count()
}

/// Parses `text` as the value of every setting. Returns the number of settings that accept it.
pub fn parse_settings(text: &str) -> usize {
    _ = (Token::new(text), crate::launchers::parse_first_node(text));
    SETTINGS.iter().filter(|setting| Config::default().set(setting.name, text).is_ok()).count()
}
