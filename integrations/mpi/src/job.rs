//! Forms a Ringleader job from the processes in `MPI_COMM_WORLD`.

use std::ops::Deref;

use mpi::Threading;
use mpi::datatype::PartitionMut;
use mpi::environment::{self, Universe};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, CommunicatorCollectives, Root};
use ringleader::{Communicator, Config, Error, Exchange, Result};

use crate::backend::MpiBackend;
use crate::context;
use crate::progress::ProgressThread;

/// Calls [`Job::join`] with the configuration from the `RINGLEADER_` environment variables.
pub fn join() -> Result<Job> {
    Job::join(Config::from_env()?)
}

/// Dereferences to the communicator of all MPI processes. Dropping it leaves the job and all its groups,
/// and finalises MPI unless the application initialised MPI. If leaving fails, the process does not exit with
/// status 0; [`Job::close`] returns the error instead.
pub struct Job {
    comm: Communicator,
    progress_thread: Option<ProgressThread>,
    universe: Option<Universe>,
    /// Whether `close` has returned `Ok`, or `None` if it has not been called.
    has_closed_cleanly: Option<bool>,
}

impl Job {
    /// Joins with MPI's rank and world size, overriding `config`. Unless `config` has a coordinator
    /// address, rank 0 hosts the coordinator. It broadcasts the address and the job's name through MPI. The
    /// token is never sent.
    ///
    /// An application that has initialised MPI itself must have requested `MPI_THREAD_MULTIPLE`,
    /// and must drop the job before it finalises MPI.
    pub fn join(config: Config) -> Result<Self> {
        if environment::is_finalized() {
            return Err(Error::Setting("MPI has been finalized, and cannot be started again".into()));
        }
        let universe = mpi::initialize_with_threading(Threading::Multiple).map(|(universe, _)| universe);
        match join_world(config) {
            Ok((comm, progress)) => {
                Ok(Self { comm, progress_thread: Some(progress), universe, has_closed_cleanly: None })
            }
            Err(error) => {
                std::mem::forget(universe); // `MPI_Finalize` would deadlock with ranks waiting for this one.
                Err(error)
            }
        }
    }

    /// Leaves the job, as dropping it does, and returns the result of [`Communicator::close`].
    pub fn close(mut self) -> Result<()> {
        let result = self.comm.clone().close().and_then(|()| context::check_free_error());
        self.has_closed_cleanly = Some(result.is_ok());
        result
    }
}

fn join_world(config: Config) -> Result<(Communicator, ProgressThread)> {
    let threading = environment::threading_support();
    if threading != Threading::Multiple {
        return Err(Error::Setting(format!(
            "asynchronous calls need MPI_THREAD_MULTIPLE, but MPI's level is {threading:?}"
        )));
    }
    let (world, progress) = (SimpleCommunicator::world(), ProgressThread::spawn_thread()?);
    let (rank, world_size) = (world.rank() as usize, world.size() as u32);
    let config = config.bootstrap_job(rank, world_size, "mpi", &mut MpiExchange(world))?;
    Ok((config.plug_in("mpi", |comm| Ok(Box::new(MpiBackend::from_communicator(comm)?))).join()?, progress))
}

struct MpiExchange(SimpleCommunicator);

impl Exchange for MpiExchange {
    fn gather_bytes(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut lengths = vec![0i32; self.0.size() as usize];
        self.0.all_gather_into(&(bytes.len() as i32), &mut lengths[..]);
        let root = self.0.process_at_rank(0);
        if self.0.rank() != 0 {
            root.gather_varcount_into(bytes);
            return Ok(Vec::new());
        }
        let offsets: Vec<_> =
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
        let mut blocks = vec![0u8; lengths.iter().sum::<i32>() as usize];
        root.gather_varcount_into_root(
            bytes,
            &mut PartitionMut::new(&mut blocks[..], &lengths[..], &offsets[..]),
        );
        let get_block = |(offset, length): (i32, i32)| blocks[offset as usize..][..length as usize].to_vec();
        Ok(offsets.into_iter().zip(lengths).map(get_block).collect())
    }

    fn broadcast_bytes(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let (root, mut bytes, mut length) = (self.0.process_at_rank(0), bytes.to_vec(), bytes.len() as u64);
        root.broadcast_into(&mut length);
        bytes.resize(length as usize, 0);
        root.broadcast_into(&mut bytes[..]);
        Ok(bytes)
    }
}

impl Deref for Job {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.comm
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let close_job = || self.comm.clone().close().map_err(ringleader::report_at_exit).is_ok();
        let is_healthy = self.has_closed_cleanly.unwrap_or_else(close_job) && !std::thread::panicking();
        self.progress_thread = None;
        context::finalize_mpi(self.universe.take(), is_healthy);
    }
}
