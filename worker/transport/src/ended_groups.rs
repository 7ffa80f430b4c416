//! The groups that have recently ended. A peer's stream, connection or segment request can arrive after its
//! group has ended on this rank, and would otherwise be stored until the epoch ends.

use std::collections::{HashSet, VecDeque};

use ringleader_shared::ids::GroupId;
use ringleader_shared::limits::MAX_GROUPS;

/// Holds the last `MAX_GROUPS` ids.
#[derive(Default)]
pub struct EndedGroups {
    ids: HashSet<GroupId>,
    insertion_order: VecDeque<GroupId>,
}

impl EndedGroups {
    pub fn insert_group(&mut self, group: GroupId) {
        if !self.ids.insert(group) {
            return;
        }
        if self.insertion_order.len() == MAX_GROUPS
            && let Some(oldest) = self.insertion_order.pop_front()
        {
            self.ids.remove(&oldest);
        }
        self.insertion_order.push_back(group);
    }

    pub fn contains_group(&self, group: GroupId) -> bool {
        self.ids.contains(&group)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_most_recent_groups_are_kept() {
        let mut groups = EndedGroups::default();
        (0..30_000).for_each(|id| groups.insert_group(GroupId(id)));
        assert_eq!((groups.ids.len(), groups.insertion_order.len()), (MAX_GROUPS, MAX_GROUPS));
        assert!(groups.contains_group(GroupId(29_999)) && !groups.contains_group(GroupId(0)));
    }
}
