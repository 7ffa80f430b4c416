//! The cause of a group or epoch failure. It is sent to every rank and identifies the failed rank.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::Signature;
use crate::ids::{Rank, Text};

/// The maximum number of list items that a message displays.
pub const MAX_LISTED_ITEMS: usize = 8;

/// Identifies a rank's process in messages.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The rank in the job.
    pub rank: Rank,
    /// The name of the host that runs the process.
    pub hostname: Text,
    /// The process id; 0 for a rank of a large job whose member record has not been fetched.
    pub pid: u32,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            0 => write!(f, "rank {}", self.rank),
            pid => write!(f, "rank {} ({}, pid {pid})", self.rank, self.hostname),
        }
    }
}

/// How a rank's death was detected.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Death {
    /// Its connection to the coordinator or to a peer on the same host closed without a leave message.
    #[error("connection closed")]
    ConnectionClosed,
    /// Its launcher observed the process exit, or the rank reported a panic.
    #[error("{0}")]
    Exited(Text),
    /// It sent no heartbeat for this duration. Its process may still exist.
    #[error("silent for {:.1} s (RINGLEADER_DEAD_AFTER)", .0.as_secs_f64())]
    Silent(Duration),
    /// It did not reconnect to the restarted coordinator before the deadline. Its process may still exist.
    #[error("it did not reconnect to the restarted coordinator")]
    Absent,
}

impl Death {
    /// Whether the rank is known to have terminated, as opposed to being unresponsive.
    pub fn is_certain(&self) -> bool {
        matches!(self, Self::ConnectionClosed | Self::Exited(_))
    }
}

/// One rank's call in a [`Failure::Mismatch`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Side {
    /// The calling rank.
    pub rank: Rank,
    /// The signature of its call.
    pub call: Signature,
    /// Whether the call was rejected because of invalid arguments.
    pub refused: bool,
}

/// The reason why a group's calls can no longer succeed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Failure {
    /// A rank died.
    Died(Identity, Death),
    /// A rank closed its communicator while calls of other ranks depended on it.
    Left(Identity),
    /// Two live ranks have no working link.
    Unreachable {
        /// The rank that detected the failure.
        from: Identity,
        /// The rank that did not respond.
        to: Identity,
        /// The addresses to which a connection was attempted.
        tried: Vec<SocketAddr>,
        /// The last errors of those attempts, such as a rejected certificate. `None` if there was only no response.
        cause: Option<Text>,
    },
    /// Ranks made calls with different signatures.
    Mismatch(Vec<Side>),
    /// A rank sent a different element count or type than its peer expected.
    Miscounted {
        /// The sender.
        from: Rank,
        /// The receiver.
        to: Rank,
        /// The count and type that were sent, such as `12 x f32`.
        sent: Text,
        /// The count and type of the receive buffer.
        expected: Text,
    },
    /// A call exceeded its timeout.
    TimedOut {
        /// The timeout that expired.
        after: Duration,
        /// The ranks that never entered the call. It is empty if all entered and the call was only slow.
        missing: Vec<Identity>,
    },
    /// A rank aborted, with the reason that it gave.
    Aborted(Identity, Text),
    /// An established connection between two ranks failed, for example by a TCP reset.
    LinkBroken {
        /// The rank that detected the failure.
        from: Identity,
        /// The rank at the other end.
        to: Identity,
        /// The error of the connection.
        cause: Text,
    },
}

impl Failure {
    /// Returns the rank that most likely caused the failure, if a single one can be identified.
    pub fn culprit(&self) -> Option<&Identity> {
        match self {
            Self::Died(identity, _) | Self::Left(identity) | Self::Aborted(identity, _) => Some(identity),
            Self::Unreachable { to, .. } | Self::LinkBroken { to, .. } => Some(to),
            Self::TimedOut { missing, .. } => missing.first(),
            Self::Mismatch(_) | Self::Miscounted { .. } => None,
        }
    }

