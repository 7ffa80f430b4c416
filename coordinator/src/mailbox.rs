//! The messages between the coordinator actor and the session actors.

use std::sync::mpsc;

use actix::{Message, Recipient};
use ringleader_shared::ids::JobName;
use ringleader_shared::message::ToWorker;

use crate::state::{Event, JobView, SessionId};

/// A message to the coordinator actor.
pub enum Input {
    SessionOpened(SessionId, Recipient<SessionCommand>),
    Event(Event),
    GetJobView(JobName, mpsc::Sender<Option<JobView>>),
}

impl Message for Input {
    type Result = ();
}

/// A command from the coordinator actor to a session actor.
pub enum SessionCommand {
    Send(ToWorker),
    Close,
}

impl Message for SessionCommand {
    type Result = ();
}
