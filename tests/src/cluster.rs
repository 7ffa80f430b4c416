//! A test cluster: a coordinator process and the hosts on which its workers run.

use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde::Serialize;

use crate::{Host, Network, Process, RankProgram, get_binary_path, make_rank_command};

/// The `RINGLEADER_TOKEN` of every test cluster.
pub const TOKEN: &str = "a token that is for tests, and for nothing else";

/// A coordinator and its hosts. A single-host cluster uses loopback; larger ones use network namespaces.
pub struct Cluster {
    /// `None` for a single-host cluster on loopback.
    pub network: Option<Network>,
    /// `None` after `kill_coordinator`.
    pub coordinator: Option<Process>,
    /// The coordinator's listen address, as `ip:port`.
    pub address: String,
    /// The coordinator's HTTP address, on the loopback interface of its namespace.
    pub http_address: String,
    /// Environment variables for each worker process that is spawned later.
    pub env: Vec<(&'static str, String)>,
}

impl Cluster {
    /// Creates `host_count` hosts and starts a coordinator.
    pub fn new(host_count: usize) -> Result<Self> {
        Self::from_network((host_count > 1).then(|| Network::new(host_count)).transpose()?)
    }

    /// Starts a coordinator in the switch namespace of `network`, or on loopback if `network` is `None`.
    pub fn from_network(network: Option<Network>) -> Result<Self> {
        let address = format!("{}:0", network.as_ref().map_or("127.0.0.1", |network| &network.switch.ip));
        let env = vec![("RINGLEADER_TOKEN", TOKEN.into())];
        let mut cluster = Self { network, coordinator: None, address, http_address: String::new(), env };
        cluster.start_coordinator()?;
        Ok(cluster)
    }

    /// Sets the environment variable `name` for each worker process that is spawned later.
    pub fn with_env(mut self, name: &'static str, value: impl ToString) -> Self {
        self.env.push((name, value.to_string()));
        self
    }

    /// Starts the coordinator on `self.address`, so that a restarted coordinator keeps its port.
    pub fn start_coordinator(&mut self) -> Result<()> {
        let mut command = Command::new(get_binary_path("ringleader"));
        command
            .args(["coordinator", "--listen", &self.address, "--http", "127.0.0.1:0"])
            .env("RINGLEADER_TOKEN", TOKEN);
        self.network.iter().for_each(|network| network.switch.set_command_namespace(&mut command));
        let mut coordinator = Process::spawn_command(command)?;
        let line = coordinator.wait_for_line("Listening on ")?;
        let (address, http) =
            line["Listening on ".len()..].split_once(". Metrics are at http://").context(line.clone())?;
        (self.address, self.http_address) = (address.into(), http.trim_end_matches("/metrics.").into());
        self.coordinator = Some(coordinator);
        Ok(())
    }

    /// Kills the coordinator with SIGKILL, without a graceful shutdown.
    pub fn kill_coordinator(&mut self) {
        self.coordinator = None;
    }

    pub fn signal_coordinator(&mut self, signal: Signal) {
        self.coordinator.iter_mut().for_each(|coordinator| coordinator.send_signal(signal));
    }

    /// Returns host `index`. Panics if the cluster has no `network`.
    pub fn get_host(&self, index: usize) -> &Host {
        &self.network.as_ref().unwrap().hosts[index]
    }

    /// Spawns `command` as a worker on host `host_index`. Environment variables that are already set on
    /// `command` take precedence over the cluster's.
    pub fn spawn_command(&self, host_index: usize, mut command: Command) -> Result<Process> {
        for (name, value) in self.env.iter().rev().chain([&("RINGLEADER_COORDINATOR", self.address.clone())])
        {
            if !command.get_envs().any(|(existing_name, _)| existing_name == *name) {
                command.env(name, value);
            }
        }
        self.network.iter().for_each(|network| network.hosts[host_index].set_command_namespace(&mut command));
        Process::spawn_command(command)
    }

    /// Spawns the `ringleader` binary on host `host_index` with the space-separated `arguments`.
    pub fn spawn_cli(&self, host_index: usize, arguments: &str) -> Result<Process> {
        let mut command = Command::new(get_binary_path("ringleader"));
        command.args(arguments.split(' '));
        self.spawn_command(host_index, command)
    }

    /// Spawns a job with `layout[h]` ranks on host `h`. Ranks are assigned to hosts round-robin, so the ring
    /// order differs from the rank order. The world size is fixed, unless `env` sets `RINGLEADER_WORLD_SIZE`.
    pub fn spawn_job(
        &self,
        layout: &[usize],
        rank_arguments: impl Serialize,
        program: RankProgram,
    ) -> Result<Vec<Process>> {
        self.spawn_job_with(layout, |_| make_rank_command(program, &rank_arguments))
    }

    /// Spawns a job with `layout[h]` ranks on host `h`, in which each rank runs `make_command(rank)`.
    pub fn spawn_job_with(
        &self,
        layout: &[usize],
        make_command: impl Fn(usize) -> Command,
    ) -> Result<Vec<Process>> {
        let hosts = Self::assign_hosts(layout);
        let spawn_rank = |(rank, &host_index): (usize, _)| {
            let mut command = make_command(rank);
            command.env("RINGLEADER_RANK", rank.to_string());
            if !self.env.iter().any(|(name, _)| *name == "RINGLEADER_WORLD_SIZE") {
                command.env("RINGLEADER_WORLD_SIZE", hosts.len().to_string());
            }
            self.spawn_command(host_index, command)
        };
        hosts.iter().enumerate().map(spawn_rank).collect()
    }

    /// Returns the host index of each rank, assigning ranks round-robin until host `h` has `layout[h]`.
    pub fn assign_hosts(layout: &[usize]) -> Vec<usize> {
        let rounds = 0..layout.iter().copied().max().unwrap_or(0);
        rounds.flat_map(|round| (0..layout.len()).filter(move |&host| round < layout[host])).collect()
    }
}