    /// Whether the job lost a member or a link, so that the same call can succeed in a new epoch.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::Died(..) | Self::Left(_) | Self::Unreachable { .. } | Self::LinkBroken { .. })
    }

    /// Formats the failure as one sentence, which names `call` if it is given.
    pub fn describe(&self, call: Option<&Signature>) -> String {
        let call_context = call.map(|call| format!(" during {}", call.name())).unwrap_or_default();
        match self {
            Self::Died(identity, death) => format!("{identity} died{call_context}: {death}"),
            Self::Left(identity) => format!("{identity} left, but was still needed{call_context}"),
            Self::Unreachable { from, to, tried, cause } => format!(
                "{from} cannot reach {to}{call_context}: tried {}{}; check the routes and firewalls between them, or set RINGLEADER_PORT or RINGLEADER_ADVERTISE",
                format_list(tried),
                cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default()
            ),
            Self::LinkBroken { from, to, cause } => {
                format!("the link from {from} to {to} broke{call_context}: {cause}")
            }
            Self::Mismatch(sides) => {
                let has_layout_difference =
                    sides.array_windows().any(|[first, second]| first.call.layout != second.call.layout);
                let hint = "; the layout is a digest of the label, the shape, the counts and whether elements are complex";
                format!(
                    "ranks disagree about a call: {}{}",
                    describe_sides(sides),
                    if has_layout_difference { hint } else { "" }
                )
            }
            Self::Miscounted { from, to, sent, expected } => {
                format!(
                    "ranks disagree{call_context}: rank {from} sent {sent}, but rank {to} expected {expected}"
                )
            }
            Self::TimedOut { after, missing } => {
                let cause = match missing.as_slice() {
                    [] => "no rank is known to be missing".into(),
                    missing => format!("{} never arrived", format_list(missing)),
                };
                format!(
                    "timeout{call_context} after {:.1} s (RINGLEADER_TIMEOUT): {cause}",
                    after.as_secs_f64()
                )
            }
            Self::Aborted(identity, reason) => format!("{identity} aborted{call_context}: {reason}"),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe(None))
    }
}

/// Formats `sides`, grouping the ranks that made the same call.
fn describe_sides(sides: &[Side]) -> String {
    let mut call_groups: Vec<(&Side, Vec<Rank>)> = Vec::new();
    for side in sides {
        match call_groups
            .iter_mut()
            .find(|(first, _)| (first.call, first.refused) == (side.call, side.refused))
        {
            Some((_, ranks)) => ranks.push(side.rank),
            None => call_groups.push((side, vec![side.rank])),
        }
    }
    call_groups.sort_by_key(|(first, _)| first.rank);
    let call_groups = call_groups.iter().take(MAX_LISTED_ITEMS).map(|(side, ranks)| {
        let plural = if ranks.len() > 1 { "s" } else { "" };
        let refused = if side.refused { ", which was refused for its arguments" } else { "" };
        format!("rank{plural} {} called {}{refused}", format_list(ranks), side.call)
    });
    call_groups.collect::<Vec<_>>().join("; ")
}

/// Formats `items` as `a, b and c`, truncated after [`MAX_LISTED_ITEMS`] items.
pub fn format_list(items: &[impl fmt::Display]) -> String {
    let mut item_texts: Vec<_> = items.iter().take(MAX_LISTED_ITEMS).map(ToString::to_string).collect();
    if items.len() > MAX_LISTED_ITEMS {
        item_texts.push(format!("{} more", items.len() - MAX_LISTED_ITEMS));
    }
    match item_texts.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => item_texts.concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::Operation;

    #[test]
    fn death_message_includes_rank_host_pid_and_call() {
        let identity = Identity { rank: Rank(2), hostname: Text("gpu-b".into()), pid: 4121 };
        let call = Signature::bare(1841, Operation::AllReduce);
        assert_eq!(
            Failure::Died(identity, Death::ConnectionClosed).describe(Some(&call)),
            "rank 2 (gpu-b, pid 4121) died during all_reduce #1841: connection closed"
        );
    }

    #[test]
    fn mismatch_message_groups_ranks_by_signature() {
        let make_side =
            |rank, operation| Side { rank: Rank(rank), call: Signature::bare(3, operation), refused: false };
        let sides = vec![
            make_side(0, Operation::Barrier),
            make_side(1, Operation::Commit),
            make_side(2, Operation::Barrier),
        ];
        assert_eq!(
            Failure::Mismatch(sides).to_string(),
            "ranks disagree about a call: ranks 0 and 2 called barrier #3; rank 1 called commit #3"
        );
    }
}
