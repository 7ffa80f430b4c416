//! Hosts simulated with network namespaces and connected by a bridge in a separate namespace.
//!
//! The namespaces are anonymous. A child process keeps each one alive, so it is deleted when that exits.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::{Process, Skip};

/// Spawns `command`. An I/O error of `skip_kind` skips the test with `reason`, and any other error fails it.
fn spawn_or_skip(command: Command, skip_kind: ErrorKind, reason: &'static str) -> Result<Process> {
    Process::spawn_command(command).map_err(|error| match error.downcast_ref::<std::io::Error>() {
        Some(io_error) if io_error.kind() == skip_kind => Skip(reason).into(),
        _ => error,
    })
}

/// A simulated host, implemented as a network namespace.
pub struct Host {
    namespace_process: Process,
    /// The host's IP address on the bridge.
    pub ip: String,
}

impl Host {
    fn new(ip: String) -> Result<Self> {
        let mut namespace_process = Command::new("cat");
        // SAFETY: `unshare` is async-signal-safe, and a network namespace affects no descriptor.
        unsafe { namespace_process.pre_exec(|| Ok(rustix::thread::unshare_unsafe(UnshareFlags::NEWNET)?)) };
        let namespace_process = spawn_or_skip(
            namespace_process,
            ErrorKind::PermissionDenied,
            "needs root, to make network namespaces",
        )?;
        spawn_or_skip(Command::new("ip"), ErrorKind::NotFound, "needs `ip`, from iproute2")?;
        Ok(Self { namespace_process, ip })
    }

    /// Configures `command` to run in this host's network namespace.
    pub fn set_command_namespace(&self, command: &mut Command) {
        let namespace = File::open(format!("/proc/{}/ns/net", self.namespace_process.get_pid())).unwrap();
        let enter_namespace = move || {
            Ok(rustix::thread::move_into_link_name_space(
                namespace.as_fd(),
                Some(LinkNameSpaceType::Network),
            )?)
        };
        // SAFETY: `setns` is async-signal-safe.
        unsafe { command.pre_exec(enter_namespace) };
    }

    /// Runs `script` with `sh -e` on this host and returns its output. A nonzero exit status is an error.
    pub fn run_script(&self, script: &str) -> Result<String> {
        let mut command = Command::new("sh");
        self.set_command_namespace(command.args(["-ec", script]));
        Process::spawn_command(command)?.assert_success().context(script.to_owned())
    }

    /// Drops incoming packets that match the nftables expression `filter`, until `clear_packet_filter`.
    pub fn drop_incoming_packets(&self, filter: &str) -> Result<()> {
        spawn_or_skip(Command::new("nft"), ErrorKind::NotFound, "needs `nft`, from nftables")?;
        let chain = "add table inet faults; add chain inet faults in { type filter hook input priority 0; }";
        self.run_script(&format!("nft '{chain}; add rule inet faults in {filter} drop'")).map(drop)
    }

    /// Removes all nftables rules from this host.
    pub fn clear_packet_filter(&self) -> Result<()> {
        self.run_script("nft flush ruleset").map(drop)
    }

    /// Returns the number of bytes sent on `eth0`, which is connected to the bridge.
    pub fn get_bytes_sent(&self) -> u64 {
        self.get_device_bytes_sent("eth0")
    }

    /// Returns the transmitted-bytes counter of the network interface `device`.
    pub fn get_device_bytes_sent(&self, device: &str) -> u64 {
        let devices =
            std::fs::read_to_string(format!("/proc/{}/net/dev", self.namespace_process.get_pid())).unwrap();
        let counters =
            devices.lines().find_map(|line| line.trim().strip_prefix(&format!("{device}:"))).unwrap();
        counters.split_whitespace().nth(8).unwrap().parse().unwrap()
    }
}

/// Hosts with addresses from `10.77.0.1` on `eth0`, and a switch at `10.77.0.254` whose port `pN` is
/// connected to host `N`.
pub struct Network {
    /// The namespace that contains the bridge.
    pub switch: Host,
    pub hosts: Vec<Host>,
}

impl Network {
    /// Creates `host_count` hosts and connects them to the switch.
    pub fn new(host_count: usize) -> Result<Self> {
        let switch = Host::new("10.77.0.254".into())?;
        let hosts: Vec<_> =
            (1..=host_count).map(|number| Host::new(format!("10.77.0.{number}"))).collect::<Result<_>>()?;
        let mut script = format!(
            "ip link set lo up; ip link add br0 up type bridge; ip addr add {}/24 dev br0",
            switch.ip
        );
        for (index, host) in hosts.iter().enumerate() {
            script += &format!(
                "; ip link add p{index} up master br0 type veth peer name eth0 netns {}",
                host.namespace_process.get_pid()
            );
        }
        switch.run_script(&script)?;
        for host in &hosts {
            host.run_script(&format!(
                "ip link set lo up; ip addr add {}/24 dev eth0; ip link set eth0 up",
                host.ip
            ))?;
        }
        Ok(Self { switch, hosts })
    }

    /// Moves the odd-indexed hosts to a second bridge, connected to the first by the veth pair `east`/`west`.
    pub fn split_sites(&self) -> Result<()> {
        self.switch.run_script("ip link add br1 up type bridge; ip link add east up master br0 type veth peer name west; ip link set west up master br1")?;
        (1..self.hosts.len())
            .step_by(2)
            .try_for_each(|port| self.switch.run_script(&format!("ip link set p{port} master br1")).map(drop))
    }
}
