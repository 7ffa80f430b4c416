//! The supported launchers, and how each one's variables are read.

use ringleader_core::error::{Error, Result};
use ringleader_shared::launch::LAUNCH_VARIABLE;
use ringleader_sys::linux;

use super::environment::{is_any_set, parse_variable, read_variable, read_variables};
use super::launch_info::{JobIdParts, LaunchInfo, MasterHost, find_kubernetes_namespace, format_short_hash};
use super::ring_config::read_ring_config;
use crate::bootstrap::is_loopback_literal;

/// A source of the rank and the world size. The order is the usual nesting, innermost first.
#[derive(Debug, Clone, Copy, PartialEq, strum::VariantArray)]
pub enum Launcher {
    RingleaderRun,
    RingConfig,
    Torchrun,
    /// `RANK` and `WORLD_SIZE` without torchrun, as a script or Kubeflow sets them.
    RankVariables,
    OpenMpi,
    Mpich,
    Slurm,
    Kubernetes,
}

impl Launcher {
    pub fn is_present(self) -> bool {
        let is_torchrun = || is_any_set(&["TORCHELASTIC_RUN_ID"]) && is_any_set(&["RANK"]);
        let other_ranks = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"];
        match self {
            Self::RingleaderRun => is_any_set(&[LAUNCH_VARIABLE]),
            Self::Torchrun => is_torchrun(),
            Self::RankVariables => {
                !is_torchrun()
                    && (is_any_set(&["RANK"]) || (is_any_set(&["WORLD_SIZE"]) && !is_any_set(&other_ranks)))
            }
            // `srun --mpi=pmi2` also sets MPICH's variables, except for `MPI_LOCALNRANKS`.
            Self::Mpich if is_any_set(&["SLURM_STEP_NUM_TASKS"]) && !is_any_set(&["MPI_LOCALNRANKS"]) => {
                false
            }
            // A batch script also has `SLURM_PROCID`, but it is a single process and not a job step.
            Self::Slurm => is_any_set(&["SLURM_STEP_NUM_TASKS"]),
            Self::RingConfig | Self::OpenMpi | Self::Mpich | Self::Kubernetes => {
                is_any_set(self.get_rank_variables())
            }
        }
    }

    /// Returns the variables that give the rank and then the world size.
    pub fn get_rank_variables(self) -> &'static [&'static str] {
        match self {
            Self::RingleaderRun => &["RINGLEADER_RANK", "RINGLEADER_WORLD_SIZE"],
            Self::RingConfig => &["RING_CONFIG"],
            Self::Torchrun | Self::RankVariables => &["RANK", "WORLD_SIZE"],
            Self::OpenMpi => &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            Self::Mpich => &["PMI_RANK", "PMI_SIZE"],
            Self::Slurm => &["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
            Self::Kubernetes => &["JOB_COMPLETION_INDEX"],
        }
    }

    /// Returns the variables by which the launch is located among this process's ancestors.
    pub fn get_identifying_variables(self) -> &'static [&'static str] {
        match self {
            Self::RingleaderRun => &[LAUNCH_VARIABLE],
            Self::Torchrun => &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"],
            _ => self.get_rank_variables(),
        }
    }

    /// Returns the names of the processes that start this launcher's ranks with a forwarded environment.
    pub fn get_daemon_names(self) -> &'static [&'static str] {
        match self {
            Self::OpenMpi => &["orted", "prted"],
            Self::Mpich => &["hydra_pmi_proxy"],
            Self::Slurm => &["slurmstepd"],
            _ => &[],
        }
    }

    /// Returns `None` for `ringleader run`, whose variables are settings.
    pub fn read_launch(self) -> Option<Result<LaunchInfo>> {
        let make_job_id = |parts, is_unique| JobIdParts { parts, is_unique };
        Some(match self {
            Self::RingleaderRun => return None,
            Self::RingConfig => read_ring_config(&read_variable("RING_CONFIG")?),
            Self::Torchrun | Self::RankVariables => {
                // `TORCHELASTIC_RESTART_COUNT` is omitted, because it can differ between the nodes of a job.
                let job_id = make_job_id(read_variables(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]), false);
                self.read_rank_variables("torchrun", "LOCAL_WORLD_SIZE", job_id, None)
            }
            Self::OpenMpi => {
                // Open MPI 4's job ID is a 16-bit hash, so the address of `mpirun` is added.
                let mut parts = read_variables(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]);
                parts.dedup();
                parts.extend(read_variable("OMPI_MCA_orte_hnp_uri").map(|uri| format_short_hash(&uri)));
                let is_unique = !parts.is_empty();
                self.read_rank_variables(
                    "mpirun",
                    "OMPI_COMM_WORLD_LOCAL_SIZE",
                    make_job_id(parts, is_unique),
                    None,
                )
            }
            Self::Mpich => self.read_rank_variables("mpiexec", "MPI_LOCALNRANKS", find_mpich_job_id(), None),
            Self::Slurm => {
                let first_node = read_variable("SLURM_STEP_NODELIST").as_deref().map(parse_first_node);
                let mut parts = read_variables(&["SLURM_JOB_ID", "SLURM_STEP_ID"]);
                let is_unique = !parts.is_empty() && first_node.is_some();
                // Job IDs repeat across clusters.
                parts.extend(read_variable("SLURM_CLUSTER_NAME").into_iter().chain(first_node.clone()));
                self.read_rank_variables(
                    "slurm",
                    "SLURM_STEP_TASKS_PER_NODE",
                    make_job_id(parts, is_unique),
                    first_node,
                )
            }
            Self::Kubernetes => read_kubernetes_launch(),
        })
    }

    /// `local_size_variable` holds the number of ranks on this host. `first_host` is the default master host.
    fn read_rank_variables(
        self,
        launcher: &'static str,
        local_size_variable: &str,
        job_id: JobIdParts,
        first_host: Option<String>,
    ) -> Result<LaunchInfo> {
        let &[rank, size] = self.get_rank_variables() else {
            unreachable!("{self:?} has two rank variables")
        };
        let add_hint = |error| Error::Setting(format!("{error}; a rank needs both {rank} and {size}"));
        let (rank, size) = (
            parse_variable(rank, launcher).map_err(add_hint)?,
            parse_variable(size, launcher).map_err(add_hint)?,
        );
        let is_single_host = size == 1 || read_variable(local_size_variable) == Some(format!("{size}"));
        let master_host = match read_variable("MASTER_ADDR").or(first_host) {
            _ if is_single_host => MasterHost::Named("127.0.0.1".into()),
            // The job has other nodes, which have another address for this one.
            Some(host) if is_loopback_literal(&host) && is_any_set(&[local_size_variable]) => {
                MasterHost::RankSpecific(host)
            }
            host => make_master_host(launcher, host),
        };
        Ok(LaunchInfo {
            launcher,
            rank,
            world_size: Some(size),
            job_id,
            master_host,
            is_single_host,
            coordinator_port: None,
            worker_port: None,
        })
    }
}

