//! Runs a schedule's steps over links.
//!
//! Every message begins with its call's signature and its length. The receiver validates both before it
//! reads the payload.

use std::sync::Arc;

use ringleader_shared::call::PackedSignature;
use smallvec::SmallVec;

use crate::context::GroupContext;
use crate::peer_link::{OutgoingMessage, PeerLink};
use crate::wait::{Progress, Waiter};
use ringleader_core::error::{Error, Result};
use ringleader_core::memory::{Source, Target};
use ringleader_core::reduce::{Reduction, Stage};
use ringleader_core::schedule::{ScheduleContext, StepExecutor};
use ringleader_sys::linux::AnonymousPages;
use ringleader_transport::link::{self, TrafficClass};
use ringleader_transport::shm::{RoundWaiter, Segment};

/// Size of a schedule's scratch buffer. Its pages are allocated on first access.
const SCRATCH_BYTES: usize = 2 << 20;

const HEADER_WORDS: usize = 5;

pub struct Executor {
    links: LinkTable,
    scratch: Option<AnonymousPages>,
}

struct LinkTable {
    segment: Arc<Segment>,
    by_peer: Vec<Option<Box<PeerLink>>>,
}

impl LinkTable {
    #[inline]
    fn get_or_open_link(&mut self, group: &GroupContext, peer_rank: usize) -> &mut PeerLink {
        self.by_peer[peer_rank].get_or_insert_with(|| {
            Box::new(group.open_link(&self.segment, TrafficClass::Collectives, peer_rank))
        })
    }
}

impl Executor {
    pub fn new(segment: Arc<Segment>, world_size: usize) -> Self {
        Self { links: LinkTable { segment, by_peer: (0..world_size).map(|_| None).collect() }, scratch: None }
    }

    /// Runs `schedule`. Its rank `r` is the group rank `members[r]`, and this rank is `ring[ring_index]`.
    pub fn run_schedule<'a>(
        &'a mut self,
        waiter: &mut Waiter<'_>,
        reduction: Reduction,
        (members, ring, ring_index): Participants<'_>,
        schedule: impl FnOnce(&mut ScheduleContext<'a, '_>) -> Result<()>,
    ) -> Result<()> {
        let scratch = match &mut self.scratch {
            Some(pages) => pages,
            none => none.insert(
                AnonymousPages::new(SCRATCH_BYTES)
                    .map_err(Error::wrap_system_error("allocate the scratch buffer"))?,
            ),
        };
        let scratch = scratch.as_bytes_mut().into();
        let (group, signature) = (waiter.get_context(), waiter.get_signature().pack());
        let send_queue =
            SendQueue { group, links: &mut self.links, sends: SmallVec::new(), incomplete_sends: Vec::new() };
        let mut execution = ScheduleExecution { send_queue, waiter, members, signature, reduction };
        schedule(&mut ScheduleContext { ring, ring_index, scratch, executor: &mut execution })?;
        execution.complete_sends()
    }
}

#[derive(Clone, Copy)]
struct PendingSend<'a> {
    peer_rank: usize,
    message: OutgoingMessage<HEADER_WORDS>,
    data: Source<'a>,
}

/// The sends of one schedule whose buffers are in use.
struct SendQueue<'a, 'r> {
    group: &'r GroupContext,
    links: &'a mut LinkTable,
    /// Those that their links have not fully accepted, oldest first.
    sends: SmallVec<PendingSend<'a>, 8>,
    /// Those that their links have accepted and not completed. The links' send windows bound their number.
    incomplete_sends: Vec<PendingSend<'a>>,
}

impl SendQueue<'_, '_> {
    /// Writes the next bytes of the oldest send to each peer. Returns whether any link accepted bytes.
    #[inline]
    fn advance_sends(&mut self) -> bool {
        if self.sends.is_empty() {
            return false;
        }
        let (mut has_progressed, mut busy_peers) = (false, SmallVec::<usize, 8>::new());
        self.sends.retain_mut(|send| {
            if busy_peers.contains(&send.peer_rank) {
                return true;
            }
            let link = self.links.get_or_open_link(self.group, send.peer_rank);
            has_progressed |= link.write_message(&mut send.message, send.data);
            let is_unfinished = !send.message.is_written(send.data);
            if !is_unfinished && !link.is_complete(&send.message) {
                self.incomplete_sends.push(*send);
            }
            if is_unfinished || send.data.len() > link::SMALL_WRITE_BYTES {
                busy_peers.push(send.peer_rank);
            }
            is_unfinished
        });
        has_progressed
    }

    #[inline]
    fn remove_completed_sends(&mut self) {
        self.incomplete_sends.retain(|send| {
            !self.links.get_or_open_link(self.group, send.peer_rank).is_complete(&send.message)
        });
    }

