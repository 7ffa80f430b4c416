//! Joining, and steps that commit atomically on all surviving ranks. [`StepMachine`] makes every decision;
//! this module performs its actions.

use std::sync::Arc;

use ringleader_control::EPOCH_ENDED_REASON;
use ringleader_control::step::{Action, Event, PendingRecovery, RankState, StepMachine, StepOperation};
use ringleader_core::call::Call;
use ringleader_core::control_plane::ControlPlane;
use ringleader_core::error::{Error, Result, warn_user};
use ringleader_engine::group::{CallDefaults, Group};
use ringleader_shared::call::{Op, Operation};
use ringleader_shared::failure::Failure;
use ringleader_shared::ids::GroupId;

use super::Communicator;
use super::plug_in::PlugIn;
use super::state::State;
use crate::worker::{MembershipGuard, Worker};

impl Communicator {
    /// Enters the first epoch of the worker in `membership_guard`.
    pub(crate) fn join_job(
        membership_guard: Arc<MembershipGuard>,
        plug_in: Option<Arc<PlugIn>>,
    ) -> Result<Self> {
        let worker = membership_guard.0.clone();
        crate::exit::register_worker(&worker);
        let (timeout, values) = (worker.options.timeout, &worker.options.values);
        let (algorithm, reproducible) =
            (values.algorithm.unwrap_or_default(), values.reproducible.unwrap_or(false));
        let mut driver = Driver {
            machine: StepMachine::new(StepOperation::Join, None, PendingRecovery::default()),
            defaults: CallDefaults { algorithm, reproducible, ..CallDefaults::from_timeout(timeout) },
            worker,
            membership_guard: Some(membership_guard),
            plug_in,
            opened_world: None,
        };
        let (mut comm, mut event) = (None, Event::Completed);
        loop {
            event = make_event(match driver.handle_event(event, None) {
                Action::Return(result) => return result.map(|()| comm.expect("a join adopts a world group")),
                Action::AdoptWorld { cause } => driver.adopt_world(cause).map(|world| comm = Some(world)),
                action => driver.perform_action(action),
            });
        }
    }

    /// Retries `body` until the step is committed, and returns its result for the caller to apply.
    /// The step therefore takes effect either on all surviving ranks or on none.
    ///
    /// `body` has read-only access to `state`. If a rank is lost during the step, `body` runs again in the
    /// next epoch, where the rank and the world size may differ. Its error is returned if the epoch has not
    /// failed, or if eight retries in a row have followed no loss of a rank.
    ///
    /// ```
    /// # ringleader::threads(2, |mut comm| {
    /// let mut state = (0u32, vec![0.0f32; 8]); // (step number, weights)
    /// while state.0 < 10 {
    ///     let gradient = comm.step(&mut state, |comm, (step, weights)| {
    ///         let mut gradient: Vec<f32> = weights.iter().map(|weight| weight - *step as f32).collect();
    ///         comm.all_reduce(&mut gradient, ringleader::Op::Mean).map(|()| gradient)
    ///     })?;
    ///     state.1.iter_mut().zip(gradient).for_each(|(weight, derivative)| *weight -= 0.1 * derivative);
    ///     state.0 += 1;
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn step<S: State, T, E: From<Error>>(
        &mut self,
        state: &mut S,
        body: impl FnMut(&Communicator, &S) -> Result<T, E>,
    ) -> Result<T, E> {
        Ok(self.run_machine(StepOperation::Step, state, body)?.expect("a committed step has run its body"))
    }

    /// Commits a step on all ranks. It waits for this rank's asynchronous calls and then acts as a barrier,
    /// without a round trip to the coordinator.
    ///
    /// In an elastic job all surviving ranks get the same result, even if a rank dies during the commit.
    /// Apply the step on `Ok` and discard it on `Err`. In both cases, call [`recover`](Self::recover) next.
    pub fn commit(&mut self) -> Result<()> {
        self.run_machine(StepOperation::Commit, &mut (), |_, _| Ok(())).map(drop)
    }

