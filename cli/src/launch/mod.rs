//! `ringleader run`: starts the ranks of a program on this node, with an embedded coordinator.

mod args;
mod forwarder;
mod nodes;
mod policy;
mod process_table;
mod process_tree;
mod rank_command;
mod root_cause;
mod sentinel;
mod signal_history;
mod signal_relay;
mod signal_targets;
mod supervisor;

use anyhow::{Result, bail};

pub use self::args::{Args, RankCount};

pub fn main(args: Args) -> Result<u8> {
    drop(args.flags.build_config()?);
    let reserved_settings =
        &["coordinator", "world_size", "rank", "joiner"][usize::from(args.nodes.is_some())..];
    if let Some((setting, _)) =
        args.flags.0.iter().find(|(setting, _)| reserved_settings.contains(&setting.name))
    {
        bail!(
            "--{} cannot be combined with -n, because the launcher sets it",
            setting.name.replace('_', "-")
        );
    }
    process_tree::fork_supervisor(|process_tree| supervisor::supervise_job(&args, process_tree))
}
