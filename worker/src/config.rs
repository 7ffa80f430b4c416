//! The configuration for joining a job.

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringleader_coordinator::{Options, Server, StartError};
use ringleader_shared::address::Address;
use ringleader_shared::call::Algorithm;
use ringleader_shared::gpu::BackendChoice;
use ringleader_shared::ids::{JobName, Text, WorldSize, generate_random_bytes};
use ringleader_shared::launch::{LAUNCH_VARIABLE, UnnamedLaunch};
use ringleader_shared::limits::{MAX_RANKS, MAX_SETTING_BYTES};
use ringleader_shared::plan::LinkChoice;
use ringleader_shared::token::Token;

use crate::bootstrap::{self, Exchange};
use crate::communicator::{Communicator, PlugIn};
use crate::launchers::{self, Detection, LaunchInfo};
use crate::settings::{SETTINGS, SettingValues, define_setters};
use crate::worker::{MembershipGuard, Worker, WorkerOptions, check_length};
use ringleader_control::CoordinatorOptions;
use ringleader_core::error::{Error, Result, warn_user};
use ringleader_core::interrupt::InterruptHook;
use ringleader_engine::backend::Backend;
use ringleader_shared::report::Report;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// `RINGLEADER_` environment variables that are not settings of a [`Config`].
const NON_SETTING_VARIABLES: [&str; 4] =
    ["RINGLEADER_TOKEN", "RINGLEADER_TOKEN_FILE", "RINGLEADER_LOG", LAUNCH_VARIABLE];

/// The settings of one rank.
///
/// ```no_run
/// use ringleader::{Config, WorldSize};
///
/// let comm = Config::from_env()?.coordinator("master".parse()?).world_size(WorldSize::Fixed(8)).join()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    pub(crate) values: SettingValues,
    pub(crate) token: Option<Token>,
    pub(crate) plug_in: Option<Arc<PlugIn>>,
    pub(crate) interrupt_hook: InterruptHook,
    /// The coordinator hosted in this process, until a worker takes ownership of it.
    pub(crate) hosted_coordinator: Arc<Mutex<Option<Server>>>,
    /// The values from an external launcher's environment, or the error from parsing them.
    launch: Option<Result<LaunchInfo>>,
    /// The coordinator ports to try if no coordinator address was configured.
    pub(crate) candidate_ports: Vec<u16>,
    unnamed_launch: Option<UnnamedLaunch>,
}

impl Config {
    define_setters!();

    /// Reads the settings from the `RINGLEADER_` environment variables. An empty variable counts as unset.
    pub fn from_env() -> Result<Self> {
        let Detection { launch, inherited_variables } = launchers::detect_launcher();
        // The value has this format only if the launcher needs the coordinator to check its ranks.
        let unnamed_launch =
            env::var(LAUNCH_VARIABLE).ok().filter(|_| launch.is_none()).and_then(|text| text.parse().ok());
        let mut config = Self { launch, unnamed_launch, ..Self::default() };
        for (variable, text) in env::vars_os() {
            let (variable, text) = (variable.to_string_lossy(), text.to_string_lossy());
            if !variable.starts_with("RINGLEADER_")
                || NON_SETTING_VARIABLES.contains(&&*variable)
                || inherited_variables.contains(&&*variable)
                || text.trim().is_empty()
            {
                continue;
            }
            match SETTINGS.iter().find(|setting| setting.variable() == variable) {
                Some(setting) => config = config.set(setting.name, &text)?,
                None => {
                    warn_user(format_args!("{} is not a setting; check its spelling", Text(variable.into())))
                }
            }
        }
        Ok(config)
    }

    /// Parses `text` and assigns it to the entry of [`SETTINGS`] called `name`.
    pub fn set(mut self, name: &str, text: &str) -> Result<Self> {
        let setting = SETTINGS.iter().find(|setting| setting.name == name);
        let setting = setting.ok_or_else(|| Error::Setting(format!("unknown setting {name:?}")))?;
        check_length(name, text.len(), MAX_SETTING_BYTES)?;
        (setting.parse_into)(&mut self.values, text.trim()).map_err(|cause| {
            Error::Setting(format!("invalid value {text:?} for `{name}` ({}): {cause}", setting.variable()))
        })?;
        Ok(self)
    }

