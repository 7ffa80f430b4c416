//! Variable-size collectives that exchange their counts first. If every rank already knows the counts,
//! [`Call::counts`] saves one communication round.

use ringleader_shared::call::Operation;

use super::Communicator;
use ringleader_core::buffer::{Buffer, allocate_zeroed};
use ringleader_core::call::{Call, sum_counts};
use ringleader_core::element::Element;
use ringleader_core::error::Result;

impl Communicator {
    /// Concatenates all ranks' variable-length `input` in rank order, and also returns each rank's count.
    pub fn all_gather_uneven<T: Element>(&self, input: &[T]) -> Result<(Vec<T>, Vec<usize>)> {
        let _guard = self.group.enter_composite_call(Operation::AllGather)?;
        let counts = self.gather_counts(input.len())?;
        let mut output = self.allocate_output(Operation::AllGather, sum_counts(&counts))?;
        self.run(Call::all_gather(input, &mut output).counts(&counts))?;
        Ok((output, counts))
    }

    /// Concatenates all ranks' variable-length `input` on `root`. Other ranks get only the per-rank counts.
    pub fn gather_uneven<T: Element>(&self, input: &[T], root: usize) -> Result<(Vec<T>, Vec<usize>)> {
        let _guard = self.group.enter_composite_call(Operation::Gather)?;
        self.check_root(Operation::Gather, root)?;
        let counts = self.gather_counts(input.len())?;
        let mut output = self
            .allocate_output(Operation::Gather, if self.rank() == root { sum_counts(&counts) } else { 0 })?;
        self.run(Call::gather(input, &mut output, root).counts(&counts))?;
        Ok((output, counts))
    }

    /// Returns this rank's block of the `input` of `root`. `input` and `counts` are ignored on other ranks.
    pub fn scatter_uneven<T: Element>(&self, input: &[T], counts: &[usize], root: usize) -> Result<Vec<T>> {
        let _guard = self.group.enter_composite_call(Operation::Scatter)?;
        self.check_root(Operation::Scatter, root)?;
        let mut wire_counts = vec![0; self.size()];
        if self.rank() == root {
            self.check_counts(Operation::Scatter, input.into(), counts)?;
            wire_counts = to_wire(counts);
        }
        self.broadcast(&mut wire_counts, root)?;
        let counts = from_wire(wire_counts);
        let mut output = self.allocate_output(Operation::Scatter, counts[self.rank()])?;
        self.run(Call::scatter(input, &mut output, root).counts(&counts))?;
        Ok(output)
    }

    /// Sends `counts[r]` elements of `input` to rank `r`. Returns the received elements in rank order, and
    /// the number received from each rank.
    pub fn all_to_all_uneven<T: Element>(
        &self,
        input: &[T],
        counts: &[usize],
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let _guard = self.group.enter_composite_call(Operation::AllToAll)?;
        self.check_counts(Operation::AllToAll, input.into(), counts)?;
        let mut receive_counts = vec![0u64; self.size()];
        self.all_to_all(&to_wire(counts), &mut receive_counts)?;
        let receive_counts = from_wire(receive_counts);
        let mut output = self.allocate_output(Operation::AllToAll, sum_counts(&receive_counts))?;
        self.run(Call::all_to_all(input, &mut output).counts(counts).receive_counts(&receive_counts))?;
        Ok((output, receive_counts))
    }

    /// Copies the `elements` of `root` to every rank, resizing `elements` to the root's length.
    pub fn broadcast_uneven<T: Element>(&self, elements: &mut Vec<T>, root: usize) -> Result<()> {
        let _guard = self.group.enter_composite_call(Operation::Broadcast)?;
        let mut count = [elements.len() as u64];
        self.broadcast(&mut count, root)?;
        if elements.len() as u64 != count[0] {
            *elements = self.allocate_output(Operation::Broadcast, count[0] as usize)?;
        }
        self.broadcast(elements, root)
    }

    fn gather_counts(&self, local_count: usize) -> Result<Vec<usize>> {
        let mut counts = vec![0u64; self.size()];
        self.all_gather(&[local_count as u64], &mut counts)?;
        Ok(from_wire(counts))
    }

    /// Allocates `count` zeroed elements. An error fails the group, as peers are entering the next call.
    fn allocate_output<T: Element>(&self, operation: Operation, count: usize) -> Result<Vec<T>> {
        allocate_zeroed(count).map_err(|error| self.group.fail_call(operation, error))
    }

    fn check_root(&self, operation: Operation, root: usize) -> Result<()> {
        let format_reason = || format!("root {root} is out of range for a group of {} ranks", self.size());
        if root < self.size() { Ok(()) } else { Err(self.group.reject_call(operation, format_reason())) }
    }

    fn check_counts(&self, operation: Operation, input: Buffer<'_>, counts: &[usize]) -> Result<()> {
        if counts.len() == self.size() && sum_counts(counts) == input.count() {
            return Ok(());
        }
        let reason = format!(
            "`counts` must have {} entries that sum to the `input` length {}, got {counts:?}",
            self.size(),
            input.count()
        );
        Err(self.group.reject_call(operation, reason))
    }
}

fn to_wire(counts: &[usize]) -> Vec<u64> {
    counts.iter().map(|&count| count as u64).collect()
}

fn from_wire(counts: Vec<u64>) -> Vec<usize> {
    counts.into_iter().map(|count| count as usize).collect()
}
