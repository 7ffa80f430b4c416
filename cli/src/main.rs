//! The `ringleader` command.

fn main() -> std::process::ExitCode {
    let executable = std::env::current_exe().map_or_else(|_| "ringleader".into(), Into::into);
    ringleader_cli::main(vec![executable], std::env::args_os().skip(1).collect()).into()
}
