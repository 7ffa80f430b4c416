//! The coordinator's decisions, as a pure state machine: `(event, now) → effects`.
//!
//! A [`Cluster`] holds jobs. Each job has pending joins (workers waiting to be admitted) and, once it has
//! started, the membership of its current epoch.

mod calls;
mod context;
mod gpus;
mod group_events;
mod job;
mod membership;
mod pending_joins;
mod placement;
mod reconfiguration;
mod unnamed_launches;
mod view;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use ringleader_shared::ids::{JobId, JobName, Text};
use ringleader_shared::limits::{COORDINATOR_IDLE_TIMEOUT, MAX_JOBS, MAX_NAME_BYTES};
use ringleader_shared::message::{JoinHistory, JoinRequest, Refusal, ToCoordinator, ToWorker};
use ringleader_shared::timer::ActiveTimer;

use context::Context;
pub use context::{Effect, Event, JobKey, SessionId, Settings};
use job::Job;
pub use view::{History as JobHistory, JobView, RankView};

/// The interval at which the caller must deliver [`Event::Tick`].
pub const TICK_INTERVAL: Duration = Duration::from_millis(50);

/// The maximum clock advance between two events. A longer gap means that the coordinator itself was
/// suspended, which must not count towards the workers' timeouts.
const MAX_CLOCK_STEP: Duration = Duration::from_millis(200);

/// The number of ended job ids that are retained, so that a late reconnect cannot restore an ended job.
const MAX_ENDED_JOBS: usize = 1024;

/// The state of all jobs at one coordinator.
pub struct Cluster {
    context: Context,
    last_event_time: Duration,
    uptime: ActiveTimer,
    /// At most `MAX_JOBS`. A job is removed when it ends or its last joiner leaves.
    jobs: BTreeMap<JobKey, Job>,
    created_job_count: u64,
    /// Each session's job, and the time at which the session was last sent a keepalive. There is one
    /// entry per open connection, so the descriptor limit bounds this table and the jobs' pending joins.
    sessions: HashMap<SessionId, (JobKey, Duration)>,
    ended_job_ids: VecDeque<JobId>,
    last_ended_view: Option<JobView>,
}

impl Cluster {
    /// Creates a cluster with no jobs.
    pub fn new(settings: Settings) -> Self {
        Self {
            context: Context {
                settings,
                now: Duration::ZERO,
                issued_id_count: 0,
                effects: Vec::new(),
                log_messages: Vec::new(),
            },
            last_event_time: Duration::ZERO,
            uptime: ActiveTimer::from_max_step(MAX_CLOCK_STEP),
            jobs: BTreeMap::new(),
            created_job_count: 0,
            sessions: HashMap::new(),
            ended_job_ids: VecDeque::new(),
            last_ended_view: None,
        }
    }

    /// Applies `event`, which occurred `now` after the coordinator's start, and returns its effects.
    pub fn handle_event(&mut self, event: Event, now: Duration) -> Vec<Effect> {
        self.context.now = self.uptime.advance_by(now.saturating_sub(self.last_event_time));
        self.last_event_time = now;
        match event {
            Event::Message(session, ToCoordinator::Join(join)) => self.handle_join(session, *join),
            Event::Message(session, message) => {
                if let Some(&mut (key, ref mut last_keepalive_time)) = self.sessions.get_mut(&session) {
                    // Send keepalives only in reply to heartbeats, so none queue up for a suspended worker.
                    if matches!(message, ToCoordinator::Heartbeat(_))
                        && self.context.now - *last_keepalive_time >= COORDINATOR_IDLE_TIMEOUT / 3
                    {
                        *last_keepalive_time = self.context.now;
                        self.context.send_message(session, ToWorker::KeepAlive);
                    }
                    self.update_job(key, |job, cx| job.handle_message(session, message, cx));
                }
            }
            Event::Closed(session) => {
                if let Some((key, _)) = self.sessions.remove(&session) {
                    self.update_job(key, |job, cx| job.handle_session_close(session, cx));
                }
            }
            Event::Exited { hostname, pid, reason } => {
                self.update_all_jobs(|job, cx| job.handle_process_exit(&hostname, pid, &reason, cx))
            }
            Event::Tick => self.update_all_jobs(Job::handle_tick),
            Event::Shutdown => {
                for (session, _) in self.sessions.drain() {
                    self.context.send_message(session, ToWorker::Shutdown);
                    self.context.close_session(session);
                }
            }
        }
        std::mem::take(&mut self.context.effects)
    }

