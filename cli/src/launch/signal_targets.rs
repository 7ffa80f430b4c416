//! Selects the processes to which the launcher sends a signal. Pure functions of a process table.
//!
//! A rank may be a tree: wrappers, the program, and the program's subprocesses. Signalling only the root
//! misses a program whose wrapper does not forward signals. Signalling all of them reaches the program twice
//! if its wrapper does, and kills subprocesses that it needs in order to save, such as data loaders or a `tee`.
//! So a signal goes to the outermost process that handles it, which is responsible for its descendants.
//! Shells are the exception, because a trap does not run until the foreground command has exited.

use super::process_table::ProcessInfo;

/// The processes that receive a termination signal.
#[derive(Default)]
pub struct TerminationTargets<'a> {
    pub pids: Vec<u32>,
    /// The background commands to which a shell's trap may forward the signal. Their trees are not in `pids`.
    pub background_commands: Vec<&'a ProcessInfo>,
}

impl<'a> TerminationTargets<'a> {
    /// Adds the processes in the tree of `root` that receive `signal`.
    pub fn add_tree(&mut self, root: &'a ProcessInfo, signal: i32) {
        self.pids.push(root.pid);
        let is_handler = root.handles_signal(signal);
        if is_handler && !root.is_shell {
            return;
        }
        let has_handler =
            |tree: &ProcessInfo| tree.list_tree().iter().any(|process| process.handles_signal(signal));
        let has_handling_child = root.children.iter().any(has_handler);
        for child in root.children.iter().filter(|child| !has_handling_child || has_handler(child)) {
            if !is_handler || !child.is_background_command() {
                self.add_tree(child, signal);
            } else if has_handling_child {
                self.background_commands.push(child);
            }
        }
    }
}

/// Returns the PIDs in the tree of `root` that receive `signal`, which does not request termination. A
/// wrapper without a handler is skipped, because the signal would kill it. So is one with an EXIT trap, unless
/// no other process handles the signal.
pub fn select_notification_targets(root: &ProcessInfo, signal: i32) -> Vec<u32> {
    let survives_signal = |process: &ProcessInfo| process.handles_signal(signal) && !process.has_exit_trap();
    if root.list_tree().into_iter().any(survives_signal) {
        select_handlers(root, &survives_signal)
    } else {
        select_handlers(root, &|process| process.handles_signal(signal))
    }
}

/// Returns the outermost processes that satisfy `is_handler`, or `root` if none does.
fn select_handlers(root: &ProcessInfo, is_handler: &dyn Fn(&ProcessInfo) -> bool) -> Vec<u32> {
    let mut targets: Vec<_> = root
        .children
        .iter()
        .filter(|child| !is_handler(root) || (root.is_shell && !child.is_background_command()))
        .filter(|child| child.list_tree().into_iter().any(is_handler))
        .flat_map(|child| select_handlers(child, is_handler))
        .collect();
    if is_handler(root) || targets.is_empty() {
        targets.insert(0, root.pid);
    }
    targets
}

#[cfg(test)]
mod tests {
    use libc::{SIGINT, SIGQUIT, SIGTERM, SIGUSR1};

    use super::*;
    use crate::signals::SignalMask;

    fn make_process(pid: u32, traits: &str, children: Vec<ProcessInfo>) -> ProcessInfo {
        let make_mask = |name, signals: [i32; 2]| {
            SignalMask(signals.iter().map(|signal| u64::from(traits.contains(name)) << (signal - 1)).sum())
        };
        ProcessInfo {
            pid,
            is_shell: traits.contains("shell"),
            handled_signals: make_mask("handler", [SIGTERM, SIGUSR1]),
            ignored_signals: make_mask("background", [SIGINT, SIGQUIT]),
            children,
            ..ProcessInfo::default()
        }
    }

    fn select_termination_targets(root: &ProcessInfo, signal: i32) -> Vec<u32> {
        let mut targets = TerminationTargets::default();
        targets.add_tree(root, signal);
        targets
            .pids
            .into_iter()
            .chain(targets.background_commands.iter().map(|command| command.pid))
            .collect()
    }

    #[test]
    fn targets_depend_on_handlers_of_parent_and_children() {
        // The parent has PID 1, and its children have PIDs from 2.
        for (parent, children, termination_targets, notification_targets) in [
            ("", &[][..], &[1][..], &[1][..]),
            ("handler", &["", "handler"], &[1], &[1]),
            ("", &["handler"], &[1, 2], &[2]),
            ("shell", &["", "background"], &[1, 2, 3], &[1]),
            ("shell", &["handler", ""], &[1, 2], &[2]),
            ("shell", &["background handler"], &[1, 2], &[2]),
            ("shell handler", &["handler"], &[1, 2], &[1, 2]),
            ("shell handler", &["", "background"], &[1, 2], &[1]),
            ("shell handler", &["background handler"], &[1, 2], &[1]),
        ] {
            let processes = (2..).zip(children).map(|(pid, traits)| make_process(pid, traits, vec![]));
            let root = make_process(1, parent, processes.collect());
            assert_eq!(
                select_termination_targets(&root, SIGTERM),
                termination_targets,
                "{parent} {children:?}"
            );
            assert_eq!(
                select_notification_targets(&root, SIGUSR1),
                notification_targets,
                "{parent} {children:?}"
            );
        }
    }

    #[test]
    fn nested_wrappers_are_traversed() {
        let program = make_process(3, "handler", vec![make_process(4, "", vec![])]);
        let root = make_process(1, "shell", vec![make_process(2, "", vec![program])]);
        assert_eq!(select_termination_targets(&root, SIGTERM), [1, 2, 3]);
        assert_eq!(select_notification_targets(&root, SIGUSR1), [3]);
    }
}
