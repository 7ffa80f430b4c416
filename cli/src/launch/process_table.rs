//! Reads this process's descendants and their signal state from `/proc`.

use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::Range;

use crate::signals::SignalMask;

const SHELL_NAMES: [&str; 11] =
    ["sh", "ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"];

/// A snapshot of a live process and its descendants.
#[derive(Default)]
pub struct ProcessInfo {
    pub pid: u32,
    pub process_group: i32,
    pub is_suspended: bool,
    pub is_shell: bool,
    /// The signals that have a handler, or that are blocked, as for `sigwait`.
    pub handled_signals: SignalMask,
    pub ignored_signals: SignalMask,
    pub children: Vec<ProcessInfo>,
}

impl ProcessInfo {
    pub fn handles_signal(&self, signal: i32) -> bool {
        self.handled_signals.contains_signal(signal)
    }

    /// Bash with an EXIT trap catches every fatal signal, runs the trap and exits. No script traps SIGVTALRM.
    pub fn has_exit_trap(&self) -> bool {
        self.is_shell && self.handles_signal(libc::SIGVTALRM)
    }

    /// A script's shell starts `command &` with SIGINT and SIGQUIT ignored. Bash always ignores SIGQUIT.
    pub fn is_background_command(&self) -> bool {
        self.ignored_signals.contains_signal(libc::SIGQUIT)
            && (!self.is_shell || self.ignored_signals.contains_signal(libc::SIGINT))
    }

    /// Returns this process and all of its descendants.
    pub fn list_tree(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.children.iter().flat_map(Self::list_tree)).collect()
    }
}

/// Returns false if `/proc` is not mounted, or shows another PID namespace.
pub fn is_available() -> bool {
    std::fs::read_link("/proc/self").is_ok_and(|path| path == std::process::id().to_string())
}

/// Returns the trees of this process's live children. A process that exits during the scan is omitted.
pub fn read_child_trees() -> Vec<ProcessInfo> {
    if !is_available() {
        return Vec::new();
    }
    let mut processes_by_parent = HashMap::<u32, Vec<ProcessInfo>>::new();
    let pids = std::fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for (parent_pid, process) in pids.filter_map(read_process) {
        processes_by_parent.entry(parent_pid).or_default().push(process);
    }
    take_child_trees(std::process::id(), &mut processes_by_parent)
}

fn take_child_trees(pid: u32, processes_by_parent: &mut HashMap<u32, Vec<ProcessInfo>>) -> Vec<ProcessInfo> {
    let mut children = processes_by_parent.remove(&pid).unwrap_or_default();
    for child in &mut children {
        // The process name would not do: for a script, it is the script's name.
        child.is_shell = std::fs::read_link(format!("/proc/{}/exe", child.pid))
            .is_ok_and(|path| SHELL_NAMES.iter().any(|name| path.ends_with(name)));
        child.children = take_child_trees(child.pid, processes_by_parent);
    }
    children
}

/// Returns the parent's PID and the state of process `pid`, or `None` if it has exited.
pub fn read_process(pid: u32) -> Option<(u32, ProcessInfo)> {
    let fields = read_stat_fields(pid)?;
    let parse_field = |number| parse_stat_field(&fields, number);
    let (state, thread_count) = (fields.first()?, parse_field(20)?);
    let process = ProcessInfo {
        pid,
        process_group: parse_field(5)? as i32,
        is_suspended: state == "T",
        handled_signals: SignalMask(parse_field(32)? | parse_field(34)?),
        ignored_signals: SignalMask(parse_field(33)?),
        ..ProcessInfo::default()
    };
    (state != "Z" || thread_count > 1).then_some((parse_field(4)? as u32, process))
}

/// Returns the fields of proc_pid_stat(5) after the process name, which may contain any character.
fn read_stat_fields(pid: u32) -> Option<Vec<String>> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    Some(String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().map(String::from).collect())
}

/// `number` is the field's number in proc_pid_stat(5).
fn parse_stat_field(fields: &[String], number: usize) -> Option<u64> {
    fields.get(number - 3)?.parse().ok()
}

/// Returns the addresses of this process's command line.
pub fn read_argument_range() -> Option<Range<usize>> {
    let fields = is_available().then(|| read_stat_fields(std::process::id()))??;
    Some(parse_stat_field(&fields, 48)? as usize..parse_stat_field(&fields, 49)? as usize)
}

/// Returns `arguments` in the format of `/proc/PID/cmdline`.
pub fn encode_command_line(arguments: &[OsString]) -> Vec<u8> {
    arguments.iter().flat_map(|argument| [argument.as_encoded_bytes(), b"\0"].concat()).collect()
}

/// Whether the command line of process `pid` ends with `arguments`. A script's starts with its interpreter.
pub fn has_arguments(pid: u32, arguments: &[OsString]) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline"))
        .is_ok_and(|line| line.ends_with(&encode_command_line(arguments)))
}

/// Returns the signals that were sent to process `pid` and are still pending.
pub fn read_pending_signals(pid: u32) -> Option<SignalMask> {
    is_available().then_some(())?;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?;
    u64::from_str_radix(mask.trim(), 16).ok().map(SignalMask)
}
