//! Negotiates whether each group uses NCCL, and distributes the NCCL unique ID.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use ringleader_shared::gpu::{BackendDecision, BackendProposal, GpuInfo, format_nccl_version};
use ringleader_shared::ids::{GroupId, Rank, Text};
use ringleader_shared::message::{GroupProgress, ToWorker};

use super::context::Context;
use super::group_events::GROUP_RETENTION;
use super::membership::{EpochMembership, collect_open_groups};

/// The negotiations in progress in one epoch. Each is removed when it completes, or its group fails or closes.
#[derive(Default)]
pub struct BackendNegotiations(BTreeMap<GroupId, BackendNegotiation>);

#[derive(Default)]
struct BackendNegotiation {
    proposals: BTreeMap<Rank, BackendProposal>,
    decision: Option<BackendDecision>,
    last_proposal_time: Duration,
}

impl BackendNegotiations {
    pub fn add_proposal(
        &mut self,
        rank: Rank,
        proposal: BackendProposal,
        membership: &EpochMembership,
        cx: &mut Context,
    ) {
        let group = proposal.group;
        let negotiation = self.0.entry(group).or_default();
        negotiation.proposals.insert(rank, proposal);
        negotiation.last_proposal_time = cx.now;
        if negotiation.poll_completion(group, membership, cx) {
            self.0.remove(&group);
        }
    }

    pub fn poll_negotiations(&mut self, membership: &EpochMembership, cx: &mut Context) {
        let open_groups = LazyCell::new(|| collect_open_groups(&membership.members));
        self.0.retain(|&group, negotiation| {
            let is_closed =
                cx.now >= negotiation.last_proposal_time + GROUP_RETENTION && !open_groups.contains(&group);
            !is_closed && !negotiation.poll_completion(group, membership, cx)
        });
    }
}

impl BackendNegotiation {
    /// Decides the backend if possible and sends the decision. Returns whether the negotiation is complete.
    fn poll_completion(&mut self, group: GroupId, membership: &EpochMembership, cx: &mut Context) -> bool {
        if membership.group_events.has_failed(group) {
            return true;
        }
        let Some(first_proposal) = self.proposals.values().next() else { return true };
        let get_progress = |rank: Rank| {
            membership
                .members
                .get(rank.index())?
                .progress
                .iter()
                .find(|progress_entry| progress_entry.group == group)
        };
        let ranks_without_proposal: Vec<_> = first_proposal
            .members
            .iter()
            .copied()
            .filter(|rank| !self.proposals.contains_key(rank))
            .collect();
        let uses_host_buffers = |progress_entry: &GroupProgress| {
            progress_entry.blocked.is_some_and(|call| call.number >= first_proposal.call_number)
        };
        if self.decision.is_none() {
            let decision = match ranks_without_proposal
                .iter()
                .find(|&&rank| get_progress(rank).is_some_and(uses_host_buffers))
            {
                Some(rank) => Err(format!("rank {rank} holds host buffers")),
                None if ranks_without_proposal.is_empty() => decide_backend(&self.proposals),
                None => return false,
            };
            let after_call_number =
                self.proposals.values().map(|proposal| proposal.call_number).max().unwrap_or(0);
            self.decision = Some(decision.unwrap_or_else(|reason| BackendDecision::Staged {
                reason: Text(reason),
                after_call_number,
            }));
        }
        // Ranks without a proposal do not wait for the decision. They must receive it before the proposing
        // ranks continue, or they would not split the next call into chunks.
        let ranks_without_decision: Vec<_> = ranks_without_proposal
            .into_iter()
            .filter(|&rank| !get_progress(rank).is_some_and(|progress_entry| progress_entry.has_gpu_decision))
            .collect();
        let proposing_ranks: Vec<_> = self.proposals.keys().copied().collect();
        for &rank in
            if ranks_without_decision.is_empty() { &proposing_ranks } else { &ranks_without_decision }
        {
            self.decision.iter().for_each(|decision| {
                membership.send_message(rank, ToWorker::GpuDecision(group, decision.clone()), cx)
            });
        }
        ranks_without_decision.is_empty()
    }
}

/// Returns the NCCL decision if all `proposals` are compatible, or else the reason why NCCL cannot be used.
fn decide_backend(proposals: &BTreeMap<Rank, BackendProposal>) -> Result<BackendDecision, String> {
    let results = proposals.iter().map(|(&rank, proposal)| {
        proposal
            .gpu_info
            .as_ref()
            .map(|gpu_info| (rank, gpu_info))
            .map_err(|reason| format!("rank {rank} {reason}"))
    });
    let gpu_infos: Vec<(Rank, &GpuInfo)> = results.collect::<Result<_, _>>()?;
    let mut rank_by_gpu = HashMap::new();
    for &(rank, gpu_info) in &gpu_infos {
        let (first_rank, version) = (gpu_infos[0].0, gpu_infos[0].1.nccl_version);
        if gpu_info.nccl_version != version {
            return Err(format!(
                "rank {first_rank} has NCCL {}, but rank {rank} has {}",
                format_nccl_version(version),
                format_nccl_version(gpu_info.nccl_version)
            ));
        }
        if let Some(other_rank) = rank_by_gpu.insert(gpu_info.gpu_id, rank) {
            return Err(format!("ranks {other_rank} and {rank} share a GPU"));
        }
    }
    let unique_id = gpu_infos
        .iter()
        .find_map(|(_, gpu_info)| gpu_info.unique_id.clone())
        .ok_or("no rank generated an NCCL unique ID")?;
    Ok(BackendDecision::Nccl {
        unique_id,
        supports_fp8: gpu_infos.iter().all(|(_, gpu_info)| gpu_info.supports_fp8),
    })
}
