//! Starts and stops the worker actor on its dedicated thread.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use actix::prelude::SendError;
use actix::{Actor, Addr};
use parking_lot::Mutex;
use ringleader_shared::address::Address;
use ringleader_shared::message::{EpochMessage, ToCoordinator};
use ringleader_shared::tls::Credentials;

use super::actor::{ACTOR_PANIC_REASON, WorkerActor};
use super::connection::{CoordinatorEndpoint, CoordinatorOptions};
use super::local_peers;
use super::mailbox::ActorMessage;
use super::state::ControlState;
use super::uplink::Uplink;
use ringleader_core::control_plane::ControlPlane;
use ringleader_core::error::{Error, Result, warn_user};
use ringleader_core::group_state::GroupState;
use ringleader_shared::ids::{EpochId, MemberId};
use ringleader_sys::linux;
use ringleader_transport::network::{self, Network};
use ringleader_transport::shm::segment_server::SegmentServer;

/// The interval at which a calling thread retries while the mailbox is full.
const MAILBOX_RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// The settings that the control plane reads.
pub struct ControlOptions {
    pub coordinator: CoordinatorOptions,
    pub ports: Option<RangeInclusive<u16>>,
    pub advertised_address: Option<Address>,
}

/// The handle through which calling threads access the control plane.
pub struct ControlHandle {
    pub state: Arc<ControlState>,
    /// `None` in a world of one that has no coordinator.
    actor: Option<RunningActor>,
}

struct RunningActor {
    address: Addr<WorkerActor>,
    thread: Mutex<Option<JoinHandle<()>>>,
    network: Arc<Network>,
}

impl ControlHandle {
    /// Returns the control plane of a rank that has no peers and no coordinator.
    pub fn from_state(state: Arc<ControlState>) -> Self {
        Self { state, actor: None }
    }

    pub fn start_actor(
        options: &ControlOptions,
        control_state: Arc<ControlState>,
        segment_server: Arc<SegmentServer>,
    ) -> Result<Self> {
        let (token, member) =
            (&options.coordinator.token, control_state.lock_membership().join_request.member.clone());
        let member_id = member.id;
        let tls = Credentials::new(token, &network::format_certificate_name(member_id));
        let (udp_socket, tcp_listener) = network::bind_sockets(options.ports.clone())?;
        let port = udp_socket.local_addr().map_err(Error::wrap_system_error("open a port"))?.port();
        control_state.lock_membership().join_request.member.port = port;
        let advertised_addresses = options
            .advertised_address
            .as_ref()
            .map(|address| resolve_advertised_address(address, port))
            .transpose()?;
        let uplink = Uplink::new(
            control_state.clone(),
            CoordinatorEndpoint::new(&options.coordinator, tls.clone()),
            advertised_addresses.unwrap_or_default(),
        );

        let actor_cell = Arc::new(OnceLock::<Addr<WorkerActor>>::new());
        let callback_actor_cell = actor_cell.clone();
        let event_callback = Arc::new(move |event| {
            _ = callback_actor_cell.get().map(|actor| actor.do_send(ActorMessage::Network(event)))
        });
        let network = Network::new(udp_socket, tls, member_id, member.link, event_callback)
            .map_err(Error::wrap_system_error("open a port"))?;
        let unix_listener = UnixListener::bind_addr(&linux::make_local_socket_address(member_id))
            .map_err(Error::wrap_system_error("open a Unix socket"))?;

        let (actor, actor_network, actor_token) = (
            WorkerActor::new(uplink, control_state.clone(), segment_server.clone(), network.clone()),
            network.clone(),
            token.clone(),
        );
        let (actor, thread) = ringleader_shared::actor_system::run_actors("rl-worker", async move {
            unix_listener.set_nonblocking(true)?;
            let (unix_listener, tcp_listener) = (
                tokio::net::UnixListener::from_std(unix_listener)?,
                tokio::net::TcpListener::from_std(tcp_listener)?,
            );
            let actor = actor.start();
            actix::spawn(local_peers::accept_local_peers(
                unix_listener,
                segment_server,
                member_id,
                actor_token,
                actor.clone().recipient(),
            ));
            actix::spawn(network::tcp_handshake::accept_connections(actor_network, tcp_listener));
            Ok(actor_cell.get_or_init(|| actor).clone())
        })
        .map_err(Error::wrap_system_error("start the worker"))?;
        let actor = RunningActor { address: actor, thread: Mutex::new(Some(thread)), network };
        Ok(Self { state: control_state, actor: Some(actor) })
    }

    pub fn get_network(&self) -> Option<&Arc<Network>> {
        self.actor.as_ref().map(|actor| &actor.network)
    }

    /// A closed mailbox means that the actor has stopped, which has terminated the worker.
    fn send_message(&self, mut message: ActorMessage) {
        let Some(actor) = &self.actor else { return };
        while let Err(SendError::Full(unsent_message)) = actor.address.try_send(message) {
            message = unsent_message;
            std::thread::sleep(MAILBOX_RETRY_INTERVAL);
        }
    }

    /// Blocks until the coordinator has received `leave_message`, so that the job name can be reused.
    pub fn leave_job(&self, leave_message: Option<EpochMessage>) {
        self.send_message(ActorMessage::Leave(leave_message));
        if let Some(thread) = self.actor.as_ref().and_then(|actor| actor.thread.lock().take()) {
            thread.join().unwrap_or_else(|_| warn_user(format_args!("{ACTOR_PANIC_REASON}")));
        }
    }
}

impl ControlPlane for ControlHandle {
    fn register_group(&self, epoch: EpochId, group: &Arc<GroupState>) {
        self.state.register_group(epoch, group);
    }

    fn unregister_group(&self, group: &GroupState) {
        self.state.unregister_group(group);
    }

    fn broadcast_message(&self, message: EpochMessage) {
        if self.state.apply_event(&message) {
            self.send_message(ActorMessage::Broadcast(message));
        }
    }

    fn send_to_coordinator(&self, message: ToCoordinator) {
        self.send_message(ActorMessage::SendToCoordinator(message));
    }

    fn has_coordinator(&self) -> bool {
        self.state.has_coordinator()
    }

    fn add_local_peer(&self, epoch: EpochId, peer: MemberId, socket: UnixStream) {
        self.send_message(ActorMessage::LocalPeerConnected(epoch, peer, socket));
    }
}

/// Resolves `address`, using `worker_port` if it has no port.
fn resolve_advertised_address(address: &Address, worker_port: u16) -> Result<Vec<SocketAddr>> {
    let addresses =
        (address.host.as_str(), if address.port == 0 { worker_port } else { address.port }).to_socket_addrs();
    addresses.map(Iterator::collect).map_err(|cause| {
        Error::Setting(format!("RINGLEADER_ADVERTISE host {:?} does not resolve: {cause}", address.host))
    })
}
