//! Rank metadata provided by a launcher, and the job name and coordinator ports derived from it.

use std::net::IpAddr;

use ringleader_core::error::{Error, Result};
use ringleader_shared::address::{Address, get_local_addresses};
use ringleader_shared::ids::{JobName, compute_fingerprint};

use crate::bootstrap;

/// Port range for the coordinator that rank 0 hosts if none is configured. It is below the ephemeral
/// ports, and excludes PyTorch's 29400 and 29500 and Ringleader's default 29700.
const CANDIDATE_PORT_RANGE: std::ops::Range<u16> = 21_000..29_000;
const CANDIDATE_PORT_COUNT: u8 = 4;

const NAMESPACE_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

#[derive(Debug, Clone)]
pub struct LaunchInfo {
    /// The launcher's name.
    pub launcher: &'static str,
    pub rank: usize,
    pub world_size: Option<u32>,
    pub job_id: JobIdParts,
    pub master_host: MasterHost,
    pub is_single_host: bool,
    /// The coordinator's port and this worker's port, if the launcher specifies them.
    pub coordinator_port: Option<u16>,
    pub worker_port: Option<u16>,
}

/// The values that distinguish a job from the launcher's other jobs.
#[derive(Debug, Clone)]
pub struct JobIdParts {
    pub parts: Vec<String>,
    /// Whether `parts` also differ from those of every job whose rank 0 is on another host.
    pub is_unique: bool,
}

/// The host of rank 0.
#[derive(Debug, Clone)]
pub enum MasterHost {
    /// Spelled identically on all ranks.
    Named(String),
    /// Ranks may have different names or addresses for it, including a loopback address on its own host.
    RankSpecific(String),
    /// The launcher does not provide it. The value is the error message.
    Unknown(String),
}

impl LaunchInfo {
    pub fn get_master_host(&self) -> Result<&str> {
        match &self.master_host {
            MasterHost::Named(host) | MasterHost::RankSpecific(host) => Ok(host),
            MasterHost::Unknown(message) => Err(Error::Setting(message.clone())),
        }
    }

    /// Returns the default job name. `coordinator` is `None` if rank 0 hosts it. Any other coordinator may
    /// serve jobs from many hosts, so the name then also identifies rank 0's host.
    pub fn make_job_name(&self, coordinator: Option<&Address>) -> Result<JobName> {
        let mut parts = [&[self.launcher.to_owned()], &self.job_id.parts[..]].concat();
        if let Some(coordinator) = coordinator {
            parts.extend(self.identify_master_host(coordinator)?);
        }
        let name = parts.join("-");
        let make_short_name =
            |_| format!("{}-{:x}", self.launcher, compute_fingerprint(&[name.as_bytes()])).parse();
        Ok(name.parse().or_else(make_short_name).expect("a launcher's name and a hash are a valid job name"))
    }

    fn identify_master_host(&self, coordinator: &Address) -> Result<Vec<String>> {
        let identify_local_host = || Ok(vec![format_short_hash(&bootstrap::get_network_id())]);
        match &self.master_host {
            _ if self.is_single_host => identify_local_host(),
            // `MASTER_ADDR` is not used then, because `mpirun` passes it only to the ranks on its own host.
            _ if self.job_id.is_unique => Ok(Vec::new()),
            MasterHost::Named(host) if !bootstrap::is_loopback_literal(host) => {
                // In Kubernetes a short hostname is relative to the namespace.
                let namespace = host.parse::<IpAddr>().is_err().then(find_kubernetes_namespace).flatten();
                Ok([host.clone()].into_iter().chain(namespace).collect())
            }
            MasterHost::Named(_) => identify_local_host(),
            MasterHost::RankSpecific(host) => {
                normalize_host(host, coordinator).map_or_else(identify_local_host, |host| Ok(vec![host]))
            }
            MasterHost::Unknown(_) => Err(Error::Setting(format!(
                "{}'s variables do not distinguish this job from others at the coordinator {coordinator}; give all its ranks one name with --job or RINGLEADER_JOB, or set MASTER_ADDR to rank 0's host",
                self.launcher
            ))),
        }
    }

    /// Returns the candidate coordinator ports. Rank 0 binds the first free one, and other ranks try each.
    pub fn get_candidate_ports(&self, job: &JobName) -> Vec<u16> {
        let derive_port = |index: u8| {
            let hash = compute_fingerprint(&[job.as_str().as_bytes(), &[index]]);
            CANDIDATE_PORT_RANGE.start + (hash % CANDIDATE_PORT_RANGE.len() as u128) as u16
        };
        self.coordinator_port
            .map_or_else(|| (0..CANDIDATE_PORT_COUNT).map(derive_port).collect(), |port| vec![port])
    }
}

/// Returns the IP address of `host`, or `host` if it does not resolve. A loopback address is replaced by this
/// host's address on the route to `coordinator`, and the result is `None` if this host has no address.
fn normalize_host(host: &str, coordinator: &Address) -> Option<String> {
    let addresses = bootstrap::resolve_host(host).map(|address| address.ip());
    let ip = match addresses.min_by_key(|&ip| (ip.is_loopback(), ip)) {
        None => return Some(host.into()),
        Some(ip) if ip.is_loopback() => bootstrap::find_route(&coordinator.host)
            .map(|route| route.source)
            .filter(|ip| !ip.is_loopback())
            .or_else(|| get_local_addresses().first().copied())?,
        Some(ip) => ip,
    };
    Some(ip.to_string())
}

pub fn format_short_hash(text: &str) -> String {
    format!("{:08x}", compute_fingerprint(&[text.as_bytes()]) as u32)
}

/// Returns this pod's namespace, from its DNS search domain `NAMESPACE.svc.CLUSTER` or its service account.
pub fn find_kubernetes_namespace() -> Option<String> {
    let resolver_config = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let search_domains = resolver_config.lines().find_map(|line| line.strip_prefix("search"));
    let namespace = search_domains.and_then(|domains| domains.split_whitespace().next()?.split_once(".svc."));
    namespace
        .map(|(namespace, _)| namespace.to_owned())
        .or_else(|| Some(std::fs::read_to_string(NAMESPACE_PATH).ok()?.trim().to_owned()))
}
