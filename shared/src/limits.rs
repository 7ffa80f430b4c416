//! The limits, intervals and timeouts shared by the coordinator and the workers.

use std::time::Duration;

/// Must be incremented with every change to the control messages or the data plane's wire formats.
pub const PROTOCOL_VERSION: u32 = 4;

/// The coordinator's TCP port for an address that has no port.
pub const DEFAULT_PORT: u16 = 29700;

/// The maximum encoded size of a control message.
pub const MAX_FRAME_BYTES: usize = 16 << 20;

/// The maximum number of ranks in one job.
pub const MAX_RANKS: u32 = 65_536;

/// The maximum number of jobs at one coordinator.
pub const MAX_JOBS: usize = 4096;

/// The maximum number of open groups per rank. Each group adds an entry to every heartbeat.
pub const MAX_GROUPS: usize = 4096;

/// Up to this world size, every worker receives all member records, and membership events are broadcast
/// immediately.
pub const MAX_SMALL_JOB_RANKS: usize = 256;

/// The maximum length of a job name or group name.
pub const MAX_NAME_BYTES: usize = 256;

/// The minimum token length. A shorter token could be brute-forced offline from a recorded handshake.
pub const MIN_TOKEN_CHARS: usize = 32;

/// A connection that has not authenticated within this timeout is closed.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The interval between a worker's heartbeats to its coordinator.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);

/// The heartbeat interval in a job with more than [`MAX_SMALL_JOB_RANKS`] ranks.
pub const LARGE_JOB_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

/// The time without a heartbeat after which a rank's health becomes `Suspect`.
pub const SUSPECT_TIMEOUT: Duration = Duration::from_secs(1);

/// The maximum delay between a worker's attempts to connect to its coordinator.
pub const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(400);

/// The time without a message after which a worker opens a second connection to its coordinator, whose
/// host may have restarted without closing the first connection.
pub const COORDINATOR_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The minimum time that a restarted coordinator waits for a job's members to reconnect.
pub const RECONNECT_GRACE_PERIOD: Duration = Duration::from_secs(4);

/// The length to which a description, such as the reason for an abort, is truncated.
pub const MAX_DESCRIPTION_BYTES: usize = 1024;

/// The length to which any text in a received message is truncated.
pub const MAX_TEXT_BYTES: usize = 4 * MAX_DESCRIPTION_BYTES;

/// The maximum number of addresses that a rank offers to its peers.
pub const MAX_ADDRESSES: usize = 64;

/// The maximum length of a setting's text.
pub const MAX_SETTING_BYTES: usize = 4096;

/// The maximum length of a token, and of its file.
pub const MAX_TOKEN_BYTES: usize = 1 << 20;

/// Truncates `list` to `max_length`, and frees the memory of the rest.
pub fn truncate_list<T>(list: &mut Vec<T>, max_length: usize) {
    list.truncate(max_length);
    list.shrink_to(max_length);
}
