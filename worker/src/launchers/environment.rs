//! Reads this process's environment variables, and finds the ancestor process that set each of them.

use std::cell::LazyCell;
use std::str::FromStr;

use ringleader_core::error::{Error, Result};

const MAX_ANCESTORS: usize = 64;

pub fn read_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

pub fn is_any_set(names: &[&str]) -> bool {
    names.iter().any(|name| read_variable(name).is_some())
}

/// Returns the values of those `names` that are set.
pub fn read_variables(names: &[&str]) -> Vec<String> {
    names.iter().filter_map(|name| read_variable(name)).collect()
}

pub fn parse_variable<T: FromStr>(name: &str, launcher: &str) -> Result<T> {
    let reason = read_variable(name)
        .map_or("is not set".into(), |text| format!("is {text:?}, expected a non-negative integer"));
    read_variable(name)
        .and_then(|text| text.parse().ok())
        .ok_or(Error::Setting(format!("{launcher}'s variables are incomplete: {name} {reason}")))
}

/// Formats those `names` that are set, such as `RANK=0 WORLD_SIZE=1`.
pub fn format_variables(names: &[&str]) -> String {
    let assignments = names.iter().filter_map(|name| Some(format!("{name}={}", read_variable(name)?)));
    assignments.collect::<Vec<_>>().join(" ")
}

struct Process {
    name: String,
    /// The environment with which it was started. It is empty if it cannot be read, as for another user's.
    environment: Vec<u8>,
}

/// This process, its parent, and so on. They are read on first use.
pub struct Ancestry(LazyCell<Vec<Process>>);

impl Ancestry {
    pub fn new() -> Self {
        Self(LazyCell::new(|| {
            let pids = std::iter::successors(Some("self".to_owned()), |pid| read_parent_pid(pid));
            let read_process = |pid| Process {
                name: std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default(),
                environment: std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default(),
            };
            pids.take(MAX_ANCESTORS).map(read_process).collect()
        }))
    }

    /// Returns the number of generations that have inherited the current values of `names`: 0 if this process
    /// set one of them, 1 if its parent did, and so on.
    pub fn get_depth(&self, names: &[&str]) -> usize {
        let format_entry = |name| Some([name, "=", &std::env::var(name).ok()?].concat().into_bytes());
        let entries: Vec<_> = names.iter().copied().filter_map(format_entry).collect();
        let has_entries = |process: &&Process| {
            entries
                .iter()
                .all(|entry| process.environment.split(|&byte| byte == 0).any(|other| other == entry))
        };
        self.0.iter().take_while(has_entries).count()
    }

    /// Returns the name of the process that set the variables of this `depth`.
    pub fn get_process_name(&self, depth: usize) -> &str {
        self.0.get(depth).map_or("", |process| process.name.trim())
    }
}

fn read_parent_pid(pid: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let parent_pid = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
    (parent_pid != "0").then(|| parent_pid.to_owned())
}
