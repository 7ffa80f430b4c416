//! A group's link to one peer, and what an error of that link means for the group.
//!
//! A link also breaks when its peer dies or leaves, and that membership event is then the right error. So a
//! broken link stalls, and is reported through the coordinator to the peer. A peer that still runs and has the
//! group open fails the epoch with [`Failure::LinkBroken`]. Any other peer is lost or suspended, which the
//! coordinator decides. No timeout is involved unless the coordinator is down.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_core::control_plane::ControlPlane;
use ringleader_core::error::Result;
use ringleader_core::group_state::GroupState;
use ringleader_core::memory::{Source, Target};
use ringleader_shared::failure::Failure;
use ringleader_shared::ids::{Rank, Text};
use ringleader_shared::message::{MembershipEvent, ToCoordinator};
use ringleader_shared::plan::Plan;
use ringleader_shared::timer::ActiveTimer;
use ringleader_transport::link::{Link, LinkError, TrafficClass};

/// The interval between reports of a broken link. The peer ignores those that precede its creation of the group.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

/// Without a coordinator, how long a call waits for a membership event from other ranks before it fails.
const MEMBERSHIP_EVENT_TIMEOUT: Duration = Duration::from_secs(1);

/// The write progress of a message that consists of a header of `N` words and a body.
#[derive(Clone, Copy)]
pub struct OutgoingMessage<const N: usize> {
    header: [u64; N],
    written_bytes: usize,
    /// The offset in the link's stream after the last written byte.
    end_offset: u64,
}

impl<const N: usize> OutgoingMessage<N> {
    pub fn new(header: [u64; N]) -> Self {
        Self { header, written_bytes: 0, end_offset: 0 }
    }

    #[inline]
    pub fn is_written(&self, body: Source<'_>) -> bool {
        self.written_bytes == size_of::<[u64; N]>() + body.len()
    }
}

/// Identifies a link's endpoints, and the recipients of its errors.
pub struct LinkContext {
    pub plan: Arc<Plan>,
    pub group_state: Arc<GroupState>,
    pub control_plane: Arc<dyn ControlPlane>,
    pub traffic_class: TrafficClass,
    pub local_rank: Rank,
    pub peer_rank: Rank,
    pub peer_group_rank: usize,
}

pub struct PeerLink {
    link: Box<dyn Link>,
    accepted_bytes: u64,
    context: LinkContext,
    broken_state: Option<BrokenState>,
}

struct BrokenState {
    /// The first error, because later ones only report a closed socket.
    cause: Text,
    timer: ActiveTimer,
    next_report_time: Duration,
}

impl PeerLink {
    pub fn new(link: Box<dyn Link>, context: LinkContext) -> Self {
        Self { link, accepted_bytes: 0, context, broken_state: None }
    }

    /// Writes the next bytes of `message`, and returns whether it advanced. The caller keeps `body` unchanged
    /// until [`is_complete`](Self::is_complete).
    #[inline]
    pub fn write_message<const N: usize>(
        &mut self,
        message: &mut OutgoingMessage<N>,
        body: Source<'_>,
    ) -> bool {
        let header = Source::from(bytemuck::bytes_of(&message.header));
        let body = body.skip_bytes(message.written_bytes.saturating_sub(header.len()));
        let header = header.skip_bytes(message.written_bytes);
        let written_bytes = match self.link.write_bytes(header, body) {
            Ok(accepted_bytes) => {
                self.accepted_bytes += accepted_bytes as u64;
                accepted_bytes
            }
            Err(error) => self.handle_write_error(&error, header.len() + body.len()),
        };
        (message.written_bytes, message.end_offset) =
            (message.written_bytes + written_bytes, self.accepted_bytes);
        written_bytes > 0
    }

    /// Whether the link has finished with all written bytes of `message`.
    #[inline]
    pub fn is_complete<const N: usize>(&mut self, message: &OutgoingMessage<N>) -> bool {
        self.link.get_completed_bytes() >= message.end_offset
    }

    /// Reads available bytes into `target`, and returns their number. Fails if the peer has left and no more
    /// bytes can arrive. Every other error reaches the caller as the group's failure.
    #[inline]
    pub fn read_bytes(&mut self, target: Target<'_>) -> Result<usize> {
        self.link.read_bytes(target).or_else(|error| self.handle_read_error(&error, target))
    }

    /// Returns the number of bytes to discard. A peer that has closed the group reads nothing more, and the calls
    /// that need it fail by its membership event.
    #[cold]
    fn handle_write_error(&mut self, error: &LinkError, unwritten_bytes: usize) -> usize {
        if matches!(error, LinkError::Closed) || self.has_peer_left() {
            return unwritten_bytes;
        }
        self.report_if_broken(error);
        0
    }

    #[cold]
    fn handle_read_error(&mut self, error: &LinkError, target: Target<'_>) -> Result<usize> {
        if !self.has_peer_left() {
            self.report_if_broken(error);
            return Ok(0);
        }
        // A rank's leave message follows its data, so only a read after that message is conclusive.
        let LinkContext { plan, group_state, peer_rank, .. } = &self.context;
        self.link.read_bytes(target).map_err(|_| {
            let termination_error = group_state.get_termination_error().cloned();
            termination_error.unwrap_or_else(|| Failure::Left(plan.get_identity(*peer_rank)).into())
        })
    }

    fn has_peer_left(&self) -> bool {
        self.context.group_state.has_left(self.context.peer_rank)
    }

    fn report_if_broken(&mut self, error: &LinkError) {
        let context @ LinkContext { plan, group_state, control_plane, .. } = &self.context;
        let (LinkError::Broken(cause), false) = (error, group_state.is_terminated()) else { return };
        let state = self.broken_state.get_or_insert_with(|| BrokenState {
            cause: Text::from_description(&cause.to_string()),
            timer: ActiveTimer::default(),
            next_report_time: Duration::ZERO,
        });
        let elapsed = state.timer.advance_to(Instant::now());
        if elapsed < state.next_report_time {
            return;
        }
        state.next_report_time = elapsed + REPORT_INTERVAL;
        let cause = state.cause.clone();
        if control_plane.has_coordinator() {
            control_plane.send_to_coordinator(ToCoordinator::LinkBroken(
                plan.id,
                context.peer_rank,
                group_state.id,
                cause,
            ));
        } else if elapsed >= MEMBERSHIP_EVENT_TIMEOUT && context.is_link_awaited() {
            let (from, to) = (plan.get_identity(context.local_rank), plan.get_identity(context.peer_rank));
            group_state.broadcast_event(MembershipEvent::EpochFailed(Failure::LinkBroken {
                from,
                to,
                cause,
            }));
        }
    }
}

impl LinkContext {
    /// Whether a call depends on this link. Point-to-point links are also polled on behalf of other peers' calls,
    /// and without a coordinator a peer's leave can go unnoticed.
    fn is_link_awaited(&self) -> bool {
        let peer = Some(self.peer_group_rank as u32);
        self.traffic_class == TrafficClass::Collectives
            || self.group_state.get_waits().iter().any(|wait| wait.call.number == 0 && wait.call.root == peer)
    }
}
