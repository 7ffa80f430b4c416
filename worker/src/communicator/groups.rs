//! Group creation, lookup and listing.

use std::collections::BTreeSet;
use std::ops::Index;

use ringleader_shared::call::Operation;
use ringleader_shared::ids::compute_fingerprint;
use ringleader_shared::limits::{MAX_GROUPS, MAX_NAME_BYTES};

use super::Communicator;
use ringleader_core::error::{Error, Result};
use ringleader_engine::group::Group;

/// Each axis is a group, and the world is another.
const MAX_GRID_AXES: usize = MAX_GROUPS - 1;

/// One rank's groups in a process grid, one per axis, indexed by axis name.
#[derive(Debug, Clone)]
pub struct Grid(Vec<Communicator>);

impl Grid {
    /// Returns the group along `axis`. This rank's index in that group is its coordinate on the axis.
    pub fn axis(&self, axis: &str) -> Option<&Communicator> {
        self.0.iter().find(|group| group.name() == axis)
    }
}

impl Index<&str> for Grid {
    type Output = Communicator;

    fn index(&self, axis: &str) -> &Communicator {
        self.axis(axis).unwrap_or_else(|| panic!("the grid has no axis {axis:?}"))
    }
}

impl Communicator {
    /// Creates a group of `ranks` of this communicator, in the listed order. Only members need to call
    /// this; on any other rank it returns `None` immediately.
    ///
    /// The group exists until it is closed or its epoch ends. Until then this rank cannot join another
    /// group with the same `name`.
    pub fn group(&self, name: &str, ranks: impl IntoIterator<Item = usize>) -> Result<Option<Communicator>> {
        self.make_group(name, &ranks.into_iter().take(self.size() + 1).collect::<Vec<_>>())
    }

    fn make_group(&self, name: &str, ranks: &[usize]) -> Result<Option<Communicator>> {
        let (context, members) = (self.get_context(), BTreeSet::from_iter(ranks.iter().copied()));
        context.check_process()?;
        if members.len() != ranks.len() || members.last().is_some_and(|&max_rank| max_rank >= self.size()) {
            let reason = format!(
                "group {name:?}: `ranks` must be unique and less than the communicator size {}, got {ranks:?}",
                self.size()
            );
            return Err(Error::Argument(reason));
        }
        if !members.contains(&self.rank()) {
            return Ok(None);
        }
        self.check_name(name).map_err(Error::Argument)?;
        // The ID is independent of rank order, so ranks that pass different orders get a mismatch error.
        let members: Vec<_> = members.into_iter().collect();
        let seed = compute_fingerprint(&[
            &context.state.id.0.to_le_bytes(),
            name.as_bytes(),
            bytemuck::cast_slice(&members),
        ]);
        let (id, ranks) = (
            self.worker.allocate_group_id(seed)?,
            ranks.iter().map(|&rank| context.global_ranks[rank]).collect(),
        );
        let group =
            Group::open_group(&context.rank_context, &context.plan, id, name, ranks, self.defaults.timeout)?;
        Self::from_group(
            &self.worker,
            group,
            self.defaults,
            self.plug_in.clone(),
            self.membership_guard.clone(),
        )
        .map(Some)
    }

    /// Splits this group: ranks with the same `colour` form a group, ordered by `key` and then by their
    /// rank in this group. All ranks must call this. A rank whose `colour` is `None` gets `None`.
    pub fn split(&self, name: &str, colour: Option<u64>, key: i64) -> Result<Option<Communicator>> {
        if let Some(reason) = colour.and_then(|_| self.check_name(name).err()) {
            return Err(self.group.reject_call(Operation::NewGroup, reason));
        }
        let local_entry = [
            colour.is_some().into(),
            colour.unwrap_or(0),
            key as u64,
            compute_fingerprint(&[name.as_bytes()]) as u64,
        ];
        let mut entries = vec![[0u64; 4]; self.size()];
        self.all_gather(&local_entry, entries.as_flattened_mut())?;
        let mut ranks: Vec<_> = (0..self.size())
            .filter(|&rank| colour.is_some() && entries[rank][..2] == local_entry[..2])
            .collect();
        if let Some(peer_rank) = ranks.iter().find(|&&rank| entries[rank][3] != local_entry[3]) {
            return Err(Error::Argument(format!(
                "group {name:?}: rank {peer_rank} passed the same `colour` {colour:?} with a different `name`"
            )));
        }
        ranks.sort_by_key(|&rank| entries[rank][2] as i64);
        self.make_group(name, &ranks)
    }

