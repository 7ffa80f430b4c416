//! Builds the command line, environment and standard streams of a rank.

use std::process::{Command, Stdio};

use super::args::Args;

/// The position of one rank process within its node and its job.
pub struct RankSlot {
    pub local_rank: usize,
    pub local_world_size: usize,
    pub is_replacement: bool,
    pub restart_count: u32,
}

pub fn build_rank_command(args: &Args, slot: RankSlot, job_environment: Vec<(&str, String)>) -> Command {
    let RankSlot { local_rank, local_world_size, is_replacement, restart_count } = slot;
    let mut command = Command::new(&args.program[0]);
    command
        .args(&args.program[1..])
        .envs(args.flags.0.iter().map(|(setting, value)| (setting.variable(), value)));
    for inherited_variable in ["RINGLEADER_RANK", "RANK", "WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"] {
        command.env_remove(inherited_variable);
    }
    command.envs(job_environment).envs([
        ("RINGLEADER_JOINER", is_replacement.to_string()),
        ("TORCHELASTIC_RESTART_COUNT", restart_count.to_string()),
        ("TORCHELASTIC_MAX_RESTARTS", args.max_restarts.to_string()),
    ]);
    // PYTHONUNBUFFERED is needed because Python block-buffers stdout when it is a pipe.
    let defaults = [("OMP_NUM_THREADS", local_world_size > 1), ("PYTHONUNBUFFERED", !args.raw_output)];
    command.envs(
        defaults
            .iter()
            .filter(|(name, applies)| *applies && std::env::var_os(name).is_none())
            .map(|(name, _)| (name, "1")),
    );
    if local_rank > 0 {
        command.stdin(Stdio::null());
    }
    if !args.raw_output {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
    }
    command
}
