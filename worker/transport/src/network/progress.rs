//! A rank's connections to other hosts, polled by the threads that use them.
//!
//! A calling thread sends and receives packets itself, which saves two wake-ups per exchange. A background
//! progress thread polls only when no caller does: between calls, and while callers sleep.

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringleader_shared::ids::{GroupId, MemberId};
use ringleader_shared::plan::{LinkChoice, Plan};
use ringleader_shared::rank_metrics::LinkMetrics;
use ringleader_shared::timer::ActiveTimer;
use ringleader_shared::tls::Credentials;
use rustix::event::{PollFd, PollFlags, poll};

use super::event::{EventCallback, NetworkEvent};
use super::quic::{Endpoint, Socket};
use super::tcp::TcpConnections;
use crate::shm::Doorbell;
use ringleader_sys::linux::{EventFd, TcpInfo};

/// Keeps the number of metric series linear in the number of ranks.
const MAX_REPORTED_LINKS: usize = 8;

/// Interval at which the progress thread checks whether callers are still polling. While they are, it
/// does not poll the socket, because every packet would wake it.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub struct Network {
    pub member_id: MemberId,
    pub link_choice: LinkChoice,
    pub(super) endpoint: Arc<Mutex<Endpoint>>,
    pub tcp: TcpConnections,
    event_callback: EventCallback,
    /// Set by callers, and cleared by the progress thread in each iteration.
    is_polled_by_caller: AtomicBool,
    wakeup_fd: EventFd,
    progress_thread: Mutex<Option<JoinHandle<()>>>,
}

/// While this guard exists, the progress thread polls the network and rings the doorbell on new packets.
pub struct SleepGuard<'a>(&'a Network, &'a Doorbell);

