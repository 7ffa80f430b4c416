//! Distribution of a shared-memory segment to the ranks of a host.
//!
//! A group's lowest rank on the host is the segment server. The other ranks connect to its abstract Unix
//! socket, and receive the file descriptor if they run as the same user and prove that they hold the token.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use ringleader_shared::ids::{EpochId, GroupId, MemberId};
use ringleader_shared::limits::MAX_RANKS;
use ringleader_shared::token::Token;
use tokio::io::AsyncReadExt;

use super::segment::Segment;
use crate::ended_groups::EndedGroups;
use ringleader_sys::linux;

/// Read timeout after which a rank that waits for the segment server checks for a group failure.
const RESPONSE_POLL_TIMEOUT: Duration = Duration::from_millis(10);

/// Identifies the requested segment, its server and the client.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SegmentRequest {
    epoch: u128,
    group: u128,
    server_id: u64,
    client_id: u64,
    rank_count: u64,
    /// 1 if the connection stays open for the epoch, so that each rank detects the other's exit.
    keep_alive: u64,
}

impl SegmentRequest {
    pub fn new(
        epoch: EpochId,
        group: GroupId,
        rank_count: usize,
        [server_id, client_id]: [MemberId; 2],
        keep_alive: bool,
    ) -> Self {
        let (server_id, client_id) = (server_id.0, client_id.0);
        Self {
            epoch: epoch.0,
            group: group.0,
            server_id,
            client_id,
            rank_count: rank_count as u64,
            keep_alive: keep_alive.into(),
        }
    }

    /// Returns the epoch and the client id, if `keep_alive` is set.
    pub fn get_keep_alive_key(&self) -> Option<(EpochId, MemberId)> {
        (self.keep_alive == 1).then_some((EpochId(self.epoch), MemberId(self.client_id)))
    }

    /// Returns the bytes that `role` authenticates. They differ by role, which prevents a reflection attack.
    fn make_proof_input(&self, role: &[u8]) -> Vec<u8> {
        [role, bytemuck::bytes_of(self)].concat()
    }
}

/// A segment's file descriptor, and the number of ranks that have not fetched it yet.
type SegmentEntry = (Arc<OwnedFd>, u64);

#[derive(Default)]
pub struct SegmentServer(Mutex<SegmentTable>);

#[derive(Default)]
struct SegmentTable {
    /// Keyed by epoch and group. An entry stays until all its ranks have fetched it, or its group or epoch ends,
    /// so there is at most one for each group that a rank of this host is creating.
    segments: HashMap<(u128, u128), SegmentEntry>,
    ended_groups: EndedGroups,
}

impl SegmentServer {
    /// Creates the segment on the first `request`, so that clients do not wait for the server's own call.
    pub fn acquire_segment(&self, request: &SegmentRequest) -> io::Result<Arc<OwnedFd>> {
        let create_segment =
            || linux::create_memfd(Segment::get_required_bytes(request.rank_count as usize)).map(Arc::new);
        let mut table = self.0.lock();
        if table.ended_groups.contains_group(GroupId(request.group)) {
            // The client waits in this private segment for the event that failed the group. A refusal would look
            // like this rank's death.
            return create_segment();
        }
        let mut entry = match table.segments.entry((request.epoch, request.group)) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry((create_segment()?, request.rank_count)),
        };
        entry.get_mut().1 -= 1;
        Ok(if entry.get().1 == 0 { entry.remove().0 } else { entry.get().0.clone() })
    }

    /// Drops the segment of `group`, which has ended, even if some ranks have not fetched it.
    pub fn release_group(&self, group: GroupId) {
        let mut table = self.0.lock();
        table.ended_groups.insert_group(group);
        table.segments.retain(|&(_, segment_group), _| segment_group != group.0);
    }

    /// Drops the segments of epochs before `epoch`, which failed ranks never fetched.
    pub fn drop_stale_segments(&self, epoch: EpochId) {
        self.0.lock().segments.retain(|&(segment_epoch, _), _| segment_epoch >= epoch.0);
    }

    /// Authenticates and answers one request on `socket`. `member_id` is this server's id.
    pub async fn serve_request(
        &self,
        socket: &mut tokio::net::UnixStream,
        member_id: MemberId,
        token: &Token,
    ) -> io::Result<SegmentRequest> {
        let (mut request, mut proof) = (SegmentRequest::zeroed(), [0; 32]);
        if !linux::is_same_user(socket) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        socket.read_exact(bytemuck::bytes_of_mut(&mut request)).await?;
        socket.read_exact(&mut proof).await?;
        let is_valid =
            request.server_id == member_id.0 && (1..=MAX_RANKS.into()).contains(&request.rank_count);
        if !is_valid || !token.verify(&request.make_proof_input(b"client"), &proof) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        linux::send_descriptor(
            socket,
            &token.prove(&request.make_proof_input(b"server")),
            &*self.acquire_segment(&request)?,
        )?;
        Ok(request)
    }
}

/// A request that has been sent to a segment server.
pub struct SegmentFetch<'a> {
    pub socket: UnixStream,
    request: SegmentRequest,
    token: &'a Token,
}

impl<'a> SegmentFetch<'a> {
    pub fn send_request(request: SegmentRequest, token: &'a Token) -> io::Result<Self> {
        let mut socket =
            UnixStream::connect_addr(&linux::make_local_socket_address(MemberId(request.server_id)))?;
        if !linux::is_same_user(&socket) {
            return Err(io::Error::other("the segment server's socket belongs to another user"));
        }
        socket.write_all(
            &[bytemuck::bytes_of(&request), &token.prove(&request.make_proof_input(b"client"))].concat(),
        )?;
        socket.set_read_timeout(Some(RESPONSE_POLL_TIMEOUT))?;
        Ok(Self { socket, request, token })
    }

    /// Waits up to `RESPONSE_POLL_TIMEOUT` for the file descriptor. Returns `None` on timeout.
    pub fn poll_response(&self) -> io::Result<Option<OwnedFd>> {
        let mut proof = [0; 32];
        match linux::receive_descriptor(&self.socket, &mut proof) {
            Ok(memory) if self.token.verify(&self.request.make_proof_input(b"server"), &proof) => {
                Ok(Some(memory))
            }
            Ok(_) => Err(io::Error::other("the segment server's proof does not match the token")),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

/// Whether `member`, a process on this host, has definitely exited: its socket refuses connections.
pub fn has_exited(member: MemberId) -> bool {
    let result = UnixStream::connect_addr(&linux::make_local_socket_address(member));
    result.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}
