//! A running coordinator: its listening sockets and its actor thread.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use actix::{Actor, Addr, System};
use ringleader_shared::discovery::{DiscoverySocket, HostLock};
use ringleader_shared::ids::{JobName, Text, compute_fingerprint, generate_random_bytes};
use ringleader_shared::limits::DEFAULT_PORT;
use ringleader_shared::tls::{ANY_JOB_PROTOCOL, COORDINATOR_NAME, Credentials, make_job_protocol};
use ringleader_shared::token::Token;
use socket2::{Domain, Socket, Type};

use crate::actor::Coordinator;
use crate::mailbox::Input;
use crate::observe::StatusStore;
use crate::session::SessionContext;
use crate::state::{Cluster, Event, JobView, Settings};

/// The maximum time that a stopping coordinator waits for its shutdown messages to be sent.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(250);

/// The configuration of a coordinator.
#[derive(Debug, Clone)]
pub struct Options {
    /// The address for worker connections. `[::]` listens on all IPv6 and IPv4 addresses.
    pub listen_address: SocketAddr,
    /// The address for the status page and the metrics.
    #[cfg(feature = "http")]
    pub http_address: Option<SocketAddr>,
    /// The default heartbeat timeout, for jobs that do not configure one.
    pub dead_after: Option<Duration>,
    /// Whether the coordinator's lifetime is that of a single job, so that no earlier job can reconnect.
    pub embedded: bool,
    /// The job whose ranks locate this coordinator by probing ports with a job-specific ALPN protocol.
    pub exclusive_job: Option<JobName>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            listen_address: (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into(),
            #[cfg(feature = "http")]
            http_address: None,
            dead_after: None,
            embedded: false,
            exclusive_job: None,
        }
    }
}

impl Options {
    /// Returns the options for a single-host job: an ephemeral port on the loopback address.
    pub fn for_localhost() -> Self {
        Self { listen_address: (Ipv4Addr::LOCALHOST, 0).into(), embedded: true, ..Self::default() }
    }
}

/// An error from starting a coordinator.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "{address} is already in use, perhaps by another coordinator; stop that process, or choose another port ({flag})"
    )]
    InUse {
        address: SocketAddr,
        /// The command-line flag that sets `address`.
        flag: &'static str,
    },
    /// Binding `address` failed for a reason other than `EADDRINUSE`.
    #[error("cannot listen on {address}: {cause}; set {flag} to an address of this host")]
    Listen {
        address: SocketAddr,
        /// The command-line flag that sets `address`.
        flag: &'static str,
        cause: io::Error,
    },
    /// Another coordinator on this host has the same [`Options::exclusive_job`].
    #[error(
        "another job on this host is also called {0}, so their ranks cannot be told apart; give each job its own name with --job or RINGLEADER_JOB"
    )]
    DuplicateJob(JobName),
    /// The system cannot allocate a thread or a file descriptor.
    #[error("cannot start the coordinator: {0}")]
    System(#[from] io::Error),
}

/// A coordinator running on a dedicated thread. Dropping it sends the workers a shutdown message and stops
/// the thread.
pub struct Server {
    address: SocketAddr,
    http_address: Option<SocketAddr>,
    coordinator: Addr<Coordinator>,
    system: System,
    thread: Option<JoinHandle<()>>,
    _discovery_socket: DiscoverySocket,
    _job_lock: Option<HostLock>,
}

