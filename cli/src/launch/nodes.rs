//! Locates a launcher's coordinator, and assigns the job's ranks to nodes.
//!
//! With `--nodes`, the node that owns the `--coordinator` address runs the coordinator. The launchers of a
//! fixed job form a separate job, which they use to number their ranks, propagate failures and synchronize
//! their exit.
//!
//! Without `--job`, the coordinator refuses nodes that may belong to different jobs: see [`UnnamedLaunch`].

use std::cell::OnceCell;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ringleader::{Address, Communicator, Config, Exchange, JobName, Op, Token, WorldSize, bootstrap};
use ringleader_coordinator::{Options, Server, StartError};
use ringleader_shared::discovery::HostLock;
use ringleader_shared::ids::{compute_fingerprint, generate_random_bytes};
use ringleader_shared::launch::{LAUNCH_VARIABLE, UnnamedLaunch};

use super::args::Args;
use crate::output::print_message;

/// The interval at which a launcher checks whether the launcher that hosts its coordinator has exited.
const TAKEOVER_POLL_INTERVAL: Duration = Duration::from_millis(100);

const JOB_NAME_HINT: &str =
    "pass the same --job NAME to all nodes of a job, and another name to each other job";

/// The job name and coordinator address of a launch.
pub struct Rendezvous {
    pub job: JobName,
    pub address: Address,
    /// `Some` if the coordinator runs in this process.
    pub server: Option<Server>,
    /// Held while `server` runs. It is declared later, so that it is released after the port is.
    _hosting_lock: Option<HostLock>,
    launcher_id: u64,
    /// `Some` for a job of several nodes that has no name.
    unnamed_launch: Option<UnnamedLaunch>,
    /// The sorted network IDs of the nodes in the first attempt at a fixed job.
    original_nodes: OnceCell<Vec<u64>>,
}

/// This node's rank assignment for one attempt at the job.
pub struct NodeAssignment {
    /// `None` in a multi-node elastic job, where the coordinator assigns the ranks.
    pub numbering: Option<RankNumbering>,
    pub world_size: WorldSize,
    pub launcher_comm: Option<Communicator>,
}

/// The values for the torchrun-compatible environment variables.
pub struct RankNumbering {
    pub node_rank: usize,
    pub node_count: usize,
    pub first_rank: usize,
    /// `MASTER_ADDR` and `MASTER_PORT`, the address of PyTorch's `TCPStore`.
    pub master_address: Address,
}

impl Rendezvous {
    pub fn start_or_locate_coordinator(args: &Args) -> Result<Self> {
        let (token, launcher_id) = (Token::from_env()?, u64::from_le_bytes(generate_random_bytes()));
        let job_name = args.flags.get_value("job");
        let mut job = job_name.as_ref().map_or(Ok(JobName::default()), |name| name.parse())?;
        let mut unnamed_launch = None;
        let (address, server, _hosting_lock) = match args.nodes.zip(args.flags.get_value("coordinator")) {
            None => {
                ensure!(
                    args.nodes.is_none_or(|nodes| nodes.max() == 1),
                    "--nodes needs --coordinator: the address of one of the nodes"
                );
                let options = Options { http_address: args.http, ..Options::for_localhost() };
                let server = bootstrap::start_coordinator(&token, true, &[0], &options)?;
                (server.get_address().into(), Some(server), None)
            }
            Some((nodes, address_text)) => {
                let address: Address = address_text.parse()?;
                if job_name.is_none() && nodes == WorldSize::Fixed(1) {
                    // No other node needs to know the name, so it can be unique.
                    job = format!("run-{:08x}", launcher_id as u32).parse()?;
                } else if job_name.is_none() {
                    let node_count = (!nodes.is_elastic()).then(|| nodes.max());
                    unnamed_launch = Some(UnnamedLaunch {
                        command_hash: hash_command(args, nodes),
                        launcher_id,
                        allows_shared_host: bootstrap::is_loopback_literal(&address.host),
                        node_count,
                        // A range of nodes may grow by one scheduler job per node.
                        scheduler_job_hash: node_count.and_then(|_| hash_scheduler_job_id()),
                    });
                }
                let options = Options { http_address: args.http, ..Options::default() };
                let (server, hosting_lock) = host_coordinator_if_local(&address, token, options)?.unzip();
                (address, server, hosting_lock)
            }
        };
        Ok(Self {
            job,
            address,
            server,
            _hosting_lock,
            launcher_id,
            unnamed_launch,
            original_nodes: OnceCell::new(),
        })
    }

