//! Runs a function of the test binary in a child process, so that a test and the code of its ranks can
//! be in the same source file.

use std::process::Command;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The entry point of a rank process. A non-capturing closure coerces to this type.
pub type RankProgram = fn() -> anyhow::Result<()>;

const RUN_RANK_FLAG: &str = "--run-rank";

/// Returns the base for function offsets, which are equal in all processes of one binary despite ASLR.
fn get_base_address() -> usize {
    (run_rank_if_requested as fn()) as usize
}

/// Returns a command that runs `program`, which reads `rank_arguments` with [`get_rank_arguments`].
pub fn make_rank_command(program: RankProgram, rank_arguments: impl Serialize) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        RUN_RANK_FLAG,
        &(program as usize).wrapping_sub(get_base_address()).to_string(),
        &serde_json::to_string(&rank_arguments).unwrap(),
    ]);
    command
}

/// In a rank process, deserializes the `rank_arguments` that were passed to [`make_rank_command`].
pub fn get_rank_arguments<T: DeserializeOwned>() -> T {
    serde_json::from_str(&std::env::args().nth(3).unwrap()).unwrap()
}

/// If this process was spawned by [`make_rank_command`], runs its program and exits. Call it first in `main`.
pub fn run_rank_if_requested() {
    let mut command_line = std::env::args().skip(1);
    if command_line.next().as_deref() == Some(RUN_RANK_FLAG) {
        let address = get_base_address().wrapping_add(command_line.next().unwrap().parse().unwrap());
        // SAFETY: `make_rank_command` computed the offset from a `RankProgram` in the same binary.
        let result = unsafe { std::mem::transmute::<usize, RankProgram>(address) }();
        if let Err(error) = &result {
            eprintln!("error: {error:#}");
        }
        std::process::exit(result.is_err().into());
    }
}