fn make_master_host(launcher: &str, host: Option<String>) -> MasterHost {
    let message = format!(
        "{launcher} does not provide the address of rank 0; set MASTER_ADDR to its host, or RINGLEADER_COORDINATOR to a coordinator"
    );
    host.map_or(MasterHost::Unknown(message), MasterHost::Named)
}

/// MPICH provides no job ID. Each rank has a socket to its host's proxy process, whose command line contains
/// the address of `mpiexec`.
fn find_mpich_job_id() -> JobIdParts {
    let proxy_pid =
        read_variable("PMI_FD").and_then(|descriptor| linux::get_socket_peer_pid(descriptor.parse().ok()?));
    let command_line = proxy_pid.and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok());
    let mut arguments = command_line.iter().flat_map(|command_line| command_line.split('\0'));
    if let Some(address) =
        arguments.find(|&argument| argument == "--control-port").and_then(|_| arguments.next())
    {
        return JobIdParts { parts: vec![address.into()], is_unique: true };
    }
    let parts = match proxy_pid.filter(|_| read_variable("MPI_LOCALNRANKS") == read_variable("PMI_SIZE")) {
        Some(pid) => vec![pid.to_string()],
        None => read_variables(&["SLURM_JOB_ID", "MASTER_PORT"]),
    };
    JobIdParts { parts, is_unique: false }
}

/// Returns the first host of a Slurm node list, such as `gpu07` for `gpu[07-09,12],cpu1`.
pub fn parse_first_node(node_list: &str) -> String {
    let (mut node, mut remaining) = (String::new(), node_list);
    while let Some((name, (ranges, suffix))) = remaining
        .split_once('[')
        .filter(|(prefix, _)| !prefix.contains(','))
        .and_then(|(name, tail)| Some((name, tail.split_once(']')?)))
    {
        node.extend([name, ranges.split(['-', ',']).next().unwrap_or_default()]);
        remaining = suffix;
    }
    node + remaining.split(',').next().unwrap_or_default()
}

/// In an indexed job the hostname is `JOB-INDEX`. With a headless service, the hostname or `/etc/hosts` also
/// contains the pod's domain.
fn read_kubernetes_launch() -> Result<LaunchInfo> {
    let (launcher, full_hostname) = ("kubernetes", linux::get_hostname());
    let rank: usize = parse_variable("JOB_COMPLETION_INDEX", launcher)?;
    let hostname = full_hostname.split('.').next().unwrap_or_default();
    let name = hostname.strip_suffix(&format!("-{rank}"));
    let hosts = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
    let mut entries = hosts.split_whitespace().chain([full_hostname.as_str()]);
    let domain = entries.find_map(|entry| entry.strip_prefix(hostname)?.strip_prefix('.'));
    let master_host =
        read_variable("MASTER_ADDR").or(name.zip(domain).map(|(name, domain)| format!("{name}-0.{domain}")));
    let size = read_variable("WORLD_SIZE").map(|_| parse_variable("WORLD_SIZE", launcher)).transpose()?;
    let scope = find_kubernetes_namespace().or(domain.map(String::from));
    Ok(LaunchInfo {
        launcher,
        rank,
        world_size: size,
        job_id: JobIdParts {
            is_unique: name.is_some() && scope.is_some(),
            // With `hostNetwork` the hostname and the domain are the node's, and differ between the ranks.
            parts: name.map_or(Vec::new(), |name| [name.to_owned()].into_iter().chain(scope).collect()),
        },
        master_host: make_master_host(launcher, master_host),
        is_single_host: false,
        coordinator_port: None,
        worker_port: None,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn first_node_is_parsed_from_slurm_node_list() {
        for (node_list, expected) in
            [("a", "a"), ("a,b[1-2]", "a"), ("gpu[07-09,12],c", "gpu07"), ("r[1,3]n[2-4]-ib,x", "r1n2-ib")]
        {
            assert_eq!(super::parse_first_node(node_list), expected);
        }
    }
}