    /// Returns the peer of a send whose buffer is in use and satisfies `predicate`.
    #[inline]
    fn find_send(&self, predicate: impl Fn(Source<'_>) -> bool) -> Option<usize> {
        self.sends
            .iter()
            .chain(&self.incomplete_sends)
            .find(|send| predicate(send.data))
            .map(|send| send.peer_rank)
    }
}

struct ScheduleExecution<'a, 'r, 'w> {
    send_queue: SendQueue<'a, 'r>,
    waiter: &'r mut Waiter<'w>,
    members: &'r [usize],
    signature: PackedSignature,
    reduction: Reduction,
}

impl<'a> ScheduleExecution<'a, '_, '_> {
    /// Waits until no pending send reads from `target`.
    #[inline]
    fn wait_until_writable(&mut self, target: Target<'a>) -> Result<()> {
        let find_overlapping_send =
            |send_queue: &SendQueue| send_queue.find_send(|data| data.has_overlap(target.as_source()));
        let Some(peer_rank) = find_overlapping_send(&self.send_queue) else { return Ok(()) };
        self.waiter.wait_until(Some(peer_rank), || {
            let has_progressed = self.send_queue.advance_sends();
            self.send_queue.remove_completed_sends();
            Ok(Progress::new(find_overlapping_send(&self.send_queue).is_none(), has_progressed))
        })
    }

    /// Fills `target` from the link to `peer_rank`, and advances the pending sends while it waits.
    #[inline]
    fn read_exact(&mut self, peer_rank: usize, mut target: Target<'_>) -> Result<()> {
        if target.is_empty() {
            return Ok(());
        }
        self.waiter.wait_until(Some(peer_rank), || {
            let has_sent = self.send_queue.advance_sends();
            let read_bytes = self
                .send_queue
                .links
                .get_or_open_link(self.send_queue.group, peer_rank)
                .read_bytes(target)?;
            target = target.skip_bytes(read_bytes);
            Ok(Progress::new(target.is_empty(), has_sent || read_bytes > 0))
        })
    }

    fn complete_sends(&mut self) -> Result<()> {
        let send_queue = &mut self.send_queue;
        self.waiter.wait_until(send_queue.sends.first().map(|send| send.peer_rank), || {
            let has_progressed = send_queue.advance_sends();
            send_queue.group.flush_network();
            send_queue.remove_completed_sends();
            Ok(Progress::new(send_queue.find_send(|_| true).is_none(), has_progressed))
        })
    }
}

impl<'a> StepExecutor<'a> for ScheduleExecution<'a, '_, '_> {
    fn start_send(&mut self, peer_rank: usize, data: Source<'a>) -> Result<()> {
        let (peer_rank, [word0, word1, word2, word3], send_queue) =
            (self.members[peer_rank], self.signature, &mut self.send_queue);
        let mut message = OutgoingMessage::new([word0, word1, word2, word3, data.len() as u64]);
        let link = send_queue.links.get_or_open_link(send_queue.group, peer_rank);
        if send_queue.sends.iter().all(|send| send.peer_rank != peer_rank) {
            link.write_message(&mut message, data);
        }
        if !message.is_written(data) {
            send_queue.sends.push(PendingSend { peer_rank, message, data });
        } else if !link.is_complete(&message) {
            send_queue.incomplete_sends.push(PendingSend { peer_rank, message, data });
        }
        Ok(())
    }

    fn receive_message(&mut self, peer_rank: usize, target: Target<'a>) -> Result<()> {
        let (peer_rank, mut header) = (self.members[peer_rank], [0u64; HEADER_WORDS]);
        self.send_queue.group.flush_network();
        self.send_queue.remove_completed_sends();
        self.read_exact(peer_rank, bytemuck::bytes_of_mut(&mut header).into())?;
        let [word0, word1, word2, word3, len] = header;
        if [word0, word1, word2, word3] != self.signature {
            return Err(self.waiter.make_mismatch_error(peer_rank, [word0, word1, word2, word3]));
        }
        if len != target.len() as u64 {
            let dtype = self.reduction.dtype.into();
            return Err(self
                .send_queue
                .group
                .make_count_mismatch(peer_rank, (len, dtype), (target.len() as u64, dtype))
                .into());
        }
        self.wait_until_writable(target)?;
        self.read_exact(peer_rank, target)
    }

    fn reduce_sources(&mut self, target: Target<'a>, sources: &[Source<'a>], stage: Stage) -> Result<()> {
        self.wait_until_writable(target).map(|()| self.reduction.reduce_sources(target, sources, stage))
    }

    fn copy_bytes(&mut self, target: Target<'a>, source: Source<'a>) -> Result<()> {
        self.wait_until_writable(target).map(|()| target.copy_from(source))
    }
}

/// The ranks that run a schedule: their group ranks, indices into that list in ring order, and this
/// rank's index in the ring.
pub type Participants<'a> = (&'a [usize], &'a [usize], usize);
