//! The coordinator's description of an epoch: its members, their ranks and the ring order.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::sync::{Arc, OnceLock, RwLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

use crate::failure::{Failure, Identity};
use crate::ids::{Epoch, EpochId, HostId, JobId, MemberId, Rank, Text};

use crate::limits::{MAX_ADDRESSES, MAX_NAME_BYTES, MAX_RANKS, MAX_SMALL_JOB_RANKS};

/// The transports that a rank may use.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames,
)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum LinkChoice {
    /// Shared memory within a host, and between hosts QUIC, or TLS on TCP where UDP is blocked.
    #[default]
    Auto,
    /// QUIC to every peer, including peers on the same host.
    Quic,
    /// TLS on TCP to every peer, including peers on the same host.
    Tcp,
    /// Like `Tcp`, but if the peer also selects it, data is unencrypted after both endpoints have
    /// authenticated with the token. Intended for fast, trusted networks.
    TcpPlain,
}

impl LinkChoice {
    /// Whether this choice allows only TCP, and therefore excludes QUIC.
    pub fn is_tcp(self) -> bool {
        matches!(self, Self::Tcp | Self::TcpPlain)
    }
}

/// The transport between two ranks.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum LinkKind {
    /// Shared memory, within a host.
    #[serde(rename = "shm")]
    #[strum(to_string = "shm")]
    SharedMemory,
    /// QUIC on UDP.
    Quic,
    /// TLS on TCP.
    Tcp,
    /// Unencrypted TCP.
    TcpPlain,
}

/// The properties that a worker reports when it joins.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: MemberId,
    /// Used only for display. `host` determines locality.
    pub hostname: Text,
    pub pid: u32,
    /// Equal for members that can share memory.
    pub host: HostId,
    /// Equal for members that run on the same kernel, and therefore compete for CPU cores.
    pub kernel_id: u64,
    /// The worker's CPU affinity mask.
    pub cores: CoreSet,
    /// The worker's network zone, in a cluster with several sites.
    pub zone: Text,
    pub link: LinkChoice,
    /// Whether the coordinator is embedded in the worker's process.
    pub hosts_coordinator: bool,
    /// The listen port, for both UDP and TCP.
    pub port: u16,
    /// The addresses at which other hosts may reach `port`, in order of preference.
    pub addresses: Vec<SocketAddr>,
}

/// A bitmap with one bit per CPU core.
pub type CoreSet = Vec<u64>;

/// The maximum length of a [`CoreSet`], for 16,384 cores.
const MAX_CORE_SET_WORDS: usize = 256;

impl Member {
    /// Returns the reason for which a coordinator must not store this record, if a field exceeds its limit.
    pub fn check_limits(&self) -> Result<(), Text> {
        let lengths = [
            ("zone", self.zone.0.len(), MAX_NAME_BYTES, "bytes"),
            ("hostname", self.hostname.0.len(), MAX_NAME_BYTES, "bytes"),
            ("addresses", self.addresses.len(), MAX_ADDRESSES, "entries"),
            ("cores", self.cores.len(), MAX_CORE_SET_WORDS, "words"),
        ];
        match lengths.into_iter().find(|(_, length, max_length, _)| length > max_length) {
            Some((name, length, max_length, unit)) => {
                Err(Text(format!("`{name}` must have at most {max_length} {unit}, got {length}")))
            }
            None => Ok(()),
        }
    }

    /// Returns the addresses at which this member should dial `other`, in order of preference.
    pub fn get_peer_addresses(&self, other: &Member) -> Vec<SocketAddr> {
        if self.host == other.host {
            vec![(Ipv4Addr::LOCALHOST, other.port).into()]
        } else {
            other.addresses.clone()
        }
    }

    /// Whether this member and `other` exchange data through shared memory.
    pub fn shares_memory_with(&self, other: &Member) -> bool {
        self.id == other.id
            || (self.host == other.host && self.link == LinkChoice::Auto && other.link == LinkChoice::Auto)
    }
}