    /// Assigns this node's `local_world_size` ranks. In a fixed multi-node job, blocks until all nodes join.
    pub fn assign_ranks(
        &self,
        local_world_size: WorldSize,
        nodes: Option<WorldSize>,
        config: Config,
    ) -> Result<NodeAssignment> {
        let nodes = nodes.unwrap_or(WorldSize::Fixed(1));
        if nodes == WorldSize::Fixed(1) {
            let master_address = Address { host: Ipv4Addr::LOCALHOST.to_string(), port: find_free_port()? };
            return Ok(NodeAssignment {
                numbering: Some(RankNumbering { node_rank: 0, node_count: 1, first_rank: 0, master_address }),
                world_size: local_world_size,
                launcher_comm: None,
            });
        }
        if nodes.is_elastic() || local_world_size.is_elastic() {
            let world_size =
                format!("{}:{}", local_world_size.min() * nodes.min(), local_world_size.max() * nodes.max())
                    .parse()?;
            return Ok(NodeAssignment { numbering: None, world_size, launcher_comm: None });
        }

        let job = format!("{}/nodes", self.job.as_str()).parse().context("--job is too long for --nodes")?;
        let mut config = config.coordinator(self.address.clone()).job(job).world_size(nodes);
        config.set_unnamed_launch(self.unnamed_launch);
        let mut launcher_comm = match if self.server.is_some() { config.rank(0) } else { config }.join() {
            Err(ringleader::Error::Join(reason)) if self.unnamed_launch.is_some() => {
                anyhow::bail!("{reason}; if several jobs use this coordinator, {JOB_NAME_HINT}")
            }
            result => result?,
        };
        self.check_nodes_are_unchanged(&launcher_comm)?;
        let mut rank_counts = vec![0u32; launcher_comm.size()];
        launcher_comm.all_gather(&[local_world_size.max() as u32], &mut rank_counts)?;
        let mut exchange = LauncherExchange { comm: &launcher_comm, coordinator_host: &self.address.host };
        let (master_address, ()) =
            bootstrap::share_address(launcher_comm.rank(), &mut exchange, |_| Ok((find_free_port()?, ())))?;

        // Disable the timeout: the only remaining call waits for the other nodes' ranks to finish running.
        launcher_comm.set_timeout(Duration::MAX);
        let (node_rank, first_rank) =
            (launcher_comm.rank(), rank_counts[..launcher_comm.rank()].iter().sum::<u32>() as usize);
        let world_size = rank_counts
            .iter()
            .sum::<u32>()
            .to_string()
            .parse()
            .context("the sum of -n over all nodes exceeds the maximum world size")?;
        let numbering =
            RankNumbering { node_rank, node_count: launcher_comm.size(), first_rank, master_address };
        Ok(NodeAssignment { numbering: Some(numbering), world_size, launcher_comm: Some(launcher_comm) })
    }

    /// Refuses the restart of an unnamed job on other hosts, because those may be the nodes of another job.
    fn check_nodes_are_unchanged(&self, launcher_comm: &Communicator) -> Result<()> {
        let mut nodes = vec![0u64; launcher_comm.size()];
        launcher_comm.all_gather(
            &[compute_fingerprint(&[bootstrap::get_network_id().as_bytes()]) as u64],
            &mut nodes,
        )?;
        nodes.sort_unstable();
        let has_changed = *self.original_nodes.get_or_init(|| nodes.clone()) != nodes;
        let mut is_refused = [u8::from(has_changed && self.unnamed_launch.is_some())];
        launcher_comm.all_reduce(&mut is_refused, Op::Max)?;
        ensure!(
            is_refused == [0],
            "a job was restarting and a node on another host joined it, so it cannot be told which nodes belong together; {JOB_NAME_HINT}"
        );
        Ok(())
    }
}

fn hash_command(args: &Args, nodes: WorldSize) -> u64 {
    let node_count = nodes.to_string();
    let arguments = args.program.iter().map(|argument| argument.as_encoded_bytes());
    compute_fingerprint(&arguments.chain([node_count.as_bytes()]).collect::<Vec<_>>()) as u64
}

/// Hashes the job ID of Slurm, PBS or LSF.
fn hash_scheduler_job_id() -> Option<u64> {
    let mut job_ids = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"].into_iter().filter_map(std::env::var_os);
    job_ids
        .find(|job_id| !job_id.is_empty())
        .map(|job_id| compute_fingerprint(&[job_id.as_encoded_bytes()]) as u64)
}

fn find_free_port() -> ringleader::Result<u16> {
    let address = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|listener| listener.local_addr());
    Ok(address.map_err(ringleader::Error::wrap_system_error("find a port for MASTER_PORT"))?.port())
}

