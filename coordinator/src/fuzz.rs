//! A fuzzing entry point that passes arbitrary worker messages through the state machine, then renders the
//! status report and the metrics.

use std::time::Duration;

use ringleader_shared::ids::MemberId;
use ringleader_shared::message::{ToCoordinator, ToWorker};

use crate::observe::StatusStore;
use crate::state::{Cluster, Effect, Event, SessionId, Settings};

/// `(may_be_restart, steps)`. Each step is a session number and a message, or `None` to close the session.
/// Session `n` belongs to member `n`.
pub type Script = (bool, Vec<(u8, Option<ToCoordinator>)>);

/// Runs the script and returns the messages sent to each session.
pub fn run_script((may_be_restart, steps): Script) -> Vec<(SessionId, ToWorker)> {
    let mut cluster = Cluster::new(Settings { id_base: 0, dead_after: None, may_be_restart });
    let (status_store, mut now, mut sent_messages) = (StatusStore::default(), Duration::ZERO, Vec::new());
    let mut apply_event = |event| {
        now += Duration::from_millis(100);
        for effect in cluster.handle_event(event, now) {
            match effect {
                Effect::Send(session, message) => sent_messages.push((session, message)),
                Effect::UpdateView(key, view) => status_store.update_view(key, view.map(|view| *view)),
                Effect::Log(key, _, event) => status_store.record_event(key, event),
                Effect::Close(_) => {}
            }
        }
    };
    for (session_number, message) in steps {
        let session = SessionId(session_number.into());
        if let Some(ToCoordinator::Heartbeat(heartbeat)) = &message {
            status_store.record_heartbeat(
                MemberId(session.0),
                session,
                heartbeat.metrics.clone(),
                heartbeat.groups.clone(),
            );
        }
        apply_event(message.map_or(Event::Closed(session), |message| Event::Message(session, message)));
        apply_event(Event::Tick);
        _ = (status_store.make_report(), status_store.render_metrics());
    }
    (0..50).for_each(|_| apply_event(Event::Tick));
    sent_messages
}
