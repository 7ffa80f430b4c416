//! A worker: one rank's membership in a job, from joining to leaving, across any number of epochs.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::Mutex;
use ringleader_control::{ControlHandle, ControlOptions, ControlState, CoordinatorOptions, Membership};
use ringleader_coordinator::Server;
use ringleader_core::error::{Error, Result};
use ringleader_core::interrupt::InterruptHook;
use ringleader_core::unreported::UnreportedErrors;
use ringleader_engine::context::{EngineOptions, RankContext};
use ringleader_engine::group::Group;
use ringleader_shared::address::get_local_addresses;
use ringleader_shared::failure::{Death, Failure};
use ringleader_shared::fork::ForkGeneration;
use ringleader_shared::ids::{
    Epoch, EpochId, GroupId, HostId, JobId, MemberId, Rank, Text, WorldSize, compute_fingerprint,
    generate_random_bytes,
};
use ringleader_shared::launch::UnnamedLaunch;
use ringleader_shared::limits::{MAX_NAME_BYTES, MAX_SETTING_BYTES};
use ringleader_shared::message::{EpochMessage, JoinHistory, JoinRequest, MembershipEvent, ToWorker};
use ringleader_shared::plan::{EpochLayout, Member, RankPlan};
use ringleader_sys::linux;
use ringleader_transport::shm::segment_server::SegmentServer;

use crate::settings::SettingValues;

/// Maximum time to wait for the leave message to be delivered to the peers.
const LEAVE_DELIVERY_TIMEOUT: Duration = Duration::from_millis(200);

/// The most distinct groups, by name and members, that a rank can create in one epoch. Each keeps a counter of
/// 32 bytes until the epoch ends, so that a group that is created again gets a new id.
const MAX_DISTINCT_GROUPS: usize = 1 << 20;

/// The settings of a worker, with their defaults resolved.
#[derive(Clone)]
pub struct WorkerOptions {
    pub values: SettingValues,
    pub world_size: WorldSize,
    pub timeout: Duration,
    /// `None` in a world of one that has no coordinator.
    pub coordinator: Option<CoordinatorOptions>,
    pub unnamed_launch: Option<UnnamedLaunch>,
    /// The name of the custom backend. Empty if there is none.
    pub backend_name: String,
    pub interrupt_hook: InterruptHook,
}

impl WorkerOptions {
    fn check_lengths(&self) -> Result<()> {
        let SettingValues { zone, coordinator, advertise, nccl_path, .. } = &self.values;
        check_length("zone", zone.as_ref().map_or(0, String::len), MAX_NAME_BYTES)?;
        check_length("plug_in", self.backend_name.len(), MAX_NAME_BYTES)?;
        for (name, address) in [("coordinator", coordinator), ("advertise", advertise)] {
            check_length(name, address.as_ref().map_or(0, |address| address.host.len()), MAX_NAME_BYTES)?;
        }
        check_length(
            "nccl_path",
            nccl_path.as_ref().map_or(0, |path| path.as_os_str().len()),
            MAX_SETTING_BYTES,
        )
    }
}

pub fn check_length(setting: &str, byte_count: usize, max_bytes: usize) -> Result<()> {
    if byte_count > max_bytes {
        return Err(Error::Setting(format!(
            "`{setting}` must have at most {max_bytes} bytes, got {byte_count}"
        )));
    }
    Ok(())
}

/// Connects one rank's engine to its control plane, and owns its open groups.
pub struct Worker {
    pub options: WorkerOptions,
    pub context: Arc<RankContext>,
    pub control: Arc<ControlHandle>,
    hosted_coordinator: Mutex<Option<Server>>,
    groups: Mutex<GroupRegistry>,
    is_closed: AtomicBool,
}

/// The current epoch's open groups, and a counter of the group IDs allocated for each seed.
#[derive(Default)]
struct GroupRegistry {
    open_groups: Vec<Arc<Group>>,
    id_counters: HashMap<u128, u64>,
}

/// Keeps a worker in its job. The worker leaves when the last `Communicator` is dropped.
pub struct MembershipGuard(pub Arc<Worker>);

impl Drop for MembershipGuard {
    fn drop(&mut self) {
        // A destructor has no caller to return an error to, so the exit status reports it.
        if self.0.check_process().is_ok()
            && let Err(error) = self.0.finalize_and_leave()
        {
            ringleader_core::unreported::record_orphaned_error(error);
        }
    }
}

