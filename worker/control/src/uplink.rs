//! The worker actor's connection to the coordinator: connecting, reconnecting and operating without it.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ringleader_shared::frame::FrameError;
use ringleader_shared::ids::Rank;
use ringleader_shared::limits::{COORDINATOR_IDLE_TIMEOUT, MAX_ADDRESSES, MAX_RECONNECT_DELAY};
use ringleader_shared::message::ToCoordinator;
use ringleader_shared::plan::Plan;
use ringleader_shared::timer::ActiveTimer;
use tokio::sync::mpsc::{Sender, channel, error::TrySendError};

use super::connection::{
    self, ConnectError, CoordinatorConnection, CoordinatorEndpoint, MAX_QUEUED_MESSAGES,
};
use super::mailbox::{ActorMessage, MAILBOX_CAPACITY, Mailbox};
use super::state::ControlState;
use ringleader_core::error::{Error, warn_user};

/// Timeout for resolving the coordinator's hostname, whose DNS record may appear after the workers start.
/// It does not apply to a rank 0 hostname from a launcher, which may not resolve until that pod starts;
/// such a hostname is retried until the join timeout.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(3);

const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(10);

/// A heartbeat is skipped while this many messages are unsent, because the next one supersedes it.
const MAX_MESSAGES_BEFORE_HEARTBEAT: usize = MAILBOX_CAPACITY;

pub struct Uplink {
    control_state: Arc<ControlState>,
    endpoint: CoordinatorEndpoint,
    advertised_addresses: Vec<SocketAddr>,
    uptime: ActiveTimer,
    pub current_sender: Option<Sender<ToCoordinator>>,
    /// A timed-out connection stays open until the coordinator has accepted the new one, because the
    /// coordinator interprets a closed connection as this rank's death.
    previous_sender: Option<Sender<ToCoordinator>>,
    /// ID of the current connection. Messages from earlier connections are ignored.
    pub connection_id: u64,
    is_connecting: bool,
    reconnect_delay: Duration,
    /// Measures the time since the last coordinator message.
    idle_timer: ActiveTimer,
    /// Whether the send queue has overflowed. The handshake of a new connection replaces the dropped messages.
    has_dropped_message: Cell<bool>,
    has_received_message: bool,
    has_received_shutdown: bool,
}

impl Uplink {
    pub fn new(
        control_state: Arc<ControlState>,
        endpoint: CoordinatorEndpoint,
        advertised_addresses: Vec<SocketAddr>,
    ) -> Self {
        Self {
            control_state,
            endpoint,
            advertised_addresses,
            uptime: ActiveTimer::default(),
            current_sender: None,
            previous_sender: None,
            connection_id: 0,
            is_connecting: false,
            reconnect_delay: Duration::ZERO,
            idle_timer: ActiveTimer::default(),
            has_dropped_message: Cell::new(false),
            has_received_message: false,
            has_received_shutdown: false,
        }
    }

    /// Returns the addresses at which peers can reach this rank: the advertised addresses, then `route_ip`
    /// (the local address of the route to the coordinator), then the host's other addresses.
    fn list_addresses(&self, route_ip: IpAddr, port: u16) -> Vec<SocketAddr> {
        let other_ips =
            ringleader_shared::address::get_local_addresses().into_iter().filter(|&ip| ip != route_ip);
        let ips = Some(route_ip).filter(|ip| !ip.is_loopback()).into_iter().chain(other_ips);
        self.advertised_addresses
            .iter()
            .copied()
            .chain(ips.map(|ip| SocketAddr::new(ip, port)))
            .take(MAX_ADDRESSES)
            .collect()
    }

    fn get_plan(&self) -> Option<Arc<Plan>> {
        self.control_state.lock_membership().get_plan().cloned()
    }

    pub fn send_message(&self, message: ToCoordinator) {
        let Some(sender) = &self.current_sender else { return };
        let is_superseded = matches!(message, ToCoordinator::Heartbeat(_))
            && MAX_QUEUED_MESSAGES - sender.capacity() >= MAX_MESSAGES_BEFORE_HEARTBEAT;
        if !is_superseded && let Err(TrySendError::Full(_)) = sender.try_send(message) {
            self.has_dropped_message.set(true);
        }
    }

    fn is_connection_stale(&self) -> bool {
        self.idle_timer.get_elapsed() >= COORDINATOR_IDLE_TIMEOUT || self.has_dropped_message.get()
    }

    pub fn advance_idle_time(&mut self, interval: Duration, mailbox: &Mailbox) {
        self.uptime.advance_by(interval);
        self.idle_timer.advance_by(interval);
        if self.current_sender.is_some() && self.is_connection_stale() {
            self.handle_connection_error("does not respond".into(), false, mailbox);
        }
    }