impl Network {
    pub fn new(
        udp: UdpSocket,
        tls: Credentials,
        member_id: MemberId,
        link_choice: LinkChoice,
        event_callback: EventCallback,
    ) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            member_id,
            link_choice,
            endpoint: Arc::new(Mutex::new(Endpoint::new(
                Socket::new(udp)?,
                tls.clone(),
                member_id,
                event_callback.clone(),
            )?)),
            tcp: TcpConnections::new(tls)?,
            event_callback,
            is_polled_by_caller: AtomicBool::new(false),
            wakeup_fd: EventFd::new()?,
            progress_thread: Mutex::default(),
        }))
    }

    pub fn report_event(&self, event: NetworkEvent) {
        (self.event_callback)(event);
    }

    pub fn wake_sleeping_threads(&self) {
        self.endpoint.lock().sleeping_doorbells.iter().for_each(Doorbell::wake_waiters);
    }

    pub fn fall_back_to_tcp(&self, peer: MemberId) {
        self.endpoint.lock().mark_tcp_fallback(peer);
        self.report_event(NetworkEvent::TcpFallback(peer));
    }

    /// Starts the progress thread if it is not running. A single-host job does not need it.
    pub fn start_progress_thread(self: &Arc<Self>) -> io::Result<()> {
        let mut progress_thread = self.progress_thread.lock();
        if progress_thread.is_none() {
            ringleader_sys::linux::raise_malloc_trim_threshold();
            let network = self.clone();
            *progress_thread = Some(
                thread::Builder::new().name("rl-quic".into()).spawn(move || network.run_progress_loop())?,
            );
        }
        Ok(())
    }

    /// Sends queued QUIC packets and processes received ones.
    #[inline]
    pub fn make_progress(&self) {
        if !self.link_choice.is_tcp() {
            self.run_as_poller(Endpoint::make_progress);
        }
    }

    /// Sends queued QUIC packets.
    #[inline]
    pub fn flush_packets(&self) {
        if !self.link_choice.is_tcp() {
            self.run_as_poller(Endpoint::flush_packets);
        }
    }

    pub fn register_sleeping_thread<'a>(&'a self, doorbell: &'a Doorbell) -> SleepGuard<'a> {
        self.run_and_wake_progress_thread(|endpoint| endpoint.sleeping_doorbells.push(doorbell.clone()));
        SleepGuard(self, doorbell)
    }

    /// Drops the state of epochs before `plan.id`. Connections between remaining members stay open.
    pub fn enter_epoch(&self, plan: &Arc<Plan>) {
        self.tcp.enter_epoch(plan.id);
        self.run_and_wake_progress_thread(|endpoint| endpoint.enter_epoch(plan));
    }

    /// Drops the streams and connections of `group` that no link has claimed, and those that arrive later.
    pub fn release_group(&self, group: GroupId) {
        self.tcp.release_group(group);
        if self.endpoint.lock().release_group(group) {
            self.wakeup_fd.signal_event();
        }
    }

    /// Returns the last error of each transport to `peer` since it last connected, if there is any.
    pub fn describe_peer_errors(&self, peer: MemberId) -> Option<String> {
        let quic_error = self.endpoint.lock().last_errors.get(&peer).map(|error| format!("QUIC: {error}"));
        let tcp_error = self.tcp.get_last_error(peer).map(|error| format!("TCP: {error}"));
        quic_error.into_iter().chain(tcp_error).reduce(|first, second| format!("{first}; {second}"))
    }

    /// Returns the metrics of the links with the most bytes sent. A peer's TCP connections are summed.
    pub fn get_link_metrics(&self, plan: &Plan) -> Vec<LinkMetrics> {
        let mut links = self.endpoint.lock().get_link_metrics(plan);
        for (peer, kind, info) in self
            .tcp
            .list_statistics()
            .into_iter()
            .filter_map(|(id, kind, info)| Some((plan.find_rank(id)?, kind, info)))
        {
            let TcpInfo {
                round_trip_time: round_trip,
                sent_packets: packets,
                lost_packets: lost,
                acked_bytes: bytes,
                busy_time: busy,
                ..
            } = info;
            match links.iter_mut().find(|link| (link.peer, link.kind) == (peer, kind)) {
                Some(link) => {
                    (link.sent_packets, link.lost_packets, link.sent_bytes, link.busy_time) = (
                        link.sent_packets + packets,
                        link.lost_packets + lost,
                        link.sent_bytes + bytes,
                        link.busy_time + busy,
                    )
                }
                None => links.push(LinkMetrics {
                    peer,
                    kind,
                    round_trip_time: round_trip,
                    sent_packets: packets,
                    lost_packets: lost,
                    sent_bytes: bytes,
                    busy_time: busy,
                }),
            }
        }
        links.sort_by_key(|link| std::cmp::Reverse(link.sent_bytes));
        links.truncate(if plan.is_small() { MAX_REPORTED_LINKS } else { 2 });
        links
    }

    pub fn connect_to_peer(&self, peer: MemberId) {
        self.run_and_wake_progress_thread(|endpoint| _ = endpoint.get_or_start_connection(peer));
    }

    /// Sends `message` to every connected peer, and to `extra_peer`, connecting to it if necessary.
    pub fn broadcast_epoch_message(&self, message: &[u8], extra_peer: Option<MemberId>) {
        self.run_and_wake_progress_thread(|endpoint| {
            endpoint.broadcast_epoch_message(message, extra_peer);
            endpoint.flush_packets();
        });
    }

    /// Closes the connection to a `peer` that has left. Data already received from it stays readable.
    pub fn disconnect_peer(&self, peer: MemberId) {
        self.run_and_wake_progress_thread(|endpoint| endpoint.disconnect_peer(peer));
    }

    /// Finishes the streams of `group` (all groups if `None`), and waits until the peers have acknowledged
    /// them or `should_abort(elapsed)` is true. An earlier exit would block a peer if a packet was lost.
    pub fn drain_streams(&self, group: Option<GroupId>, should_abort: impl Fn(Duration) -> bool) {
        let mut timer = ActiveTimer::default();
        let is_delivered =
            || self.run_as_poller(|endpoint| endpoint.finish_streams(group)) && self.tcp.is_drained(group);
        while !is_delivered() && !should_abort(timer.advance_to(Instant::now())) {
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// Closes every connection and joins the progress thread.
    pub fn shut_down_network(&self) {
        self.run_and_wake_progress_thread(Endpoint::close_all_connections);
        if let Some(progress_thread) = self.progress_thread.lock().take() {
            _ = progress_thread.join();
        }
    }

    fn run_as_poller<T>(&self, callback: impl FnOnce(&mut Endpoint) -> T) -> T {
        self.is_polled_by_caller.store(true, Relaxed);
        let mut endpoint = self.endpoint.lock();
        let result = callback(&mut endpoint);
        // Wake the progress thread so that it stops polling the socket or picks up an earlier timer.
        if endpoint.is_progress_thread_polling
            && (endpoint.sleeping_doorbells.is_empty() || endpoint.needs_wakeup())
        {
            endpoint.is_progress_thread_polling = false;
            self.wakeup_fd.signal_event();
        }
        result
    }

    fn run_and_wake_progress_thread(&self, callback: impl FnOnce(&mut Endpoint)) {
        callback(&mut self.endpoint.lock());
        self.is_polled_by_caller.store(false, Relaxed);
        self.wakeup_fd.signal_event();
    }

    fn run_progress_loop(&self) {
        let socket = self.endpoint.lock().socket.clone_udp_socket();
        let mut has_sleeping_threads = false;
        loop {
            let (mut interest, mut timeout) = (None, POLL_INTERVAL);
            if !self.is_polled_by_caller.swap(false, Relaxed)
                || has_sleeping_threads
                || self.has_sleeping_threads()
            {
                let mut endpoint = self.endpoint.lock();
                if endpoint.is_stopped {
                    return;
                }
                endpoint.make_progress();
                has_sleeping_threads = !endpoint.sleeping_doorbells.is_empty();
                timeout = endpoint.prepare_background_poll();
                interest = Some(if endpoint.socket.is_blocked() {
                    PollFlags::IN | PollFlags::OUT
                } else {
                    PollFlags::IN
                });
            }
            let mut descriptors = [
                PollFd::new(&self.wakeup_fd, PollFlags::IN),
                PollFd::from_borrowed_fd(socket.as_fd(), interest.unwrap_or(PollFlags::empty())),
                PollFd::new(&self.tcp.readiness, PollFlags::IN),
            ];
            let descriptor_count = if interest.is_none() { 1 } else { 2 + usize::from(has_sleeping_threads) };
            _ = poll(&mut descriptors[..descriptor_count], timeout.try_into().ok().as_ref());
            if !descriptors[0].revents().is_empty() {
                self.wakeup_fd.clear_event();
            }
            if !descriptors[2].revents().is_empty() {
                self.tcp.readiness.drain_events();
                self.wake_sleeping_threads();
            }
        }
    }

    /// Returns false if the endpoint is locked: the lock holder is polling and rings the doorbells itself.
    fn has_sleeping_threads(&self) -> bool {
        self.endpoint.try_lock().is_some_and(|endpoint| !endpoint.sleeping_doorbells.is_empty())
    }
}

impl Drop for SleepGuard<'_> {
    fn drop(&mut self) {
        let doorbells = &mut self.0.endpoint.lock().sleeping_doorbells;
        if let Some(index) = doorbells.iter().position(|doorbell| doorbell == self.1) {
            doorbells.swap_remove(index);
        }
    }
}
