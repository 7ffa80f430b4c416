//! The coordinator actor, which passes events to the state machine and executes the resulting effects.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use ringleader_shared::ids::Text;
use ringleader_shared::message::ToWorker;

use crate::mailbox::{Input, SessionCommand};
use crate::observe::StatusStore;
use crate::state::{Cluster, Effect, Event, JobKey, SessionId, TICK_INTERVAL};

const LONG_WAIT_THRESHOLD: Duration = Duration::from_secs(30);
const DIAGNOSIS_INTERVAL: Duration = Duration::from_secs(120);

pub struct Coordinator {
    cluster: Cluster,
    start_time: Instant,
    sessions: HashMap<SessionId, Recipient<SessionCommand>>,
    status_store: Arc<StatusStore>,
    /// The time at which each job was last sent a diagnosis of a long wait.
    last_diagnosis_times: HashMap<JobKey, Instant>,
    is_stopping: bool,
}

impl Coordinator {
    pub fn new(cluster: Cluster, status_store: Arc<StatusStore>) -> Self {
        Self {
            cluster,
            start_time: Instant::now(),
            sessions: HashMap::new(),
            status_store,
            last_diagnosis_times: HashMap::new(),
            is_stopping: false,
        }
    }

    fn apply_event(&mut self, event: Event) {
        match event {
            Event::Closed(session) => _ = self.sessions.remove(&session),
            Event::Shutdown => self.is_stopping = true,
            _ => {}
        }
        for effect in self.cluster.handle_event(event, self.start_time.elapsed()) {
            match effect {
                Effect::Send(session, message) => self.send_command(session, SessionCommand::Send(message)),
                Effect::Close(session) => self.send_command(session, SessionCommand::Close),
                Effect::UpdateView(key, view) => self.status_store.update_view(key, view.map(|view| *view)),
                Effect::Log(key, job, event) => {
                    tracing::info!("job {job}: {event}");
                    self.status_store.record_event(key, event);
                }
            }
        }
        if self.is_stopping && self.sessions.is_empty() {
            System::current().stop();
        }
    }

    /// Sends the diagnosis to one rank of each job with a long-blocked call, so that it is printed only once.
    fn send_long_wait_diagnoses(&mut self) {
        self.last_diagnosis_times.retain(|_, time| time.elapsed() < DIAGNOSIS_INTERVAL);
        for job in self.status_store.get_snapshots().iter().filter(|job| !job.view.has_ended) {
            let Some((rank, _)) =
                job.find_longest_wait().filter(|&(_, wait_duration)| wait_duration >= LONG_WAIT_THRESHOLD)
            else {
                continue;
            };
            if let (Entry::Vacant(entry), Some(samples)) =
                (self.last_diagnosis_times.entry(job.key), &job.samples[rank.index()])
            {
                entry.insert(Instant::now());
                let diagnosis_text = job.diagnose_job().sentence;
                tracing::info!("job {}: {diagnosis_text}", job.view.name);
                self.send_command(
                    samples.session,
                    SessionCommand::Send(ToWorker::Diagnosis(Text(diagnosis_text))),
                );
            }
        }
    }

    fn send_command(&self, session: SessionId, command: SessionCommand) {
        if let Some(session) = self.sessions.get(&session) {
            session.do_send(command);
        }
    }
}

impl Actor for Coordinator {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(TICK_INTERVAL, |actor, _| actor.apply_event(Event::Tick));
        context.run_interval(Duration::from_secs(1), |actor, _| {
            actor.status_store.remove_stale_entries();
            actor.send_long_wait_diagnoses();
        });
    }
}

impl Handler<Input> for Coordinator {
    type Result = ();

    fn handle(&mut self, input: Input, _: &mut Context<Self>) {
        match input {
            Input::SessionOpened(id, session) => _ = self.sessions.insert(id, session),
            Input::Event(event) => self.apply_event(event),
            Input::GetJobView(name, reply) => _ = reply.send(self.cluster.get_job_view(&name)),
        }
    }
}
