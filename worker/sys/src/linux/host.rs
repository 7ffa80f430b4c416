//! The identity and the hardware of this host, from `/proc` and `/sys`.

use std::os::unix::fs::MetadataExt;

use ringleader_shared::ids::compute_fingerprint;
use rustix::process;

/// Returns an ID that is equal for all processes under the same running kernel.
pub fn get_kernel_id() -> u64 {
    let boot_id = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| get_hostname().into());
    compute_fingerprint(&[&boot_id]) as u64
}

/// Returns the network namespace's inode number and the effective user ID. Under one kernel, processes with
/// equal values can reach each other's abstract Unix sockets and pass `is_same_user`.
pub fn get_namespace_and_uid() -> [u64; 2] {
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino());
    [namespace, process::geteuid().as_raw().into()]
}

pub fn get_hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns the size of CPU 0's L3 cache in bytes.
pub fn get_last_level_cache_bytes() -> Option<usize> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok()?;
    let bytes = parse_size::Config::new().with_binary().parse_size(size.trim()).ok()?;
    (bytes > 0).then_some(bytes as usize)
}
