//! Builds join requests for test clients that implement the coordinator protocol directly.

use std::time::Duration;

use ringleader_shared::ids::{HostId, MemberId, Text, WorldSize};
use ringleader_shared::message::{JoinHistory, JoinRequest};
use ringleader_shared::plan::Member;

const RANKS_PER_HOST: u32 = 8;

/// Returns the join request of worker `worker_index` in a cluster with `RANKS_PER_HOST` workers per host.
pub fn make_join_request(worker_index: u32, world_size: WorldSize) -> JoinRequest {
    let host = worker_index / RANKS_PER_HOST;
    let member = Member {
        id: MemberId(fastrand::u64(..)),
        hostname: Text(format!("node-{host:05}")),
        pid: 1000 + worker_index,
        host: HostId(host.into()),
        kernel_id: host.into(),
        cores: vec![u64::MAX],
        zone: Text::default(),
        link: Default::default(),
        hosts_coordinator: false,
        port: 40_000,
        addresses: vec![([127, 0, 0, 1], 40_000).into()],
    };
    let dead_after = Some(Duration::from_secs(30));
    JoinRequest {
        job: Default::default(),
        world_size,
        rank: None,
        dead_after,
        unnamed_launch: None,
        member,
        history: JoinHistory::None,
    }
}
