//! The state machine's inputs and outputs, and the context in which it handles an event.

use std::time::Duration;

use ringleader_shared::ids::{JobName, Text};
use ringleader_shared::message::{Refusal, ToCoordinator, ToWorker};

use super::view::JobView;

/// Identifies one connection. Ids increase in connection order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

/// Identifies a job within this coordinator.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey(pub(super) u64);

/// An input to the state machine.
#[derive(Debug)]
pub enum Event {
    /// A message arrived from a worker.
    Message(SessionId, ToCoordinator),
    /// A connection closed.
    Closed(SessionId),
    /// The launcher that embeds this coordinator observed a process exit abnormally.
    Exited {
        hostname: Text,
        pid: u32,
        /// A description of the exit status.
        reason: Text,
    },
    /// The periodic timer fired. See [`TICK_INTERVAL`](super::TICK_INTERVAL).
    Tick,
    /// The coordinator is shutting down gracefully.
    Shutdown,
}

/// An action that the state machine's caller must execute.
#[derive(Debug)]
pub enum Effect {
    Send(SessionId, ToWorker),
    /// Closes a connection after flushing its pending messages.
    Close(SessionId),
    /// Replaces the job's published view. `None` removes a job whose last joiner left before it started.
    UpdateView(JobKey, Option<Box<JobView>>),
    /// Appends a message to the job's event log.
    Log(JobKey, JobName, String),
}

/// The configuration of a [`Cluster`](super::Cluster).
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// The upper 96 bits of every allocated id. It must be greater than that of any earlier coordinator.
    pub id_base: u128,
    /// The default heartbeat timeout, for jobs that do not configure one.
    pub dead_after: Option<Duration>,
    /// Whether jobs of an earlier coordinator at this address may reconnect.
    pub may_be_restart: bool,
}

/// The settings, clock and output buffers used while handling an event.
pub struct Context {
    pub settings: Settings,
    /// The coordinator's uptime, excluding the time for which it was suspended.
    pub now: Duration,
    pub issued_id_count: u128,
    pub effects: Vec<Effect>,
    pub log_messages: Vec<String>,
}

impl Context {
    pub fn send_message(&mut self, session: SessionId, message: ToWorker) {
        self.effects.push(Effect::Send(session, message));
    }

    pub fn close_session(&mut self, session: SessionId) {
        self.effects.push(Effect::Close(session));
    }

    pub fn refuse_session(&mut self, session: SessionId, refusal: Refusal) {
        self.send_message(session, ToWorker::Refused(refusal));
        self.close_session(session);
    }

    /// Logs `event` for the job that is currently being updated.
    pub fn log_event(&mut self, event: impl ToString) {
        self.log_messages.push(event.to_string());
    }

    pub fn allocate_id(&mut self) -> u128 {
        self.issued_id_count += 1;
        self.settings.id_base + self.issued_id_count
    }
}
