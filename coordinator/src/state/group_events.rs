//! The events of one epoch that some member may still need to be sent.
//!
//! An epoch can create and close any number of groups, so an event about a group expires once no member
//! reports that group as open. The tables hold the events of open groups, of lost ranks, and at most
//! `MAX_RECENT_EVENTS` others.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;

use ringleader_shared::failure::Failure;
use ringleader_shared::ids::GroupId;
use ringleader_shared::limits::MAX_GROUPS;
use ringleader_shared::message::MembershipEvent;

/// The time for which a group's state is kept although no heartbeat lists the group, which may be new.
pub const GROUP_RETENTION: Duration = Duration::from_secs(10);

/// Above this count, the oldest events of closed groups expire before `GROUP_RETENTION` has elapsed.
const MAX_RECENT_EVENTS: usize = 4 * MAX_GROUPS;

#[derive(Default)]
pub struct GroupEvents {
    failures: HashMap<GroupId, Failure>,
    /// In a large job, the events that are sent only to blocked ranks, by sequence number: leaves, group
    /// closures, and deaths after the epoch's first failure.
    deferred: BTreeMap<u64, MembershipEvent>,
    next_sequence_number: u64,
    /// The events that can expire, ordered by `time`.
    expiry_queue: VecDeque<Expiry>,
}

struct Expiry {
    time: Duration,
    group: GroupId,
    /// The key in `deferred`, or `None` for the group's entry in `failures`.
    sequence_number: Option<u64>,
}

impl GroupEvents {
    pub fn has_failed(&self, group: GroupId) -> bool {
        self.failures.contains_key(&group)
    }

    pub fn record_failure(&mut self, group: GroupId, failure: Failure, now: Duration) {
        self.failures.insert(group, failure);
        self.expiry_queue.push_back(Expiry { time: now + GROUP_RETENTION, group, sequence_number: None });
    }

    pub fn iter_failures(&self) -> impl Iterator<Item = MembershipEvent> {
        self.failures.iter().map(|(&group, failure)| MembershipEvent::GroupFailed(group, failure.clone()))
    }

    pub fn defer_event(&mut self, event: MembershipEvent, now: Duration) {
        if let MembershipEvent::GroupClosed(_, group_leave) = &event {
            self.expiry_queue.push_back(Expiry {
                time: now + GROUP_RETENTION,
                group: group_leave.group,
                sequence_number: Some(self.next_sequence_number),
            });
        }
        self.deferred.insert(self.next_sequence_number, event);
        self.next_sequence_number += 1;
    }

    /// Iterates over the deferred events from sequence number `cursor`, and moves `cursor` past them.
    pub fn read_deferred(&self, cursor: &mut u64) -> impl Iterator<Item = &MembershipEvent> + use<'_> {
        self.deferred.range(std::mem::replace(cursor, self.next_sequence_number)..).map(|(_, event)| event)
    }

    /// Removes the expired events of closed groups. It calls `get_open_groups` only if an event is due.
    pub fn remove_expired(&mut self, now: Duration, get_open_groups: impl FnOnce() -> HashSet<GroupId>) {
        let excess_count = self.expiry_queue.len().saturating_sub(MAX_RECENT_EVENTS);
        let due_count = self.expiry_queue.partition_point(|expiry| expiry.time <= now).max(excess_count);
        if due_count == 0 {
            return;
        }
        let open_groups = get_open_groups();
        for expiry in self.expiry_queue.drain(..due_count).collect::<Vec<_>>() {
            match expiry.sequence_number {
                _ if open_groups.contains(&expiry.group) => {
                    self.expiry_queue.push_back(Expiry { time: now + GROUP_RETENTION, ..expiry })
                }
                Some(sequence_number) => _ = self.deferred.remove(&sequence_number),
                None => _ = self.failures.remove(&expiry.group),
            }
        }
    }
}
