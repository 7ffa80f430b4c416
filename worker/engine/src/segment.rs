//! Gets the shared-memory segment of a group's members on this host.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_core::error::{Error, Result};
use ringleader_shared::failure::{Death, Failure};
use ringleader_shared::timer::ActiveTimer;
use ringleader_sys::linux;
use ringleader_transport::shm::Segment;
use ringleader_transport::shm::segment_server::{SegmentFetch, SegmentRequest};

use crate::context::GroupContext;
use crate::wait::Waiter;

/// How long to wait for a membership event after a segment server disconnects, before reporting it dead.
const MEMBERSHIP_EVENT_TIMEOUT: Duration = Duration::from_millis(500);

/// Creates or fetches the shared-memory segment of the group's members on this host, and maps it.
pub fn map_shared_memory(context: &GroupContext, waiter: &mut Waiter<'_>) -> Result<Arc<Segment>> {
    let local_ranks = &context.topology.host_ranks;
    // The lowest global rank serves the segment: members agree on it even if their rank orders differ.
    let server_rank = *local_ranks
        .iter()
        .min_by_key(|&&rank| context.global_ranks[rank])
        .expect("`topology.host_ranks` must contain this rank");
    let endpoints = [context.get_member(server_rank).id, context.rank_context.member_id];
    let request = SegmentRequest::new(
        context.plan.id,
        context.state.id,
        local_ranks.len(),
        endpoints,
        context.is_world(),
    );
    let map_error = Error::wrap_system_error("create shared memory");
    let memory = match local_ranks.len() {
        1 => Arc::new(linux::create_memfd(Segment::get_required_bytes(1)).map_err(map_error)?),
        _ if server_rank == context.rank => {
            context.rank_context.segment_server.acquire_segment(&request).map_err(map_error)?
        }
        _ => Arc::new(fetch_segment(context, request, server_rank, waiter)?),
    };
    let index =
        local_ranks.binary_search(&context.rank).expect("`topology.host_ranks` must contain this rank");
    Segment::map_memory(&memory, local_ranks.len(), index)
        .map_err(Error::wrap_system_error("map shared memory"))
}

fn fetch_segment(
    context: &GroupContext,
    request: SegmentRequest,
    server_rank: usize,
    waiter: &mut Waiter<'_>,
) -> Result<OwnedFd> {
    let mut attempt = SegmentFetch::send_request(
        request,
        context.rank_context.token.as_ref().expect("a rank with peers has a token"),
    );
    let mut disconnect_timer = ActiveTimer::default();
    loop {
        let iteration_start = Instant::now();
        match attempt.and_then(|fetch| Ok((fetch.poll_response()?, fetch))) {
            Ok((Some(memory), fetch)) => {
                if context.is_world() {
                    context.rank_context.control_plane.add_local_peer(
                        context.plan.id,
                        context.get_member(server_rank).id,
                        fetch.socket,
                    );
                }
                return Ok(memory);
            }
            Ok((None, fetch)) => attempt = Ok(fetch),
            Err(error) if !is_disconnect_error(&error) => {
                let action = format!(
                    "get shared memory from {} (set RINGLEADER_LINK=quic to disable shared memory)",
                    context.get_identity(server_rank)
                );
                return Err(Error::wrap_system_error(&action)(error));
            }
            Err(_) if disconnect_timer.advance_to(Instant::now()) > MEMBERSHIP_EVENT_TIMEOUT => {
                return Err(Failure::Died(context.get_identity(server_rank), Death::ConnectionClosed).into());
            }
            Err(error) => {
                std::thread::sleep(Duration::from_micros(200));
                attempt = Err(error);
            }
        }
        waiter.check_group()?;
        waiter.record_sleep(Some(server_rank), iteration_start.elapsed())?;
    }
}

fn is_disconnect_error(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof)
}