    /// Arranges this group's ranks as a row-major grid, and creates one group per axis with that axis's
    /// name. Consecutive ranks, which usually share a host, differ in the last axis.
    ///
    /// ```
    /// # ringleader::threads(4, |comm| {
    /// let grid = comm.grid(&[("data", 2), ("tensor", 2)])?;
    /// assert_eq!(grid["data"].rank() * 2 + grid["tensor"].rank(), comm.rank());
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn grid(&self, axes: &[(&str, usize)]) -> Result<Grid> {
        if axes.len() > MAX_GRID_AXES {
            let reason = format!("`axes` must have at most {MAX_GRID_AXES} entries, got {}", axes.len());
            return Err(self.group.reject_call(Operation::NewGroup, reason));
        }
        let rank_count = axes.iter().fold(1usize, |rank_count, (_, size)| rank_count.saturating_mul(*size));
        let names = BTreeSet::from_iter(axes.iter().map(|(name, _)| *name));
        let validation = match names.iter().try_for_each(|name| self.check_name(name)) {
            _ if rank_count != self.size() => Err(format!(
                "the sizes in `axes` {axes:?} multiply to {rank_count}, expected the communicator size {}",
                self.size()
            )),
            _ if names.len() != axes.len() => {
                Err(format!("the names in `axes` must be unique, got {axes:?}"))
            }
            validation => validation,
        };
        validation.map_err(|reason| self.group.reject_call(Operation::NewGroup, reason))?;
        // Verify that `axes` matches on all ranks; otherwise they would deadlock in different groups.
        self.run(
            crate::Call::barrier().with_layout(compute_fingerprint(&[format!("{axes:?}").as_bytes()]) as u64),
        )?;

        let mut stride = self.size();
        let create_axis_group = |&(name, size): &(&str, usize)| {
            stride /= size;
            let first_rank = self.rank() - self.rank() / stride % size * stride;
            Ok(self
                .group(name, (0..size).map(|coordinate| first_rank + coordinate * stride))?
                .expect("an axis group must contain this rank"))
        };
        axes.iter().map(create_axis_group).collect::<Result<_>>().map(Grid)
    }

    /// Returns the names of this rank's open groups, in creation order.
    pub fn groups(&self) -> Vec<String> {
        self.get_open_groups().map(|group| group.context.state.name.0.clone()).collect()
    }

    /// Returns this rank's open group with `name`, if there is one.
    pub fn find_group(&self, name: &str) -> Option<Communicator> {
        let group = self.get_open_groups().find(|group| group.context.state.name.0 == name)?;
        Some(Self {
            group,
            worker: self.worker.clone(),
            defaults: self.defaults,
            pending_recovery: self.pending_recovery,
            plug_in: self.plug_in.clone(),
            membership_guard: self.membership_guard.clone(),
        })
    }

    fn get_open_groups(&self) -> impl Iterator<Item = std::sync::Arc<Group>> {
        self.get_worker()
            .check_process()
            .map(|()| self.get_worker().get_open_groups())
            .unwrap_or_default()
            .into_iter()
    }

    fn check_name(&self, name: &str) -> Result<(), String> {
        match self.find_group(name) {
            _ if name.is_empty() || name.len() > MAX_NAME_BYTES => {
                Err(format!("the group `name` must have 1 to {MAX_NAME_BYTES} bytes, got {}", name.len()))
            }
            Some(_) => Err(format!(
                "this rank is already in a group named {name:?}; close that group or pass another `name`"
            )),
            None if self.get_open_groups().count() >= MAX_GROUPS => {
                Err(format!("this rank is already in {MAX_GROUPS} groups, the maximum; close a group first"))
            }
            None => Ok(()),
        }
    }
}
