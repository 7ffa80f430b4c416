//! UDP socket options that `socket2` lacks.

use std::io;
use std::os::fd::AsRawFd;

/// Clears `SO_TIMESTAMPNS`, with which the kernel reads the clock for every received packet.
pub fn disable_receive_timestamps(socket: &impl AsRawFd) -> io::Result<()> {
    let value: libc::c_int = 0;
    // SAFETY: the kernel reads only the bytes of `value`.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_TIMESTAMPNS,
            (&raw const value).cast(),
            size_of_val(&value) as _,
        )
    };
    (status == 0).ok_or_else(io::Error::last_os_error)
}