/// Starts the coordinator if `address` belongs to this host and none listens on it.
///
/// If another launcher hosts it, that one may exit first. This launcher then takes over from a thread.
fn host_coordinator_if_local(
    address: &Address,
    token: Token,
    options: Options,
) -> Result<Option<(Server, HostLock)>> {
    if !bootstrap::is_local_host(&address.host) {
        return Ok(None);
    }
    let port = address.port;
    let try_lock = move || HostLock::try_acquire(&format!("launcher/{port}"));
    let start_server =
        move |lock, options: &Options| match bootstrap::start_coordinator(&token, false, &[port], options) {
            // A standalone coordinator listens on the port.
            Err(StartError::InUse { flag: "--listen", .. }) => Ok(None),
            result => anyhow::Ok(Some((result?, lock))),
        };
    if let Some(lock) = try_lock()? {
        return start_server(lock, &options);
    }
    let take_over = move || loop {
        if let Some(lock) = try_lock()? {
            // A killed launcher may release its lock before its port.
            std::thread::sleep(TAKEOVER_POLL_INTERVAL);
            return start_server(lock, &options);
        }
        std::thread::sleep(TAKEOVER_POLL_INTERVAL);
    };
    std::thread::Builder::new().name("rl-takeover".into()).spawn(move || match take_over() {
        // The coordinator runs until the process exits.
        Ok(hosted) => std::mem::forget(hosted),
        // Running ranks need no coordinator, and joining ranks report that it does not respond.
        Err(error) => print_message(format_args!("cannot take over the coordinator: {error:#}")),
    })?;
    Ok(None)
}

struct LauncherExchange<'a> {
    comm: &'a Communicator,
    coordinator_host: &'a str,
}

impl Exchange for LauncherExchange<'_> {
    fn gather_bytes(&mut self, bytes: &[u8]) -> ringleader::Result<Vec<Vec<u8>>> {
        let (blocks, lengths) = self.comm.gather_uneven(bytes, 0)?;
        let mut remaining = blocks.into_iter();
        Ok(lengths.into_iter().map(|length| remaining.by_ref().take(length).collect()).collect())
    }

    fn broadcast_bytes(&mut self, bytes: &[u8]) -> ringleader::Result<Vec<u8>> {
        let mut bytes = bytes.to_vec();
        self.comm.broadcast_uneven(&mut bytes, 0)?;
        Ok(bytes)
    }

    fn get_server_host(&self) -> Option<String> {
        Some(self.coordinator_host.into())
    }
}

impl NodeAssignment {
    /// Returns the job-wide rank of `local_rank`, or `None` if the coordinator assigns the ranks.
    pub fn get_global_rank(&self, local_rank: usize) -> Option<usize> {
        self.numbering.as_ref().map(|numbering| numbering.first_rank + local_rank)
    }

    /// Returns the environment variables for `local_rank`, including those that torchrun sets.
    pub fn build_environment(
        &self,
        rendezvous: &Rendezvous,
        local_rank: usize,
        local_world_size: usize,
    ) -> Vec<(&'static str, String)> {
        let mut variables = Vec::new();
        let mut set_variables = |names: &[&'static str], value: &dyn ToString| {
            variables.extend(names.iter().map(|&name| (name, value.to_string())))
        };
        set_variables(&["RINGLEADER_COORDINATOR"], &rendezvous.address);
        set_variables(&["RINGLEADER_JOB", "TORCHELASTIC_RUN_ID"], &rendezvous.job.as_str());
        set_variables(&["RINGLEADER_WORLD_SIZE"], &self.world_size);
        // The nodes of a fixed job were checked when their launchers joined. An elastic job has only its ranks.
        match rendezvous.unnamed_launch.filter(|_| self.numbering.is_none()) {
            Some(unnamed_launch) => set_variables(&[LAUNCH_VARIABLE], &unnamed_launch),
            None => set_variables(&[LAUNCH_VARIABLE], &rendezvous.launcher_id),
        }
        set_variables(&["LOCAL_RANK"], &local_rank);
        set_variables(&["LOCAL_WORLD_SIZE"], &local_world_size);
        if let Some(RankNumbering { node_rank, node_count, first_rank, master_address }) = &self.numbering {
            set_variables(&["RINGLEADER_RANK", "RANK", "ROLE_RANK"], &(first_rank + local_rank));
            set_variables(&["WORLD_SIZE", "ROLE_WORLD_SIZE"], &self.world_size.max());
            set_variables(&["GROUP_RANK"], node_rank);
            set_variables(&["GROUP_WORLD_SIZE"], node_count);
            set_variables(&["ROLE_NAME"], &"default");
            set_variables(&["MASTER_ADDR"], &master_address.host);
            set_variables(&["MASTER_PORT"], &master_address.port);
        }
        variables
    }
}
