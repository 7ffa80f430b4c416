//! Reads the rank, world size and rank 0's address from external launchers: torchrun, Open MPI, MPICH, Slurm,
//! Kubernetes indexed jobs, and the `RING_CONFIG` file of mistral.rs.
//!
//! Launchers nest, and a process inherits the variables of all of them. The innermost one, whose variables
//! were set by the nearest ancestor, describes this process. If that is undecidable, the result is an error.

mod environment;
mod kinds;
mod launch_info;
mod ring_config;

use ringleader_core::error::{Error, Result};
use strum::VariantArray;

use environment::{Ancestry, format_variables, read_variable};
use kinds::Launcher;
#[cfg(feature = "fuzz")]
pub use kinds::parse_first_node;
pub use launch_info::LaunchInfo;

/// The settings with which `ringleader run` places a process in its job.
const PLACEMENT_VARIABLES: [&str; 5] = [
    "RINGLEADER_COORDINATOR",
    "RINGLEADER_JOB",
    "RINGLEADER_WORLD_SIZE",
    "RINGLEADER_RANK",
    "RINGLEADER_JOINER",
];

#[derive(Default)]
pub struct Detection {
    /// `None` if no launcher is present, or the innermost one is `ringleader run`.
    pub launch: Option<Result<LaunchInfo>>,
    /// The `RINGLEADER_` variables that describe an enclosing job, and must be ignored.
    pub inherited_variables: Vec<&'static str>,
}

/// A launcher whose variables are set.
struct Candidate {
    launcher: Launcher,
    launch: Option<Result<LaunchInfo>>,
    /// See [`Ancestry::get_depth`].
    depth: usize,
    /// `None` if the variables are incomplete, or the job is elastic.
    rank_and_size: Option<(usize, u32)>,
}

impl Candidate {
    fn new(launcher: Launcher, ancestry: &Ancestry) -> Self {
        let launch = launcher.read_launch();
        let rank_and_size = match &launch {
            Some(launch) => launch.as_ref().ok().and_then(|launch| Some((launch.rank, launch.world_size?))),
            None => read_variable("RINGLEADER_RANK")
                .zip(read_variable("RINGLEADER_WORLD_SIZE"))
                .and_then(|(rank, size)| rank.parse().ok().zip(size.parse().ok())),
        };
        Self {
            launcher,
            launch,
            depth: ancestry.get_depth(launcher.get_identifying_variables()),
            rank_and_size,
        }
    }

    fn is_single_process(&self) -> bool {
        matches!(self.rank_and_size, Some((_, 1)))
    }

    /// Whether the variables are set by hand, and not by a program that starts the job's processes.
    fn is_manual(&self) -> bool {
        matches!(self.launcher, Launcher::RankVariables | Launcher::RingConfig)
    }

    /// Whether this candidate's variables only repeat those of `other`.
    fn is_alias_of(&self, other: &Self) -> bool {
        match (self.launcher, other.launcher) {
            (Launcher::RankVariables, Launcher::RingleaderRun) => true,
            (Launcher::Torchrun, Launcher::RingleaderRun) => self.depth >= other.depth,
            (Launcher::RankVariables, _) => {
                !other.is_manual() && (self.depth, self.rank_and_size) == (other.depth, other.rank_and_size)
            }
            _ => false,
        }
    }

    /// Whether `outer` may be the launcher that is meant, although this candidate appears to be inside it.
    fn conflicts_with(&self, outer: &Self, ancestry: &Ancestry) -> bool {
        if outer.is_single_process() || outer.rank_and_size == self.rank_and_size {
            return false;
        }
        // A daemon applies its own and the forwarded variables at once, which hides their order.
        let is_order_unknown = outer.depth == self.depth
            && (self.launcher == Launcher::RankVariables
                || outer.launcher.get_daemon_names().contains(&ancestry.get_process_name(self.depth)));
        // A world of one runs to completion, so choosing it wrongly would never cause an error.
        let may_split_job = self.is_single_process()
            && self.launcher != Launcher::RingleaderRun
            && (self.is_manual() || outer.is_manual() || outer.launcher == Launcher::RingleaderRun);
        is_order_unknown || may_split_job
    }

    /// Whether `variable` was set outside this launcher, and places every one of its ranks identically.
    fn conflicts_with_setting(&self, variable: &str, ancestry: &Ancestry) -> bool {
        let Some(value) = read_variable(variable) else { return false };
        let starts_several_ranks = self.rank_and_size.is_some_and(|(_, size)| size > 1) && !self.is_manual();
        starts_several_ranks
            && match variable {
                "RINGLEADER_RANK" => ancestry.get_depth(&[variable]) > self.depth,
                "RINGLEADER_WORLD_SIZE" => value == "1" && ancestry.get_depth(&[variable]) >= self.depth,
                _ => false,
            }
    }
}

pub fn detect_launcher() -> Detection {
    let ancestry = Ancestry::new();
    let mut launchers: Vec<_> =
        Launcher::VARIANTS.iter().copied().filter(|launcher| launcher.is_present()).collect();
    if launchers.len() > 1 {
        // A pod encloses every other launcher.
        launchers.retain(|&launcher| launcher != Launcher::Kubernetes);
    }
    let all_candidates: Vec<_> =
        launchers.into_iter().map(|launcher| Candidate::new(launcher, &ancestry)).collect();
    let candidates: Vec<_> = all_candidates
        .iter()
        .filter(|candidate| !all_candidates.iter().any(|other| candidate.is_alias_of(other)))
        .collect();
    let Some(innermost) = candidates.iter().min_by_key(|candidate| candidate.depth) else {
        return Detection::default();
    };
    let conflict = candidates.iter().find(|outer| innermost.conflicts_with(outer, &ancestry));
    if innermost.launcher == Launcher::RingleaderRun && conflict.is_none() {
        return Detection::default();
    }

    let enclosing_run = candidates.iter().find(|candidate| candidate.launcher == Launcher::RingleaderRun);
    let (mut inherited_variables, local_variables): (Vec<_>, Vec<_>) = PLACEMENT_VARIABLES
        .into_iter()
        .partition(|variable| enclosing_run.is_some_and(|run| ancestry.get_depth(&[variable]) >= run.depth));
    let mut conflicting_variables: Vec<_> = local_variables
        .into_iter()
        .filter(|variable| innermost.conflicts_with_setting(variable, &ancestry))
        .collect();
    conflicting_variables.extend(conflict.into_iter().flat_map(|outer| outer.launcher.get_rank_variables()));
    if conflicting_variables.is_empty() {
        return Detection { launch: innermost.launch.clone(), inherited_variables };
    }
    let error = Error::Setting(format!(
        "the variables `{}` and `{}` describe different jobs, and it cannot be told which applies to this process; unset those that do not",
        format_variables(innermost.launcher.get_rank_variables()),
        format_variables(&conflicting_variables),
    ));
    // The world size must not come from a variable either, or it would override the error.
    if conflicting_variables.iter().any(|variable| variable.starts_with("RINGLEADER_")) {
        inherited_variables.push("RINGLEADER_WORLD_SIZE");
    }
    Detection { launch: Some(Err(error)), inherited_variables }
}