    /// Sets the cluster token. The default is the result of [`Token::from_env`].
    pub fn token(self, token: Token) -> Self {
        Self { token: Some(token), ..self }
    }

    /// Runs each group's collectives on a [`Backend`] that `factory` creates for that group. All ranks must
    /// register a backend with the same `name`.
    pub fn plug_in(
        self,
        name: &str,
        factory: impl Fn(&Communicator) -> Result<Box<dyn Backend>> + Send + Sync + 'static,
    ) -> Self {
        Self { plug_in: Some(Arc::new(PlugIn { name: name.into(), factory: Arc::new(factory) })), ..self }
    }

    /// Sets an interrupt check, for programs that handle Ctrl-C. Every wait calls `is_interrupted` on the
    /// waiting thread at least every 100 ms, and fails with [`Error::Interrupted`] if it returns true.
    pub fn interrupt(self, is_interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { interrupt_hook: InterruptHook::new(is_interrupted), ..self }
    }

    /// Starts a coordinator for a fixed-size job in this process, on `listen_address`, and configures this
    /// rank to use it. Returns its port, which the other ranks need. The coordinator runs until this rank
    /// leaves; if it stops earlier, the other ranks report this rank as dead.
    pub fn host_coordinator(&mut self, listen_address: SocketAddr) -> Result<u16> {
        let options = Options { listen_address, ..Options::for_localhost() };
        self.adopt_coordinator(Server::start_thread(&self.get_token_or_default()?, &options))
    }

    /// Configures this process as `rank` of a job of `world_size` ranks, all of which call this method with an
    /// `exchange` that connects them.
    ///
    /// Rank 0's settings decide for all. Unless it has a coordinator address, it hosts a coordinator. Unless it
    /// has a job name, the name is `job_prefix` and a random suffix, so that no other job has it.
    pub fn bootstrap_job(
        self,
        rank: usize,
        world_size: u32,
        job_prefix: &str,
        exchange: &mut dyn Exchange,
    ) -> Result<Self> {
        let mut config = self.rank(rank).world_size(WorldSize::Fixed(world_size));
        config.unnamed_launch = None;
        let (address, (job, external_host)) = bootstrap::share_address(rank, exchange, |is_single_host| {
            let job: JobName = match config.values.job.clone() {
                Some(job) => job,
                None => format!("{job_prefix}-{:08x}", u32::from_le_bytes(generate_random_bytes()))
                    .parse()
                    .map_err(|cause| Error::Setting(format!("invalid `job_prefix`: {cause}")))?,
            };
            match &config.values.coordinator {
                Some(address) => Ok((address.port, (job, Some(address.host.clone())))),
                None => Ok((config.host_job_coordinator(is_single_host, &[0], None)?, (job, None))),
            }
        })?;
        // A rank may have its own route to an external coordinator.
        match external_host {
            Some(host) => _ = config.values.coordinator.get_or_insert(Address { host, ..address }),
            None if rank != 0 => config.values.coordinator = Some(address),
            None => {}
        }
        Ok(config.job(job))
    }

    /// Marks this process as a node of a `ringleader run` that has no job name.
    #[doc(hidden)]
    pub fn set_unnamed_launch(&mut self, unnamed_launch: Option<UnnamedLaunch>) {
        self.unnamed_launch = unnamed_launch;
    }

    /// Returns `None` if the program has named its job.
    pub(crate) fn get_unnamed_launch(&self) -> Option<UnnamedLaunch> {
        let base_name = self.values.job.as_ref().and_then(|job| job.as_str().split('/').next());
        self.unnamed_launch.filter(|_| base_name.is_none_or(|name| name == JobName::default().as_str()))
    }

