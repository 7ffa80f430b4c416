//! The kernel's state of a TCP connection.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// Statistics of a TCP connection, from the `TCP_INFO` socket option.
pub struct TcpInfo {
    /// Number of consecutive unacknowledged retransmissions or probes.
    pub retransmission_count: u8,
    pub round_trip_time: Duration,
    pub sent_packets: u64,
    pub lost_packets: u64,
    pub acked_bytes: u64,
    /// Time spent with data to send, excluding time limited by the peer's receive window.
    pub busy_time: Duration,
}

pub fn get_tcp_info(socket: &impl AsRawFd) -> io::Result<TcpInfo> {
    let (mut info, mut len) = ([0u8; 184], 184);
    // SAFETY: the kernel writes at most `len` bytes.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut len,
        )
    };
    (status == 0).ok_or_else(io::Error::last_os_error)?;
    // The offsets are those of the kernel's `struct tcp_info`, whose newer fields the libc crate lacks.
    let read_u32 = |offset: usize| u64::from(bytemuck::pod_read_unaligned::<u32>(&info[offset..offset + 4]));
    let read_u64 = |offset: usize| bytemuck::pod_read_unaligned::<u64>(&info[offset..offset + 8]);
    Ok(TcpInfo {
        retransmission_count: info[2].max(info[3]),
        round_trip_time: Duration::from_micros(read_u32(68)),
        sent_packets: read_u32(136),
        lost_packets: read_u32(100),
        acked_bytes: read_u64(120),
        busy_time: Duration::from_micros(read_u64(168).saturating_sub(read_u64(176))),
    })
}

/// Returns whether the peer has acknowledged all data written to `socket`, or the connection has ended.
pub fn is_tcp_drained(socket: &TcpStream) -> io::Result<bool> {
    let mut queued_bytes: libc::c_int = 0;
    // SAFETY: `TIOCOUTQ` writes one `c_int`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued_bytes) };
    (status == 0).ok_or_else(io::Error::last_os_error)?;
    Ok(queued_bytes == 0
        || socket.peer_addr().is_err_and(|error| error.kind() == io::ErrorKind::NotConnected))
}

#[cfg(test)]
mod tests {
    #[test]
    fn tcp_info_of_another_socket_type_is_an_error() {
        let (socket, _) = std::os::unix::net::UnixStream::pair().unwrap();
        assert!(super::get_tcp_info(&socket).is_err());
    }
}
