//! Abstract Unix sockets, peer credentials and descriptor passing.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use ringleader_shared::ids::MemberId;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use rustix::process;

/// Returns the abstract Unix socket address at which local peers reach `member`. It has no file system
/// entry, and is released when the process exits.
pub fn make_local_socket_address(member: MemberId) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("ringleader-{member}")).expect("the name fits in `sun_path`")
}

/// Returns whether the peer process of `socket` has this process's effective user ID.
pub fn is_same_user(socket: &impl AsFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == process::geteuid())
}

/// Sends `bytes` together with `descriptor`. `bytes` must be small enough to fit a new socket's buffer.
pub fn send_descriptor(socket: &impl AsFd, bytes: &[u8], descriptor: &OwnedFd) -> io::Result<()> {
    let mut control_storage = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, descriptors) = (SendAncillaryBuffer::new(&mut control_storage), [descriptor.as_fd()]);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives the bytes and the file descriptor sent by [`send_descriptor`].
pub fn receive_descriptor(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<OwnedFd> {
    let mut control_storage = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut control_storage);
    if net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0
    {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    // The kernel discards the descriptor if the receiver is at its file descriptor limit.
    descriptor.ok_or(rustix::io::Errno::MFILE.into())
}

/// Returns the PID of the process that created the socket pair to which `descriptor` belongs.
pub fn get_socket_peer_pid(descriptor: i32) -> Option<i32> {
    // SAFETY: `descriptor` is only passed to `getsockopt`, which fails if it is closed or not a socket.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor.max(0)) };
    net::sockopt::socket_peercred(socket).ok().map(|peer| peer.pid.as_raw_pid())
}