impl Server {
    /// Binds the addresses in `options` and starts the coordinator thread.
    pub fn start_thread(token: &Token, options: &Options) -> Result<Self, StartError> {
        let job_lock = options.exclusive_job.as_ref().map(lock_job_name).transpose()?;
        let listener = bind_listener(options.listen_address, "--listen")?;
        #[cfg(feature = "http")]
        let http_listener =
            options.http_address.map(|address| bind_listener(address, "--http")).transpose()?;
        #[cfg(not(feature = "http"))]
        let http_listener: Option<TcpListener> = None;
        let (address, http_address) =
            (listener.local_addr()?, http_listener.as_ref().map(TcpListener::local_addr).transpose()?);

        let discovery_socket = DiscoverySocket::new(address).map_err(|cause| match cause.kind() {
            // A coordinator that is stopping has closed its listener, but not yet this socket.
            io::ErrorKind::AddrInUse => StartError::InUse { address, flag: "--listen" },
            _ => StartError::System(cause),
        })?;

        let job_protocol = options.exclusive_job.as_ref().map_or(ANY_JOB_PROTOCOL.into(), make_job_protocol);
        let tls = Credentials::new(token, COORDINATOR_NAME)
            .with_alpn_protocols(&[ANY_JOB_PROTOCOL, &job_protocol])
            .server
            .into();
        let cluster = Cluster::new(Settings {
            id_base: generate_id_base(),
            dead_after: options.dead_after,
            may_be_restart: !options.embedded,
        });
        let start_actors = async move {
            let status_store = Arc::new(StatusStore::default());
            #[cfg(feature = "http")]
            if let Some(listener) = http_listener {
                crate::http::start_http_server(listener, status_store.clone()).await?;
            }
            let coordinator = Coordinator::new(cluster, status_store.clone()).start();
            let session_context =
                SessionContext { tls, coordinator: coordinator.clone().recipient(), status_store };
            actix::spawn(session_context.accept_sessions(tokio::net::TcpListener::from_std(listener)?));
            io::Result::Ok((coordinator, System::current()))
        };

        let ((coordinator, system), thread) =
            ringleader_shared::actor_system::run_actors("rl-coordinator", start_actors)?;
        Ok(Self {
            address,
            http_address,
            coordinator,
            system,
            thread: Some(thread),
            _discovery_socket: discovery_socket,
            _job_lock: job_lock,
        })
    }

    /// Returns the bound address for worker connections.
    pub fn get_address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the bound HTTP address, if HTTP is enabled.
    pub fn get_http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// Returns the latest started job called `name`, if it is running or is the most recently ended job.
    pub fn get_job_view(&self, name: &JobName) -> Option<JobView> {
        let (sender, receiver) = mpsc::channel();
        self.coordinator.do_send(Input::GetJobView(name.clone(), sender));
        receiver.recv().ok().flatten()
    }

    /// Reports that the launcher saw process `pid` on `hostname` exit abnormally, as described by `reason`.
    pub fn report_exit(&self, hostname: &str, pid: u32, reason: String) {
        self.coordinator.do_send(Input::Event(Event::Exited {
            hostname: Text(hostname.into()),
            pid,
            reason: Text(reason),
        }));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.coordinator.do_send(Input::Event(Event::Shutdown));
        self.system.arbiter().spawn(async {
            tokio::time::sleep(SHUTDOWN_TIMEOUT).await;
            System::current().stop();
        });
        if let Some(Err(panic)) = self.thread.take().map(JoinHandle::join)
            && !std::thread::panicking()
        {
            std::panic::resume_unwind(panic);
        }
    }
}

fn lock_job_name(job: &JobName) -> Result<HostLock, StartError> {
    let lock_name = format!("job/{:x}", compute_fingerprint(&[job.as_str().as_bytes()]));
    HostLock::try_acquire(&lock_name)?.ok_or_else(|| StartError::DuplicateJob(job.clone()))
}

/// Returns an id prefix: the Unix time in milliseconds, then 48 random bits, then 32 zero bits for a counter.
fn generate_id_base() -> u128 {
    let millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    millis << 80 | u128::from(u64::from_le_bytes(generate_random_bytes()) >> 16) << 32
}

fn bind_listener(address: SocketAddr, flag: &'static str) -> Result<TcpListener, StartError> {
    let bind_socket = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        // Request the maximum backlog, because thousands of ranks may connect at once. The kernel caps it.
        socket.listen(i32::MAX)?;
        io::Result::Ok(TcpListener::from(socket))
    };
    let result = bind_socket(address).or_else(|error| match error.kind() {
        // Fall back to IPv4 on a kernel without IPv6 support.
        kind if kind != io::ErrorKind::AddrInUse && address.ip() == Ipv6Addr::UNSPECIFIED => {
            bind_socket((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        _ => Err(error),
    });
    result.map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => StartError::InUse { address, flag },
        _ => StartError::Listen { address, flag, cause },
    })
}
