//! The parameters of a call, and its signature: the values that must match on all ranks.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, IntoStaticStr, VariantArray, VariantNames};

macro_rules! define_call_enum {
    ($(#[$attribute:meta])* pub enum $name:ident $variants:tt) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[derive(Display, EnumString, FromRepr, IntoStaticStr, VariantArray, VariantNames)]
        #[strum(serialize_all = "snake_case", ascii_case_insensitive)]
        #[repr(u8)]
        $(#[$attribute])*
        pub enum $name $variants
    };
}

define_call_enum! {
    /// The type of a collective or point-to-point call.
    pub enum Operation {
        /// Every rank receives the reduction of all ranks' data.
        AllReduce,
        /// The root receives the reduction of all ranks' data.
        Reduce,
        /// Every rank receives the root's data.
        Broadcast,
        /// Every rank receives all ranks' data, in rank order.
        AllGather,
        /// The root receives all ranks' data, in rank order.
        Gather,
        /// Each rank receives its block of the root's data.
        Scatter,
        /// Each rank receives its block of the reduction of all ranks' data.
        ReduceScatter,
        /// Each rank receives its block of every rank's data.
        AllToAll,
        /// No rank returns before all ranks have entered the call.
        Barrier,
        /// Sends a message to one rank.
        Send,
        /// Receives a message from one rank.
        Receive,
        /// The ranks reach consensus that a step has completed.
        Commit,
        /// The rendezvous of a new group's members.
        NewGroup,
    }
}

define_call_enum! {
    /// The type of a buffer's elements.
    #[allow(missing_docs, reason = "each variant is named after its element type")]
    pub enum DType {
        F64, F32, F16, Bf16,
        #[strum(to_string = "f8e4m3")]
        F8E4M3,
        #[strum(to_string = "f8e5m2")]
        F8E5M2,
        I8, I16, I32, I64, U8, U16, U32, U64, Bool,
    }
}

define_call_enum! {
    /// The reduction operator that combines the ranks' elements.
    pub enum Op {
        /// Addition. Integers wrap on overflow. On `bool` it is logical OR.
        Sum,
        /// Multiplication. Integers wrap on overflow. On `bool` it is logical AND.
        Product,
        /// The minimum. NaN propagates.
        Min,
        /// The maximum. NaN propagates.
        Max,
        /// The sum divided by the rank count. Integers do not overflow, and round towards zero.
        Mean,
        /// Bitwise AND, for integers and `bool`.
        And,
        /// Bitwise OR, for integers and `bool`.
        Or,
        /// Bitwise XOR, for integers and `bool`.
        Xor,
    }
}

define_call_enum! {
    /// A collective's algorithm. An operation that does not implement the requested one uses `Auto`.
    #[derive(Default)]
    pub enum Algorithm {
        /// Selected by message size and topology.
        #[default]
        Auto,
        /// Pipelined between adjacent ranks of the ring.
        Ring,
        /// Takes log₂(rank count) rounds. Broadcast uses a binomial tree.
        #[strum(to_string = "log", serialize = "tree")]
        Log,
        /// Each block is sent directly to its owning rank, which reduces in rank order and rounds once.
        Direct,
        /// Three phases: intra-host, inter-host, then intra-host.
        Hierarchical,
    }
}

define_call_enum! {
    /// A lossy encoding for `f32` data that is sent between hosts.
    pub enum Compression {
        /// 16 bits per element, which halves the transfer size.
        Bf16,
        /// 8 bits per element and one scale per 256 elements, which is about a quarter of the transfer size.
        Int8,
    }
}

impl DType {
    /// Returns the size of one element in bytes.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// Whether the reduction `op` is defined for this type.
    #[inline]
    pub fn supports(self, op: Op) -> bool {
        match op {
            Op::And | Op::Or | Op::Xor => !self.is_float(),
            Op::Mean => self != Self::Bool,
            _ => true,
        }
    }
}

/// A call's sequence number in its group, and the parameters that must match on all ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// The sequence number, starting at 1 for a group's first collective. It is 0 for a send or receive.
    pub number: u64,
    /// The type of the call.
    pub operation: Operation,
    /// The element count of one rank's block if all blocks are equal, otherwise of all blocks.
    pub count: u64,
    /// The element type.
    pub dtype: DType,
    /// The reduction operator, if the operation has one.
    pub op: Option<Op>,
    /// The root rank, if the operation has one.
    pub root: Option<u32>,
    /// The requested algorithm.
    pub algorithm: Algorithm,
    /// The requested compression.
    pub compression: Option<Compression>,
    /// A hash of the remaining parameters, such as uneven counts or a shape; 0 if there are none.
    pub layout: u64,
    /// Whether the buffers are on a GPU, in a group that uses NCCL.
    pub on_gpu: bool,
}

/// The wire format of a [`Signature`], sent with a call's first bytes.
pub type PackedSignature = [u64; 4];

impl Signature {
    /// Creates the signature of call `number`, an `operation` with no payload.
    pub fn bare(number: u64, operation: Operation) -> Self {
        let algorithm = Algorithm::Auto;
        Self {
            number,
            operation,
            count: 0,
            dtype: DType::U8,
            op: None,
            root: None,
            algorithm,
            compression: None,
            layout: 0,
            on_gpu: false,
        }
    }

    /// Encodes the signature. Two signatures are equal if and only if their encodings are equal.
    #[inline]
    pub fn pack(&self) -> PackedSignature {
        let op = self.op.map_or(u8::MAX, |op| op as u8);
        let enum_bits = u32::from_le_bytes([
            self.operation as u8,
            self.dtype as u8,
            op,
            self.algorithm as u8
                | self.compression.map_or(3, |compression| compression as u8) << 5
                | u8::from(self.on_gpu) << 7,
        ]);
        let root = self.root.unwrap_or(u32::MAX);
        [self.number, self.count, self.layout, u64::from(root) << 32 | u64::from(enum_bits)]
    }

    /// The inverse of [`pack`](Self::pack). Returns `None` if the words are not a valid encoding.
    pub fn unpack([number, count, layout, root_and_enum_bits]: PackedSignature) -> Option<Self> {
        let [operation, dtype, op, algorithm] = (root_and_enum_bits as u32).to_le_bytes();
        Some(Self {
            number,
            operation: Operation::from_repr(operation)?,
            count,
            dtype: DType::from_repr(dtype)?,
            op: Op::from_repr(op),
            root: Some((root_and_enum_bits >> 32) as u32).filter(|&root| root != u32::MAX),
            algorithm: Algorithm::from_repr(algorithm & 0x1f)?,
            compression: Compression::from_repr(algorithm >> 5 & 3),
            on_gpu: algorithm >> 7 == 1,
            layout,
        })
    }

    /// Returns the operation and the sequence number, such as `all_reduce #1841`.
    pub fn name(&self) -> String {
        match self.number {
            0 => self.operation.to_string(),
            number => format!("{} #{number}", self.operation),
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_data =
            !matches!(self.operation, Operation::Barrier | Operation::Commit | Operation::NewGroup);
        let details = [
            has_data.then(|| format!("{} x {}", self.count, self.dtype)),
            self.op.filter(|_| has_data).map(|op| op.to_string()),
            self.root.map(|root| format!("{} {root}", if self.number == 0 { "peer" } else { "root" })),
            (self.algorithm != Algorithm::Auto).then(|| format!("algorithm {}", self.algorithm)),
            self.compression.map(|compression| format!("compressed to {compression}")),
            self.on_gpu.then(|| "on a GPU".into()),
            (self.layout != 0).then(|| format!("layout {:016x}", self.layout)),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        f.write_str(&self.name())?;
        if details.is_empty() { Ok(()) } else { write!(f, " ({})", details.join(", ")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signature_round_trips_through_pack_and_formats() {
        let bare = Signature::bare(7, Operation::Reduce);
        let full = Signature { count: 5, dtype: DType::Bf16, op: Some(Op::Max), root: Some(2), ..bare };
        for signature in [bare, full, Signature { compression: Some(Compression::Int8), ..full }] {
            assert_eq!(Signature::unpack(signature.pack()), Some(signature));
        }
        assert_eq!(full.to_string(), "reduce #7 (5 x bf16, max, root 2)");
        assert_eq!(Signature::unpack([u64::MAX; 4]), None);
    }
}