/// A number sequence, delta-encoded from 0 and stored as `(step, length)` runs. A per-rank list for a
/// regular cluster of ten thousand ranks takes a few bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeltaRuns(Vec<(i32, u32)>);

impl FromIterator<u32> for DeltaRuns {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        let (mut runs, mut previous) = (Vec::<(i32, u32)>::new(), 0);
        for number in numbers {
            let step = number.wrapping_sub(std::mem::replace(&mut previous, number)) as i32;
            match runs.last_mut() {
                Some((run_step, length)) if *run_step == step => *length += 1,
                _ => runs.push((step, 1)),
            }
        }
        Self(runs)
    }
}

impl DeltaRuns {
    /// Decodes the sequence, truncated to `MAX_RANKS` values.
    pub fn iter_values(&self) -> impl Iterator<Item = u32> {
        let steps = self.0.iter().flat_map(|&(step, length)| std::iter::repeat_n(step, length as usize));
        steps.take(MAX_RANKS as usize).scan(0u32, |number, step| {
            *number = number.wrapping_add_signed(step);
            Some(*number)
        })
    }
}

/// The part of an epoch's description that is identical for all members.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochLayout {
    pub job: JobId,
    pub epoch: Epoch,
    pub id: EpochId,
    /// The number of the last commit before this epoch.
    pub committed: u64,
    /// The heartbeat timeout after which a rank is declared dead.
    pub dead_after: Duration,
    /// The rank whose process embeds the coordinator. Losing the coordinator implies that this rank died.
    pub coordinator_host: Option<Rank>,
    /// A permutation of the ranks in which each zone, each host and each island is contiguous.
    pub ring: DeltaRuns,
    /// The sizes of the *islands* (sets of ranks that share memory), in ring order.
    pub islands: DeltaRuns,
    /// Indexed by rank: 1 if the member holds the state of the last commit, otherwise 0.
    pub state_holders: DeltaRuns,
}

/// The description of an epoch that is sent to one rank. In a large job it includes only nearby members, so
/// that control traffic is not quadratic in the world size. The rank looks up other members on demand.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankPlan {
    pub layout: Arc<EpochLayout>,
    /// All members in a small job. In a large job, the rank's host and the adjacent rank on each side.
    pub members: Vec<(Rank, Arc<Member>)>,
}

/// The decoded layout of one epoch, with the member records received so far.
#[derive(Debug)]
pub struct Plan {
    layout: Arc<EpochLayout>,
    /// The decoded [`EpochLayout::ring`].
    pub ring: Vec<Rank>,
    /// Indexed by rank: `(ring position, island index)`.
    positions: Vec<(u32, u32)>,
    /// The decoded [`EpochLayout::state_holders`].
    pub state_holders: Vec<bool>,
    members: Vec<OnceLock<Arc<Member>>>,
    rank_by_id: RwLock<HashMap<MemberId, Rank>>,
}

impl Deref for Plan {
    type Target = EpochLayout;

    fn deref(&self) -> &EpochLayout {
        &self.layout
    }
}

impl Plan {
    /// Decodes `rank_plan`. Returns `None` if the lists in its layout are inconsistent.
    pub fn new(rank_plan: &RankPlan) -> Option<Self> {
        let layout = rank_plan.layout.clone();
        let ring: Vec<_> = layout.ring.iter_values().map(Rank).collect();
        let state_holders: Vec<_> = layout.state_holders.iter_values().map(|flag| flag == 1).collect();
        let mut islands = (0..)
            .zip(layout.islands.iter_values())
            .flat_map(|(island, size)| std::iter::repeat_n(island, size as usize));
        let mut positions = vec![None; ring.len()];
        for (position, rank) in (0..).zip(&ring) {
            *positions.get_mut(rank.index())? = Some((position, islands.next()?));
        }
        drop(islands);
        let (positions, members) =
            (positions.into_iter().collect::<Option<_>>()?, vec![OnceLock::new(); ring.len()]);
        let plan = Self { layout, ring, positions, state_holders, members, rank_by_id: RwLock::default() };
        plan.add_members(&rank_plan.members);
        (plan.state_holders.len() == plan.get_world_size()).then_some(plan)
    }