    fn host_job_coordinator(
        &mut self,
        is_single_host: bool,
        ports: &[u16],
        exclusive_job: Option<JobName>,
    ) -> Result<u16> {
        let (token, options) =
            (self.get_token_or_default()?, Options { exclusive_job, ..Options::for_localhost() });
        self.adopt_coordinator(bootstrap::start_coordinator(&token, is_single_host, ports, &options))
    }

    /// Makes this rank own and use the coordinator in `start_result`, and returns its port.
    fn adopt_coordinator(&mut self, start_result: Result<Server, StartError>) -> Result<u16> {
        let server = start_result.map_err(convert_start_error)?;
        let (listen_address, port) = (server.get_address(), server.get_address().port());
        let ip = if listen_address.ip().is_unspecified() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            listen_address.ip()
        };
        self.values.coordinator = Some(SocketAddr::new(ip, port).into());
        self.hosted_coordinator = Arc::new(Mutex::new(Some(server)));
        Ok(port)
    }

    /// Joins the job, and blocks until all its ranks have joined. In an asynchronous runtime, call it on a
    /// thread that is allowed to block.
    pub fn join(&self) -> Result<Communicator> {
        Communicator::join_job(self.clone().apply_launcher_defaults()?.start_worker()?, self.plug_in.clone())
    }

    pub(crate) fn start_worker(&self) -> Result<Arc<MembershipGuard>> {
        let options = WorkerOptions {
            values: self.values.clone(),
            world_size: self.validate_world_size()?,
            timeout: self.get_timeout_or_default(),
            coordinator: self.make_coordinator_options()?,
            unnamed_launch: self.get_unnamed_launch(),
            backend_name: self.plug_in.as_ref().map(|plug_in| plug_in.name.clone()).unwrap_or_default(),
            interrupt_hook: self.interrupt_hook.clone(),
        };
        let hosted_coordinator = self.hosted_coordinator.lock().take();
        Worker::start_worker(options, hosted_coordinator)
    }

    /// Returns whether a world size is configured or a launcher was detected.
    pub fn is_in_job(&self) -> bool {
        self.values.world_size.is_some() || self.launch.is_some()
    }

    /// Fills the unset settings with the values from the detected launcher.
    fn apply_launcher_defaults(mut self) -> Result<Self> {
        let values = &mut self.values;
        let is_single_rank = values.world_size == Some(WorldSize::Fixed(1));
        let is_fully_configured =
            is_single_rank || (values.coordinator.is_some() && values.world_size.is_some());
        // Otherwise the launcher names the job, and ignoring its error would merge jobs under the default name.
        let is_job_identified = is_single_rank
            || values.rank.is_some()
            || values.job.is_some()
            || values.world_size.is_some_and(|size| size.is_elastic());
        let launch = match self.launch.take() {
            Some(Ok(launch)) if !is_fully_configured || values.rank.is_none() => launch,
            Some(Err(error)) if !is_fully_configured || !is_job_identified => return Err(error),
            _ => return Ok(self),
        };
        values.world_size = values.world_size.or(launch.world_size.map(WorldSize::Fixed));
        match values.world_size {
            None => {
                return Err(Error::Setting(format!(
                    "{} does not provide the world size; set RINGLEADER_WORLD_SIZE",
                    launch.launcher
                )));
            }
            Some(WorldSize::Fixed(world_size))
                if launch.world_size.is_none_or(|launcher_world_size| launcher_world_size == world_size) => {}
            // The launcher started only a subset of the job's ranks, so its rank numbers do not apply.
            Some(_) => return Ok(self),
        }
        let rank = *values.rank.get_or_insert(launch.rank);
        let job = values.job.take().map_or_else(|| launch.make_job_name(values.coordinator.as_ref()), Ok)?;
        values.job = Some(job.clone());
        values.port = values.port.take().or(launch.worker_port.map(|port| port..=port));
        if values.coordinator.is_some() || values.world_size == Some(WorldSize::Fixed(1)) {
            return Ok(self);
        }
        let ports = launch.get_candidate_ports(&job);
        self.values.coordinator = Some(Address { host: launch.get_master_host()?.into(), port: ports[0] });
        if rank == 0 {
            self.host_job_coordinator(launch.is_single_host, &ports, Some(job))?;
        } else if launch.coordinator_port.is_none() {
            self.candidate_ports = ports;
        }
        Ok(self)
    }

    /// Runs `body` on `world_size` threads with these settings. See [`threads`](crate::threads).
    pub fn threads<T: Send>(
        &self,
        world_size: usize,
        body: impl Fn(Communicator) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let token = Token::generate();
        let coordinator =
            Server::start_thread(&token, &Options::for_localhost()).map_err(convert_start_error)?;
        let world_size = u32::try_from(world_size).unwrap_or(0);
        let config = self
            .clone()
            .token(token)
            .coordinator(coordinator.get_address().into())
            .world_size(WorldSize::Fixed(world_size));
        config.validate_world_size()?;
        let mut results: Vec<_> = std::thread::scope(|scope| {
            let (config, body) = (&config, &body);
            let spawn_rank = |index| scope.spawn(move || body(config.clone().rank(index).join()?));
            let threads: Vec<_> = (0..world_size as usize).map(spawn_rank).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        // Prefer the root cause to an error that only reports another rank's failure.
        match results.iter().position(|result| result.as_ref().is_err_and(|error| error.culprit().is_none()))
        {
            Some(root_cause_index) => results.swap_remove(root_cause_index).map(|_| Vec::new()),
            None => results.into_iter().collect(),
        }
    }

    /// Returns the validated world size. Incomplete settings are an error, and never default to one rank.
    pub(crate) fn validate_world_size(&self) -> Result<WorldSize> {
        let SettingValues { coordinator, world_size, rank, .. } = &self.values;
        let message = match (coordinator, *world_size) {
            (_, Some(size)) if !size.is_valid() => {
                format!("`world_size` must be between 1 and {MAX_RANKS}, got {size}")
            }
            (_, Some(size)) if rank.is_some_and(|rank| rank >= size.max()) => {
                format!(
                    "`rank` (RINGLEADER_RANK) is zero-based and must be less than the world size {size}, got {}",
                    rank.unwrap_or(0)
                )
            }
            (Some(_), Some(size)) => return Ok(size),
            (Some(_), None) => "`world_size` is not set; set RINGLEADER_WORLD_SIZE".into(),
            (None, Some(size)) if size.max() > 1 => {
                format!(
                    "world size {size} needs a coordinator; set RINGLEADER_COORDINATOR, or use `ringleader run`"
                )
            }
            (None, None) if rank.is_some_and(|rank| rank > 0) => {
                "RINGLEADER_RANK is set, but RINGLEADER_COORDINATOR and RINGLEADER_WORLD_SIZE are not".into()
            }
            (None, _) => return Ok(WorldSize::Fixed(1)),
        };
        Err(Error::Setting(message))
    }

    pub(crate) fn get_token_or_default(&self) -> Result<Token> {
        Ok(self.token.clone().map_or_else(Token::from_env, Ok)?)
    }

    pub(crate) fn get_timeout_or_default(&self) -> Duration {
        self.values.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// Returns `None` if no coordinator is configured.
    pub(crate) fn make_coordinator_options(&self) -> Result<Option<CoordinatorOptions>> {
        let Some(address) = self.values.coordinator.clone() else { return Ok(None) };
        let (candidate_ports, job) = (self.candidate_ports.clone(), self.values.job.clone());
        Ok(Some(CoordinatorOptions { address, candidate_ports, job, token: self.get_token_or_default()? }))
    }

    /// Fetches the job report from the configured coordinator. `ringleader status` displays this report.
    pub fn inspect(&self) -> Result<Report> {
        let error = Error::Setting("no coordinator address is configured; set RINGLEADER_COORDINATOR".into());
        ringleader_control::fetch_report(&self.make_coordinator_options()?.ok_or(error)?)
    }
}

fn convert_start_error(error: StartError) -> Error {
    match error {
        StartError::DuplicateJob(_) => Error::Join(error.to_string()),
        _ => Error::System(error.to_string()),
    }
}
