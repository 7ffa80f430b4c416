//! The MPI backend. It splits a collective into rounds, which bounds its staging memory and keeps counts
//! within MPI's 32-bit limit.

use std::ops::Range;

use ringleader::{Algorithm, Backend, Call, Communicator, Op, Operation, Result, Task};

use crate::context::MpiContext;
use crate::conversion::ElementConversion;
use crate::round::Round;

/// The bytes per round in each direction: small enough to stay in the CPU cache between copy and send.
const ROUND_BYTES: usize = 1 << 20;

/// The minimum block size per round. In large groups, it overrides `ROUND_BYTES` to avoid tiny messages.
const MIN_BLOCK_ELEMENTS: usize = 4096;

pub struct MpiBackend {
    context: MpiContext,
    round: Round,
    rank: usize,
    world_size: usize,
}

/// The element count of each block of this rank's input and output.
struct BlockLayout {
    send_counts: Vec<usize>,
    receive_counts: Vec<usize>,
    /// The largest element count of any rank's block, which determines the number of rounds.
    max_block_count: usize,
}

impl MpiBackend {
    pub fn from_communicator(comm: &Communicator) -> Result<Self> {
        Ok(Self {
            context: MpiContext::from_communicator(comm)?,
            round: Round::default(),
            rank: comm.rank(),
            world_size: comm.size(),
        })
    }

    /// Returns the block counts of `task`, or `None` if its operation transfers no data through MPI.
    fn compute_layout(&self, task: &mut Task<'_, '_>) -> Result<Option<BlockLayout>> {
        let (input_count, output_count) = (task.input().count(), task.output().count());
        let get_block_counts = |counts: Option<&[usize]>, default_count| {
            counts.map_or_else(|| vec![default_count; self.world_size], Vec::from)
        };
        let (send_counts, receive_counts) = match task.operation() {
            Operation::AllReduce | Operation::Reduce | Operation::Broadcast => {
                (vec![input_count], vec![output_count])
            }
            Operation::AllGather | Operation::Gather => {
                (vec![input_count], get_block_counts(task.counts(), input_count))
            }
            Operation::ReduceScatter | Operation::Scatter => {
                (get_block_counts(task.counts(), output_count), vec![output_count])
            }
            Operation::AllToAll => (
                get_block_counts(task.counts(), input_count / self.world_size),
                get_block_counts(task.receive_counts(), output_count / self.world_size),
            ),
            _ => return Ok(None),
        };
        let max_block_count = send_counts.iter().chain(&receive_counts).copied().max().unwrap_or(0);
        let mut layout = BlockLayout { send_counts, receive_counts, max_block_count };
        match (task.operation(), task.root() == Some(self.rank)) {
            (Operation::Reduce | Operation::Gather, false) | (Operation::Broadcast, true) => {
                layout.receive_counts.fill(0)
            }
            (Operation::Scatter | Operation::Broadcast, false) => layout.send_counts.fill(0),
            (Operation::AllToAll, _) if task.counts().is_some() => {
                // A rank knows only its own counts, but all ranks must run the same number of rounds.
                let mut max_block_count = [max_block_count as u64];
                task.run_part(Call::all_reduce(&mut max_block_count, Op::Max))?;
                layout.max_block_count = max_block_count[0] as usize;
            }
            _ => {}
        }
        Ok(Some(layout))
    }
}

impl Backend for MpiBackend {
    fn run(&mut self, task: &mut Task<'_, '_>) -> Result<()> {
        let dtype = task.input().dtype();
        let conversion = match task.op() {
            None => Some(ElementConversion::from_dtype(dtype)),
            // `Direct`, which `reproducible` selects, reduces in rank order. MPI does not guarantee any order.
            Some(_) if task.get_algorithm() == Algorithm::Direct && dtype.is_float() => None,
            Some(op) => ElementConversion::from_reduction(dtype, op, self.world_size),
        };
        let (Some(conversion), Some(layout)) = (conversion, self.compute_layout(task)?) else {
            return task.run_native();
        };

        let block_count = layout.send_counts.len().max(layout.receive_counts.len());
        let round_elements =
            (ROUND_BYTES / conversion.mpi_element_bytes / block_count).max(MIN_BLOCK_ELEMENTS);
        for start in (0..layout.max_block_count).step_by(round_elements) {
            let [send_ranges, receive_ranges] = [&layout.send_counts, &layout.receive_counts]
                .map(|counts| get_window_ranges(counts, start..start + round_elements));
            // SAFETY: the ranges derive from the operation's `layout`, and all ranks use a consistent layout
            // and the same `round_elements`.
            unsafe {
                self.round.run_collective(task, &self.context, &conversion, (&send_ranges, &receive_ranges))
            }?;
        }
        Ok(())
    }
}

/// Returns the buffer range of each block's elements at `window`, for contiguous blocks with `counts`.
fn get_window_ranges(counts: &[usize], window: Range<usize>) -> Vec<Range<usize>> {
    let clip_block = |end: &mut usize, &count: &usize| {
        let start = std::mem::replace(end, *end + count);
        Some(start + window.start.min(count)..start + window.end.min(count))
    };
    counts.iter().scan(0, clip_block).collect()
}
