//! Descriptors that wake a polling thread: eventfd and epoll.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{self, epoll};

/// An eventfd, which another thread can make readable to wake a poller.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(event::eventfd(0, event::EventfdFlags::CLOEXEC | event::EventfdFlags::NONBLOCK)?))
    }

    pub fn signal_event(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear_event(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An edge-triggered epoll instance, which is readable when any registered socket has become ready.
pub struct Epoll(OwnedFd);

impl Epoll {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Registers `socket` for read and write readiness until it is closed.
    pub fn register_socket(&self, socket: &impl AsFd) -> io::Result<()> {
        let event_flags = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        Ok(epoll::add(&self.0, socket, epoll::EventData::new_u64(0), event_flags)?)
    }

    pub fn drain_events(&self) {
        let mut events = [MaybeUninit::uninit(); 256];
        _ = epoll::wait(&self.0, &mut events, Some(&Default::default()));
    }
}

impl AsFd for Epoll {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