    /// Prepares the job for the next step. It returns immediately, except in these cases:
    ///
    /// - A call has failed, or the last commit found pending joiners. It enters the next epoch, and blocks
    ///   while the job is below its minimum size. Groups of the previous epoch must be recreated.
    /// - This rank has been evicted. It rejoins the job.
    /// - The epoch has joiners, or no step has been committed. One member's `state` is broadcast to the
    ///   ranks that need it. The transfer is retried if it is interrupted.
    ///
    /// All ranks must call it between the same two steps. In a fixed-size job it returns a failure instead.
    pub fn recover(&mut self, state: &mut impl State) -> Result<()> {
        self.run_machine(StepOperation::Recover, state, |_, _| Ok(())).map(drop)
    }

    /// Performs the actions of a machine for `step_operation`, and returns the last result of `body`, if it has run.
    fn run_machine<S: State, T, E: From<Error>>(
        &mut self,
        step_operation: StepOperation,
        state: &mut S,
        mut body: impl FnMut(&Communicator, &S) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        self.check_is_world(Operation::Commit)?;
        let mut driver = Driver {
            machine: StepMachine::new(
                step_operation,
                Some(self.get_context().plan.clone()),
                self.pending_recovery,
            ),
            worker: self.worker.clone(),
            membership_guard: self.membership_guard.clone(),
            defaults: self.defaults,
            plug_in: self.plug_in.clone(),
            opened_world: None,
        };
        let (mut body_result, mut event) = (None, Event::Completed);
        loop {
            let action = driver.handle_event(event, self.find_epoch_error());
            self.pending_recovery = driver.machine.pending_recovery;
            event = match action {
                Action::Return(Err(error)) => return Err(error.into()),
                Action::Return(Ok(())) | Action::ReturnBodyError => return body_result.transpose(),
                Action::RunBody => {
                    drop(body_result.take());
                    if body_result.insert(body(self, state)).is_ok() {
                        Event::Completed
                    } else {
                        Event::BodyFailed
                    }
                }
                Action::RunCommitBarrier { has_pending_joins } => self.run_commit_barrier(has_pending_joins),
                Action::ShareState { source, should_load } => {
                    make_event(self.share_state(state, source, should_load))
                }
                Action::AdoptWorld { cause } => {
                    make_event(driver.adopt_world(cause).map(|world| *self = world))
                }
                action => make_event(driver.perform_action(action)),
            };
        }
    }

    fn run_commit_barrier(&self, has_pending_joins: bool) -> Event {
        let mut flags = [has_pending_joins];
        let mut call = Call::all_reduce(&mut flags, Op::Or);
        call.operation = Operation::Commit;
        self.run(call)
            .map_or_else(Event::Failed, |()| Event::CommitBarrierCompleted { has_pending_joins: flags[0] })
    }

    fn share_state(&self, state: &mut impl State, source: usize, should_load: bool) -> Result<()> {
        let mut broadcast_state = || {
            let mut bytes = if self.rank() == source { state.save()? } else { Vec::new() };
            self.broadcast_uneven(&mut bytes, source)?;
            if should_load { state.load(bytes) } else { Ok(()) }
        };
        broadcast_state().map_err(|error| self.group.fail_call(Operation::Broadcast, error))
    }

    /// Returns the termination error of any of this rank's groups, which prevents the epoch from continuing.
    fn find_epoch_error(&self) -> Option<Error> {
        let get_error = |group: &Arc<Group>| group.context.state.get_termination_error().cloned();
        get_error(&self.group).or_else(|| self.worker.get_open_groups().iter().find_map(get_error))
    }

    fn check_is_world(&self, operation: Operation) -> Result<()> {
        self.get_worker().check_process()?;
        let format_reason =
            || format!("steps and epochs require the `world` communicator, got group {:?}", self.name());
        if self.get_context().is_world() {
            Ok(())
        } else {
            Err(self.group.reject_call(operation, format_reason()))
        }
    }
}