    /// Returns the latest started job called `name`, if it is running or is the most recently ended job.
    pub fn get_job_view(&self, name: &JobName) -> Option<JobView> {
        let running = self.jobs.values().rev().find(|job| job.name == *name && job.get_id().is_some());
        running
            .map(|job| job.make_view(self.context.now))
            .or_else(|| self.last_ended_view.clone().filter(|view| view.name == *name))
    }

    fn handle_join(&mut self, session: SessionId, join: JoinRequest) {
        match self.find_or_create_job(session, &join) {
            Ok(key) => {
                self.sessions.insert(session, (key, self.context.now));
                self.update_job(key, |job, cx| job.handle_join(session, join, cx));
            }
            Err(refusal) => self.context.refuse_session(session, refusal),
        }
    }

    fn find_or_create_job(&mut self, session: SessionId, join: &JoinRequest) -> Result<JobKey, Refusal> {
        if self.sessions.contains_key(&session)
            || !join.world_size.is_valid()
            || join.job.as_str().len() > MAX_NAME_BYTES
        {
            return Err(Refusal::Invalid(Text(
                "the join request is malformed: it is a duplicate, or has an invalid world size or job name"
                    .into(),
            )));
        }
        join.member.check_limits().map_err(Refusal::Invalid)?;
        if let JoinHistory::Member(rank_plan) = &join.history {
            rank_plan
                .members
                .iter()
                .try_for_each(|(_, member)| member.check_limits())
                .map_err(Refusal::Invalid)?;
        }
        let find_job = |predicate: &dyn Fn(&Job) -> bool| {
            self.jobs.iter().find(|(_, job)| predicate(job)).map(|(&key, _)| key)
        };
        let named_job = find_job(&|job| job.matches_name(&join.job));
        let existing_job = match &join.history {
            JoinHistory::Member(rank_plan) if self.ended_job_ids.contains(&rank_plan.layout.job) => {
                return Err(Refusal::Evicted);
            }
            JoinHistory::Member(rank_plan) => find_job(&|job| job.get_id() == Some(rank_plan.layout.job))
                .or(named_job.filter(|key| self.jobs[key].has_only_joiners_for(rank_plan, join.world_size))),
            _ => find_job(&|job| job.has_member(join.member.id)).or(named_job),
        };
        if existing_job.is_none() && self.jobs.len() >= MAX_JOBS {
            return Err(Refusal::Invalid(Text(format!(
                "its coordinator already serves {MAX_JOBS} jobs; start another coordinator"
            ))));
        }
        Ok(existing_job.unwrap_or_else(|| {
            self.created_job_count += 1;
            self.jobs.insert(
                JobKey(self.created_job_count),
                Job::new(join.job.clone(), join.world_size, named_job.is_none(), self.context.now),
            );
            JobKey(self.created_job_count)
        }))
    }

    fn update_all_jobs(&mut self, callback: impl Fn(&mut Job, &mut Context)) {
        for key in self.jobs.keys().copied().collect::<Vec<_>>() {
            self.update_job(key, &callback);
        }
    }

    fn update_job(&mut self, key: JobKey, callback: impl FnOnce(&mut Job, &mut Context)) {
        let Some(job) = self.jobs.get_mut(&key) else { return };
        callback(job, &mut self.context);
        let Context { effects, log_messages, now, .. } = &mut self.context;
        effects.extend(log_messages.drain(..).map(|event| Effect::Log(key, job.name.clone(), event)));
        let Some(ended) = job.take_ended() else {
            effects.extend(job.take_new_view().map(|view| Effect::UpdateView(key, Some(Box::new(view)))));
            if job.is_empty() {
                effects.push(Effect::UpdateView(key, None));
                self.jobs.remove(&key);
            }
            return;
        };
        ended.id.into_iter().for_each(|id| self.ended_job_ids.push_front(id));
        self.ended_job_ids.truncate(MAX_ENDED_JOBS);
        effects
            .push(Effect::UpdateView(key, Some(Box::new(self.last_ended_view.insert(ended.view).clone()))));
        // The remaining joiners become the next run of the job.
        if let Some(next_run) =
            self.jobs.remove(&key).filter(|job| !job.is_empty()).map(|job| job.into_next_run(*now))
        {
            self.created_job_count += 1;
            self.sessions.extend(
                next_run
                    .iter_joiner_sessions()
                    .map(|session| (session, (JobKey(self.created_job_count), *now))),
            );
            self.jobs.insert(JobKey(self.created_job_count), next_run);
        }
    }
}

#[cfg(test)]
mod tests;