impl Worker {
    pub fn start_worker(
        options: WorkerOptions,
        hosted_coordinator: Option<Server>,
    ) -> Result<Arc<MembershipGuard>> {
        options.check_lengths()?;
        let (world_size, values) = (options.world_size, &options.values);
        if hosted_coordinator.is_some() && world_size.is_elastic() {
            return Err(Error::Setting(format!(
                "an elastic job needs a standalone coordinator, not one hosted by a rank; got `world_size` {world_size}"
            )));
        }
        ringleader_sys::clock::calibrate_clock();
        let member = make_member(values, hosted_coordinator.is_some());
        let control_state = Arc::new(ControlState::new(Membership::new(JoinRequest {
            job: values.job.clone().unwrap_or_default(),
            world_size,
            rank: values.rank.map(|rank| Rank(rank as u32)),
            dead_after: values.dead_after,
            unnamed_launch: options.unnamed_launch,
            member: member.clone(),
            history: if values.joiner == Some(true) {
                JoinHistory::ObservedRunningJob
            } else {
                JoinHistory::None
            },
        })));
        let (segment_server, coordinator) = (Arc::<SegmentServer>::default(), options.coordinator.clone());
        let token = coordinator.as_ref().map(|coordinator| coordinator.token.clone());
        let control = Arc::new(match coordinator {
            Some(coordinator) => {
                let (ports, advertised_address) = (values.port.clone(), values.advertise.clone());
                let options = ControlOptions { coordinator, ports, advertised_address };
                ControlHandle::start_actor(&options, control_state, segment_server.clone())?
            }
            None => {
                control_state.handle_message(ToWorker::Epoch(make_single_rank_plan(member.clone())), |_| ());
                ControlHandle::from_state(control_state)
            }
        });
        let context = Arc::new(RankContext {
            options: EngineOptions {
                timeout: options.timeout,
                interrupt_hook: options.interrupt_hook.clone(),
                backend_name: options.backend_name.clone(),
                gpu_backend: values.backend.unwrap_or_default(),
                gpu_ordinal: values.gpu,
                nccl_path: values.nccl_path.clone(),
            },
            member_id: member.id,
            fork_generation: ForkGeneration::get_current(),
            control_plane: control.clone(),
            network: control.get_network().cloned(),
            token,
            segment_server,
            unreported_errors: UnreportedErrors::new(),
            logged_warnings: Mutex::default(),
        });
        Ok(Arc::new(MembershipGuard(Arc::new(Self {
            options,
            context,
            control,
            hosted_coordinator: Mutex::new(hosted_coordinator),
            groups: Mutex::default(),
            is_closed: AtomicBool::new(false),
        }))))
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.context.check_process()
    }

    /// Allocates a group ID. The nth call with a given `seed` returns the same ID on every rank.
    pub fn allocate_group_id(&self, seed: u128) -> Result<GroupId> {
        let id_counters = &mut self.groups.lock().id_counters;
        if id_counters.len() >= MAX_DISTINCT_GROUPS && !id_counters.contains_key(&seed) {
            return Err(Error::Argument(format!(
                "this rank has created {MAX_DISTINCT_GROUPS} distinct groups in one epoch, the limit; reuse the names of closed groups"
            )));
        }
        let counter = id_counters.entry(seed).and_modify(|counter| *counter += 1).or_insert(0);
        Ok(GroupId(compute_fingerprint(&[&seed.to_le_bytes(), &counter.to_le_bytes()])))
    }

    pub fn add_group(&self, group: &Arc<Group>) {
        self.groups.lock().open_groups.push(group.clone());
    }

    pub fn get_open_groups(&self) -> Vec<Arc<Group>> {
        self.groups.lock().open_groups.clone()
    }

    pub fn terminate_groups(&self, reason: &'static str) {
        let groups = std::mem::take(&mut *self.groups.lock());
        groups.open_groups.iter().for_each(|group| group.terminate_group(reason));
    }

    /// Returns the first unreported error of any group, closed ones included.
    pub fn check_unreported_errors(&self) -> Result<()> {
        self.context.unreported_errors.take_any_error().map_or(Ok(()), Err)
    }

