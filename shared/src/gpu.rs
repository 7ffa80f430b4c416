//! The messages with which a group negotiates whether to use NCCL for GPU buffers.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::ids::{GroupId, Rank, Text};

/// The requested backend for GPU buffers. Host buffers always use the native backend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum BackendChoice {
    /// Use NCCL if it is available, and otherwise the native backend with staging through pinned memory.
    #[default]
    Auto,
    /// Always use the native backend.
    Native,
    /// Require NCCL, and fail if it cannot be used.
    Nccl,
}

/// One member's input to the backend negotiation, sent before its first call on GPU buffers in a group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BackendProposal {
    pub group: GroupId,
    pub members: Vec<Rank>,
    /// The sequence number of the member's next collective. A rank that is blocked in that call without
    /// having sent a proposal is using host buffers.
    pub call_number: u64,
    /// The member's GPU and NCCL properties, or the reason why it cannot use NCCL.
    pub gpu_info: Result<GpuInfo, Text>,
}

/// The properties of a rank's GPU and NCCL library.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GpuInfo {
    /// Equal for ranks that NCCL considers to be on the same GPU.
    pub gpu_id: u128,
    /// NCCL's version code, such as 22803.
    pub nccl_version: u32,
    /// Whether both the GPU and the NCCL version support fp8 reductions.
    pub supports_fp8: bool,
    /// A newly generated NCCL unique ID. Only the group's first rank sets it.
    pub unique_id: Option<Vec<u8>>,
}

/// The backend that a group uses for GPU buffers, fixed for the group's lifetime.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum BackendDecision {
    Nccl {
        /// The NCCL unique ID from the group's first rank.
        unique_id: Vec<u8>,
        /// Whether every member supports fp8 reductions.
        supports_fp8: bool,
    },
    /// GPU buffers are staged through pinned memory and use the native backend.
    Staged {
        /// The reason why NCCL cannot be used.
        reason: Text,
        /// Collectives with a greater sequence number are split into chunks. This call is not, because a
        /// rank may have started it before receiving the decision.
        after_call_number: u64,
    },
}

/// Formats an NCCL version code such as 22803 as `2.28.3`.
pub fn format_nccl_version(version: u32) -> String {
    format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
}