    /// Builds the description of this epoch to send to `rank`.
    pub fn make_rank_plan(&self, rank: Rank) -> RankPlan {
        let (size, position) = (self.get_world_size(), self.positions[rank.index()].0 as usize);
        let ranks: Vec<_> = if self.is_small() {
            self.iter_ranks().collect()
        } else {
            // Select the ranks on the same host, and the adjacent ring rank on each side of them.
            let host = self.get_member(rank).map(|member| member.host);
            let get_rank_at = |position: usize| self.ring[position % size];
            let find_host_boundary = |step: usize| {
                (1..size).find(|distance| {
                    self.get_member(get_rank_at(position + distance * step)).map(|member| member.host) != host
                })
            };
            let (backward_distance, forward_distance) =
                (find_host_boundary(size - 1).unwrap_or(0), find_host_boundary(1).unwrap_or(size - 1));
            (0..=backward_distance + forward_distance)
                .map(|offset| get_rank_at(position + size - backward_distance + offset))
                .collect()
        };
        let get_entry = |rank: Rank| Some((rank, self.get_member(rank)?.clone()));
        RankPlan { layout: self.layout.clone(), members: ranks.into_iter().filter_map(get_entry).collect() }
    }

    /// Stores the records in `members`, ignoring ranks that are out of range or already known.
    pub fn add_members(&self, members: &[(Rank, Arc<Member>)]) {
        for (rank, member) in members {
            if self.members.get(rank.index()).is_some_and(|slot| slot.set(member.clone()).is_ok()) {
                self.rank_by_id
                    .write()
                    .expect("no code panics while holding this lock")
                    .insert(member.id, *rank);
            }
        }
    }

    pub fn get_world_size(&self) -> usize {
        self.ring.len()
    }

    /// Whether every rank receives all member records, and membership events are broadcast immediately.
    pub fn is_small(&self) -> bool {
        self.get_world_size() <= MAX_SMALL_JOB_RANKS
    }

    /// Iterates over all ranks in ascending order.
    pub fn iter_ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.get_world_size() as u32).map(Rank)
    }

    /// Returns the member record of `rank` if it is known. Members on the local host are always known.
    pub fn get_member(&self, rank: Rank) -> Option<&Arc<Member>> {
        self.members.get(rank.index())?.get()
    }

    /// Iterates over the known members in rank order.
    pub fn iter_members(&self) -> impl Iterator<Item = (Rank, &Arc<Member>)> {
        self.iter_ranks().filter_map(|rank| Some((rank, self.get_member(rank)?)))
    }

    /// Returns the rank of member `id` if its record is known.
    pub fn find_rank(&self, id: MemberId) -> Option<Rank> {
        self.rank_by_id.read().expect("no code panics while holding this lock").get(&id).copied()
    }

    /// Returns the island index of `rank`, which is equal for ranks that share memory.
    pub fn get_shared_memory_domain(&self, rank: Rank) -> u32 {
        self.positions[rank.index()].1
    }

    /// Returns the identity of `rank`, with an empty hostname and pid 0 if its member record is unknown.
    pub fn get_identity(&self, rank: Rank) -> Identity {
        let (hostname, pid) =
            self.get_member(rank).map(|member| (member.hostname.clone(), member.pid)).unwrap_or_default();
        Identity { rank, hostname, pid }
    }

    /// Builds the [`Failure::Unreachable`] for the link from rank `from` to rank `to`.
    pub fn make_unreachable_failure(&self, from: Rank, to: Rank, cause: Option<Text>) -> Failure {
        let endpoints = self.get_member(from).zip(self.get_member(to));
        let tried = endpoints.map(|(from, to)| from.get_peer_addresses(to)).unwrap_or_default();
        Failure::Unreachable { from: self.get_identity(from), to: self.get_identity(to), tried, cause }
    }
}
