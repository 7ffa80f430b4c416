//! All Linux-specific code.

mod events;
mod futex;
mod host;
mod memory;
mod scheduling;
mod tcp;
mod udp;
mod unix_socket;

pub use events::{Epoll, EventFd};
pub use futex::{wait_on_futex, wake_futex_waiters};
pub use host::{get_hostname, get_kernel_id, get_last_level_cache_bytes, get_namespace_and_uid};
pub use memory::{AnonymousPages, Mapping, create_memfd, raise_malloc_trim_threshold};
pub use scheduling::{get_allowed_cores, get_involuntary_switch_count, migrate_thread};
pub use tcp::{TcpInfo, get_tcp_info, is_tcp_drained};
pub use udp::disable_receive_timestamps;
pub use unix_socket::{
    get_socket_peer_pid, is_same_user, make_local_socket_address, receive_descriptor, send_descriptor,
};