    pub fn record_activity(&mut self, is_shutdown: bool) {
        (self.idle_timer, self.reconnect_delay) = Default::default();
        (self.has_received_message, self.has_received_shutdown) = (true, is_shutdown);
        if !self.control_state.has_coordinator() {
            self.control_state.set_connection_error(None);
        }
    }

    pub fn start_connect(&mut self, mailbox: &Mailbox) {
        let is_embedded = self.get_plan().is_some_and(|plan| plan.coordinator_host.is_some());
        if is_embedded
            || self.control_state.is_terminated()
            || std::mem::replace(&mut self.is_connecting, true)
        {
            return;
        }
        let (endpoint, reconnect_delay, mailbox) =
            (self.endpoint.clone(), self.reconnect_delay, mailbox.clone());
        self.reconnect_delay = (2 * reconnect_delay).clamp(MIN_RECONNECT_DELAY, MAX_RECONNECT_DELAY);
        actix::spawn(async move {
            if !reconnect_delay.is_zero() {
                tokio::time::sleep(reconnect_delay).await;
            }
            mailbox.do_send(ActorMessage::ConnectFinished(Box::new(endpoint.connect_to_coordinator().await)));
        });
    }

    pub fn handle_connect_result(
        &mut self,
        result: Result<CoordinatorConnection, ConnectError>,
        mailbox: &Mailbox,
    ) {
        self.is_connecting = false;
        let has_recovered = self.current_sender.is_some() && !self.is_connection_stale();
        match result {
            _ if has_recovered || self.control_state.is_terminated() => {}
            Ok(connection) => self.start_session(connection, mailbox),
            Err(error) => {
                let is_fatal = match error {
                    ConnectError::TokenMismatch => true,
                    _ if self.endpoint.has_candidate_ports() => false,
                    ConnectError::NoResponse(_) => false,
                    ConnectError::Unresolved(_) => self.uptime.get_elapsed() >= RESOLVE_TIMEOUT,
                    ConnectError::ProtocolMismatch(_) => true,
                };
                self.handle_connection_error(error.to_string(), is_fatal, mailbox);
            }
        }
    }

    /// Schedules a reconnect. `is_fatal` terminates the worker only if it has never received a coordinator
    /// message; otherwise it retries indefinitely while its job keeps running.
    fn handle_connection_error(&mut self, reason: String, is_fatal: bool, mailbox: &Mailbox) {
        if is_fatal && !self.has_received_message {
            self.control_state.terminate_worker(Error::Join(format!("{} {reason}", self.endpoint)));
        }
        self.control_state.set_connection_error(Some(format!("{} {reason}", self.endpoint)));
        self.start_connect(mailbox);
    }

    fn start_session(
        &mut self,
        CoordinatorConnection { fork_guard, stream, local_ip }: CoordinatorConnection,
        mailbox: &Mailbox,
    ) {
        let (sender, send_queue) = channel(MAX_QUEUED_MESSAGES);
        self.previous_sender = self.current_sender.replace(sender).or(self.previous_sender.take());
        self.connection_id += 1;
        (self.idle_timer, self.has_dropped_message) = Default::default();
        let handshake_messages = {
            let mut membership = self.control_state.lock_membership();
            let member = &mut membership.join_request.member;
            member.addresses = self.list_addresses(local_ip, member.port);
            membership.make_handshake_messages()
        };
        handshake_messages.into_iter().for_each(|message| self.send_message(message));
        let (connection_id, mailbox) = (self.connection_id, mailbox.clone());
        actix::spawn(async move {
            let result = connection::exchange_frames(stream, fork_guard, send_queue, async |message| {
                _ = mailbox.send(ActorMessage::CoordinatorMessage(connection_id, message)).await
            })
            .await;
            mailbox.do_send(ActorMessage::CoordinatorDisconnected(connection_id, result));
        });
    }

    /// Returns the rank whose death the disconnection implies, because it hosted the coordinator.
    pub fn handle_disconnect(
        &mut self,
        result: Result<(), FrameError>,
        mailbox: &Mailbox,
    ) -> Option<(Arc<Plan>, Rank)> {
        self.current_sender = None;
        match result {
            Err(error) if error.is_malformed() => {
                self.handle_connection_error(format!("cannot be used: {error}"), true, mailbox)
            }
            Err(error) => {
                self.handle_connection_error(format!("closed the connection ({error})"), false, mailbox)
            }
            Ok(()) => self.handle_connection_error("closed the connection".into(), false, mailbox),
        }
        if self.control_state.is_terminated() || self.has_received_shutdown {
            return None;
        }
        let host = self.get_plan().and_then(|plan| plan.coordinator_host.map(|rank| (plan, rank)));
        if host.is_none() && self.reconnect_delay <= MIN_RECONNECT_DELAY {
            warn_user(format_args!(
                "lost the connection to {}; reconnecting while the job continues",
                self.endpoint
            ));
        }
        host
    }
}