    /// Waits for the calls of `group` and leaves it. Their errors stay unreported.
    pub fn close_group(&self, group: &Arc<Group>) -> Result<()> {
        self.check_process()?;
        let result = group.finalize_calls();
        let removed_group =
            self.groups.lock().open_groups.extract_if(.., |open| Arc::ptr_eq(open, group)).next();
        result.and(removed_group.map_or(Ok(()), |group| group.leave_group()))
    }

    /// Waits for the calls of all groups, leaves the job, and reports their errors.
    pub fn close_worker(&self) -> Result<()> {
        self.check_process()?;
        let groups = self.get_open_groups();
        let result = self.finalize_and_leave();
        // Every group is checked, so that all of their errors count as reported.
        groups
            .iter()
            .map(|group| group.check_calls())
            .fold(result, Result::and)
            .and(self.check_unreported_errors())
    }

    pub fn finalize_and_leave(&self) -> Result<()> {
        self.check_process()?;
        let groups = if std::thread::panicking() { Vec::new() } else { self.get_open_groups() };
        let result = groups.iter().map(|group| group.finalize_calls()).fold(Ok(()), Result::and);
        result.and(self.leave_job())
    }

    /// Leaves the job without waiting for pending calls. Fails if data that was sent may not have arrived.
    pub fn leave_job(&self) -> Result<()> {
        const CLOSED_REASON: &str = "it was closed";
        if self.is_closed.swap(true, SeqCst) {
            return Ok(());
        }
        let mut result = Ok(());
        let control_state = &self.control.state;
        let was_member = !control_state.is_terminated();
        control_state.terminate_worker(Error::Closed(CLOSED_REASON));
        if let Some(network) = self.control.get_network() {
            let leave_message = if std::thread::panicking() {
                self.make_panic_message()
            } else {
                // A dead or unreachable peer fails the epoch, which ends this wait.
                result = self.context.deliver_sent_data(None, || {
                    !was_member || control_state.lock_membership().is_epoch_over()
                });
                control_state.make_leave_message()
            };
            self.control.leave_job(leave_message.filter(|_| was_member));
            network.drain_streams(None, |wait_time| wait_time > LEAVE_DELIVERY_TIMEOUT);
            network.shut_down_network();
        }
        self.terminate_groups(CLOSED_REASON);
        drop(self.hosted_coordinator.lock().take());
        result
    }

    fn make_panic_message(&self) -> Option<EpochMessage> {
        let membership = self.control.state.lock_membership();
        let (plan, rank) = (membership.get_plan()?, membership.get_rank()?);
        let failure = Failure::Died(plan.get_identity(rank), Death::Exited(Text("it panicked".into())));
        Some(EpochMessage { epoch: plan.id, event: MembershipEvent::EpochFailed(failure) })
    }
}

fn make_member(values: &SettingValues, hosts_coordinator: bool) -> Member {
    let kernel_id = linux::get_kernel_id();
    // Virtual machines cloned from a running snapshot share a boot ID, but have different IP addresses.
    let ips: BTreeSet<_> = get_local_addresses().into_iter().filter(IpAddr::is_ipv4).collect();
    let host_key = [
        &kernel_id.to_le_bytes()[..],
        &linux::get_namespace_and_uid().map(u64::to_le_bytes).concat(),
        format!("{ips:?}").as_bytes(),
    ]
    .concat();
    Member {
        id: MemberId(u64::from_le_bytes(generate_random_bytes())),
        hostname: Text(linux::get_hostname()),
        pid: std::process::id(),
        host: HostId(compute_fingerprint(&[&host_key]) as u64),
        kernel_id,
        cores: linux::get_allowed_cores(),
        zone: Text(values.zone.clone().unwrap_or_default()),
        link: values.link.unwrap_or_default(),
        hosts_coordinator,
        port: 0,
        addresses: Vec::new(),
    }
}

fn make_single_rank_plan(member: Member) -> RankPlan {
    let make_runs = |number| std::iter::once(number).collect();
    let (job, epoch, id, dead_after) = (JobId(0), Epoch(1), EpochId(0), Duration::MAX);
    let layout = EpochLayout {
        job,
        epoch,
        id,
        committed: 0,
        dead_after,
        coordinator_host: None,
        ring: make_runs(0),
        islands: make_runs(1),
        state_holders: make_runs(1),
    };
    RankPlan { layout: Arc::new(layout), members: vec![(Rank(0), Arc::new(member))] }
}