fn make_event(result: Result<()>) -> Event {
    result.map_or_else(Event::Failed, |()| Event::Completed)
}

/// A machine, and the worker on which its actions are performed.
struct Driver {
    machine: StepMachine,
    defaults: CallDefaults,
    plug_in: Option<Arc<PlugIn>>,
    /// The group between [`Action::OpenWorld`] and [`Action::AdoptWorld`].
    opened_world: Option<Arc<Group>>,
    worker: Arc<Worker>,
    membership_guard: Option<Arc<MembershipGuard>>,
}

impl Driver {
    fn handle_event(&mut self, event: Event, epoch_error: Option<Error>) -> Action {
        let membership = &mut *self.worker.control.state.lock_membership();
        let can_change_epoch = self.membership_guard.is_some();
        self.machine.handle_event(event, &mut RankState { membership, epoch_error, can_change_epoch })
    }

    /// Performs an action that needs no communicator.
    fn perform_action(&mut self, action: Action) -> Result<()> {
        let worker = &self.worker;
        match action {
            Action::StartWorker { is_rejoin } => {
                // The job has continued without this rank, so its undelivered data is not needed.
                _ = worker.leave_job();
                let mut options = worker.options.clone();
                options.values.joiner = is_rejoin.then_some(true).or(options.values.joiner);
                self.worker = self.membership_guard.insert(Worker::start_worker(options, None)?).0.clone();
                crate::exit::register_worker(&self.worker);
            }
            Action::FailEpoch(message) => {
                self.acknowledge_failures();
                worker.control.broadcast_message(message);
            }
            Action::AwaitEpoch { ready_message, wait } => {
                ready_message.into_iter().for_each(|message| worker.control.send_to_coordinator(message));
                worker.control.state.wait_until(
                    worker.options.timeout,
                    &worker.options.interrupt_hook,
                    |membership| wait.is_over(membership).then_some(()),
                )?;
            }
            Action::OpenWorld(plan) => {
                worker.terminate_groups(EPOCH_ENDED_REASON);
                let (id, ranks) = (GroupId(plan.id.0), plan.iter_ranks().collect());
                self.opened_world = Some(Group::open_group(
                    &worker.context,
                    &plan,
                    id,
                    "world",
                    ranks,
                    self.defaults.timeout,
                )?);
            }
            Action::FinishCalls => {
                worker.get_open_groups().iter().try_for_each(|group| group.wait_all())?;
                worker.check_unreported_errors()?;
            }
            Action::WaitForCollectives => {
                worker.get_open_groups().iter().try_for_each(|group| group.wait_for_collectives())?
            }
            Action::LeaveJob { is_rejoin } => {
                if is_rejoin {
                    warn_user(format_args!("this rank was evicted, and joins again"));
                    self.acknowledge_failures();
                }
                // The job has continued without this rank, so its undelivered data is not needed.
                _ = worker.leave_job();
            }
            action => unreachable!("{action:?} needs a communicator"),
        }
        Ok(())
    }

    fn adopt_world(&mut self, cause: Option<Failure>) -> Result<Communicator> {
        let group = self.opened_world.take().expect("`OpenWorld` precedes `AdoptWorld`");
        let (plug_in, membership_guard) = (self.plug_in.clone(), self.membership_guard.clone());
        let comm = Communicator::from_group(&self.worker, group, self.defaults, plug_in, membership_guard)?;
        if let Some(cause) = cause.filter(|_| comm.rank() == 0) {
            warn_user(format_args!("{cause}; epoch {} continues with {} ranks", comm.epoch(), comm.size()));
        }
        Ok(comm)
    }

    fn acknowledge_failures(&self) {
        self.worker.get_open_groups().iter().for_each(|group| group.context.state.acknowledge_failure());
    }
}
