//! The failures of single groups in one epoch, which can create and end any number of groups.

use std::collections::{BTreeMap, HashMap};

use ringleader_shared::failure::Failure;
use ringleader_shared::ids::GroupId;
use ringleader_shared::limits::MAX_GROUPS;

/// The most failures of groups that are open, or that this rank may still create. Beyond it the oldest is
/// dropped, and a later creation of that group fails with a timeout instead.
const MAX_LIVE_FAILURES: usize = 4 * MAX_GROUPS;

/// The most failures of ended groups. They identify duplicates, and are resent after a reconnection.
const MAX_ENDED_FAILURES: usize = 256;

#[derive(Default)]
pub struct GroupFailures {
    /// Each failure, and its key in `live_groups` or `ended_groups`.
    failures: HashMap<GroupId, (u64, Failure)>,
    live_groups: BTreeMap<u64, GroupId>,
    ended_groups: BTreeMap<u64, GroupId>,
    sequence_number: u64,
}

impl GroupFailures {
    /// Returns whether this is the first known failure of `group`.
    pub fn record_failure(&mut self, group: GroupId, failure: &Failure) -> bool {
        if self.failures.contains_key(&group) {
            return false;
        }
        self.sequence_number += 1;
        self.failures.insert(group, (self.sequence_number, failure.clone()));
        self.live_groups.insert(self.sequence_number, group);
        self.remove_excess();
        true
    }

    /// Records that this rank will not create `group` later.
    pub fn end_group(&mut self, group: GroupId) {
        if let Some((key, _)) = self.failures.get(&group)
            && self.live_groups.remove(key).is_some()
        {
            self.ended_groups.insert(*key, group);
            self.remove_excess();
        }
    }

    fn remove_excess(&mut self) {
        for (groups, max_count) in
            [(&mut self.live_groups, MAX_LIVE_FAILURES), (&mut self.ended_groups, MAX_ENDED_FAILURES)]
        {
            if groups.len() > max_count
                && let Some((_, group)) = groups.pop_first()
            {
                self.failures.remove(&group);
            }
        }
    }

    pub fn get_failure(&self, group: GroupId) -> Option<&Failure> {
        self.failures.get(&group).map(|(_, failure)| failure)
    }

    pub fn iter_failures(&self) -> impl Iterator<Item = (GroupId, &Failure)> {
        let groups = self.ended_groups.values().chain(self.live_groups.values());
        groups.map(|group| (*group, &self.failures[group].1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ended_groups_are_freed_and_uncreated_group_keeps_its_failure() {
        let (mut failures, failure) = (GroupFailures::default(), Failure::Mismatch(Vec::new()));
        failures.record_failure(GroupId(0), &failure);
        for group in (1..=30_000).map(GroupId) {
            assert!(failures.record_failure(group, &failure));
            failures.end_group(group);
            assert!(!failures.record_failure(group, &failure));
        }
        assert_eq!(failures.failures.len(), MAX_ENDED_FAILURES + 1);
        assert_eq!(failures.get_failure(GroupId(0)), Some(&failure));

        (40_000..80_000).for_each(|id| _ = failures.record_failure(GroupId(id), &failure));
        assert_eq!(failures.iter_failures().count(), MAX_ENDED_FAILURES + MAX_LIVE_FAILURES);
    }
}
