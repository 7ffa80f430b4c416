//! Trains a small model while ranks and the coordinator are killed, stopped and added.
//!
//! Every rank prints each step that it commits, with the world size of that step. The test replays those
//! steps serially, and the final weights of every surviving rank must be bit-identical to the replay's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ringleader::{Op, State};
use ringleader_shared::report::{Health, RankReport};
use ringleader_tests::{Cluster, Process, get_rank_arguments, make_rank_command, wait_until};
use rustix::process::Signal;

use crate::TestRegistry;
use crate::diagnosis::get_job_report;

const HOST_COUNT: usize = 2;
const WEIGHT_COUNT: usize = 64;

pub fn register_tests(tests: &mut TestRegistry) {
    tests.add_test("training_survives_25_faults", || train_with_faults(25));
    tests.add_slow_test("training_survives_1000_faults", || train_with_faults(1000));
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Model {
    step: u64,
    weights: Vec<f32>,
}

impl Model {
    fn new() -> Self {
        Self { step: 0, weights: vec![0.0; WEIGHT_COUNT] }
    }

    /// Computes the linear-regression gradient for the sample of `rank`. Noise prevents convergence, so a
    /// lost or repeated step changes the final weights.
    fn compute_gradient(&self, rank: usize) -> Vec<f32> {
        let mut rng = fastrand::Rng::with_seed(self.step << 8 | rank as u64);
        let inputs: Vec<f32> = (0..WEIGHT_COUNT).map(|_| rng.f32() - 0.5).collect();
        let residual =
            inputs.iter().zip(&self.weights).map(|(input, weight)| input * (weight - 1.0)).sum::<f32>()
                + rng.f32()
                - 0.5;
        inputs.iter().map(|input| input * residual).collect()
    }

    fn apply_gradient(&mut self, gradient: &[f32]) {
        self.weights.iter_mut().zip(gradient).for_each(|(weight, derivative)| *weight -= 0.05 * derivative);
        self.step += 1;
    }

    fn format_bits(&self) -> String {
        format!("{} {:x?}", self.step, self.weights.iter().map(|weight| weight.to_bits()).collect::<Vec<_>>())
    }

    fn compute_digest(&self) -> u32 {
        self.weights.iter().fold(0, |digest, weight| digest.rotate_left(5) ^ weight.to_bits())
    }
}

/// A model padded with 2 MiB to lengthen its state transfer. With `crash_on_load`, loading kills the process.
struct PaddedModel {
    model: Model,
    crash_on_load: bool,
}

impl State for PaddedModel {
    fn save(&self) -> ringleader::Result<Vec<u8>> {
        (self.model.clone(), vec![0u64; 1 << 18]).save()
    }

    fn load(&mut self, bytes: Vec<u8>) -> ringleader::Result<()> {
        if self.crash_on_load {
            rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
        let mut state = (Model::new(), Vec::<u64>::new());
        state.load(bytes).map(|()| self.model = state.0)
    }
}

fn run_training_loop() -> Result<()> {
    let stdin_reader = std::thread::spawn(|| std::io::stdin().read_line(&mut String::new()));
    let mut comm = ringleader::join()?;
    println!("admitted");
    let mut state = PaddedModel { model: Model::new(), crash_on_load: get_rank_arguments() };
    loop {
        let (gradient, world_size, is_last_step) = comm.step(&mut state, |comm, state| {
            let (mut gradient, mut is_last_step) =
                (state.model.compute_gradient(comm.rank()), [stdin_reader.is_finished()]);
            comm.all_reduce(&mut gradient, Op::Mean)?;
            comm.all_reduce(&mut is_last_step, Op::Or)?;
            anyhow::Ok((gradient, comm.size(), is_last_step[0]))
        })?;
        state.model.apply_gradient(&gradient);
        println!("commit {} {world_size} {}", state.model.step - 1, state.model.compute_digest());
        if is_last_step {
            println!("final {}", state.model.format_bits());
            return Ok(());
        }
        // Sleep only every 16th step, so that most faults occur inside a step.
        if state.model.step.is_multiple_of(16) {
            std::thread::sleep(Duration::from_millis(3));
        }
    }
}

struct FaultInjector {
    cluster: Cluster,
    ranks: Vec<Process>,
    rng: fastrand::Rng,
    /// Maps each committed step to its world size and the digest of the resulting weights.
    committed_steps: BTreeMap<u64, (usize, u32)>,
}

impl FaultInjector {
    fn start_rank(&mut self, crash_on_load: bool) -> Result<Process> {
        self.cluster
            .spawn_command(self.rng.usize(..HOST_COUNT), make_rank_command(run_training_loop, crash_on_load))
    }

    fn add_rank(&mut self) -> Result<()> {
        let rank = self.start_rank(false)?;
        self.ranks.push(rank);
        Ok(())
    }

    fn choose_rank_index(&mut self) -> usize {
        self.rng.usize(..self.ranks.len())
    }

    fn kill_random_rank(&mut self) -> Result<()> {
        let index = self.choose_rank_index();
        let mut rank = self.ranks.remove(index);
        rank.send_signal(Signal::KILL);
        self.record_commits(&rank.wait_for_exit()?.1)
    }

    /// Records the commits in `output`. All ranks must agree on each step, including killed ranks.
    fn record_commits(&mut self, output: &str) -> Result<()> {
        for line in output.lines().filter_map(|line| line.strip_prefix("commit ")) {
            let fields: Vec<u64> = line.split(' ').map(str::parse).collect::<Result<_, _>>()?;
            let commit = (fields[1] as usize, fields[2] as u32);
            ensure!(
                *self.committed_steps.entry(fields[0]).or_insert(commit) == commit,
                "conflicting commits of step {}",
                fields[0]
            );
        }
        Ok(())
    }

    /// Restores at least 3 ranks, and waits until each commits a step that includes all of them.
    fn wait_for_recovery(&mut self) -> Result<()> {
        while self.ranks.len() < 3 {
            self.add_rank()?;
        }
        self.wait_for_commits()
    }

    /// Waits until each of `self.ranks` commits a step that includes exactly those ranks.
    fn wait_for_commits(&mut self) -> Result<()> {
        let world_size = self.ranks.len();
        self.ranks.iter_mut().for_each(Process::skip_output);
        for rank in &mut self.ranks {
            while rank.wait_for_line("commit ")?.split(' ').nth(2) != Some(&world_size.to_string()) {}
        }
        Ok(())
    }

    /// Waits until the coordinator receives heartbeats from all ranks. Ranks commit without a coordinator,
    /// but a restarted one needs a majority of them to recover from the next fault.
    fn wait_for_reconnection(&self) -> Result<()> {
        let is_connected = |rank: &RankReport| rank.health == Health::Healthy && rank.heartbeat_age.is_some();
        let expected_pids = BTreeSet::from_iter(self.ranks.iter().map(Process::get_pid));
        wait_until("all ranks to reconnect to the coordinator", || {
            let job = get_job_report(&self.cluster)?;
            let pids = BTreeSet::from_iter(job.ranks.iter().map(|rank| rank.pid));
            (pids == expected_pids && job.ranks.iter().all(is_connected)).then_some(())
        })
    }

    /// Injects one fault and returns its description.
    fn inject_fault(&mut self, fault_index: usize) -> Result<&'static str> {
        std::thread::sleep(Duration::from_micros(self.rng.u64(..5000)));
        let can_add_rank = self.ranks.len() < 5;
        // Inject each fault type once, then choose randomly, with a low weight for the slow types.
        Ok(
            match [0, 30, 40, 65, 75, 85, 90, 94, 96, 98]
                .get(fault_index)
                .copied()
                .unwrap_or_else(|| self.rng.u32(..100))
            {
                30..40 => self
                    .kill_random_rank()
                    .and_then(|()| self.kill_random_rank())
                    .map(|()| "two ranks killed")?,
                40..65 if can_add_rank => self.add_rank().map(|()| "rank added")?,
                65..75 if can_add_rank => self
                    .start_rank(true)?
                    .assert_failure_contains(&["admitted"])
                    .map(|_| "joiner killed while loading its state")?,
                75..85 if can_add_rank => {
                    let mut joiner = self.start_rank(false)?;
                    joiner.wait_for_line("admitted")?;
                    joiner.send_signal(Signal::KILL);
                    self.record_commits(&joiner.wait_for_exit()?.1)
                        .map(|()| "joiner killed during its state transfer")?
                }
                85..90 => {
                    self.cluster.kill_coordinator();
                    self.cluster.start_coordinator().map(|()| "coordinator restarted")?
                }
                90..94 => {
                    let duration = Duration::from_millis(self.rng.u64(..400));
                    self.pause_random_rank(|_| {
                        std::thread::sleep(duration);
                        Ok(())
                    })?;
                    "rank stopped briefly"
                }
                94..96 => {
                    self.pause_random_rank(Self::wait_for_commits).map(|()| "rank stopped until evicted")?
                }
                96..98 => {
                    self.cluster.signal_coordinator(Signal::STOP);
                    self.kill_random_rank()?;
                    std::thread::sleep(Duration::from_millis(self.rng.u64(..1500)));
                    self.cluster.signal_coordinator(Signal::CONT);
                    "rank killed with the coordinator stopped"
                }
                98..100 => {
                    // Kill the rank first, so that the coordinator may die while broadcasting the failure.
                    self.kill_random_rank()?;
                    self.cluster.kill_coordinator();
                    self.cluster.start_coordinator().map(|()| "rank and coordinator killed")?
                }
                _ => self.kill_random_rank().map(|()| "rank killed")?,
            },
        )
    }

    /// Stops a random rank until `wait` returns. During `wait`, `self.ranks` excludes that rank.
    fn pause_random_rank(&mut self, wait: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let index = self.choose_rank_index();
        let mut rank = self.ranks.remove(index);
        rank.send_signal(Signal::STOP);
        wait(self)?;
        rank.send_signal(Signal::CONT);
        self.ranks.insert(index, rank);
        Ok(())
    }
}

fn train_with_faults(fault_count: usize) -> Result<()> {
    // In reproducible mode the library sums in rank order, as the replay does.
    let cluster = Cluster::new(HOST_COUNT)?
        .with_env("RINGLEADER_WORLD_SIZE", "2:5")
        .with_env("RINGLEADER_REPRODUCIBLE", 1);
    let mut injector = FaultInjector {
        cluster,
        ranks: Vec::new(),
        rng: fastrand::Rng::with_seed(fault_count as u64),
        committed_steps: BTreeMap::new(),
    };
    let mut fault_counts = BTreeMap::<_, usize>::new();
    injector.wait_for_recovery()?;
    for fault_index in 0..fault_count {
        let fault = injector.inject_fault(fault_index)?;
        injector.wait_for_recovery().with_context(|| format!("after fault {fault_index}: {fault}"))?;
        *fault_counts.entry(fault).or_default() += 1;
        if fault.contains("coordinator") {
            injector
                .wait_for_reconnection()
                .with_context(|| format!("after fault {fault_index}: {fault}"))?;
        }
    }
    injector.ranks[0].write_line("stop")?;
    let outputs = ringleader_tests::assert_all_succeed(std::mem::take(&mut injector.ranks))?;
    outputs.iter().try_for_each(|output| injector.record_commits(output))?;

    let mut model = Model::new();
    for (&step, &(world_size, digest)) in &injector.committed_steps {
        ensure!(step == model.step, "no rank committed step {}", model.step);
        let sum = (0..world_size)
            .map(|rank| model.compute_gradient(rank))
            .reduce(|sum, next| sum.iter().zip(next).map(|(a, b)| a + b).collect());
        model.apply_gradient(&sum.unwrap().iter().map(|sum| sum / world_size as f32).collect::<Vec<_>>());
        ensure!(model.compute_digest() == digest, "step {step} differs from the replay");
    }
    ensure!(
        outputs.iter().all(|output| output.lines().last() == Some(&format!("final {}", model.format_bits())))
    );
    println!("{} survivors match the replay of {} steps, after {fault_counts:#?}", outputs.len(), model.step);
    Ok(())
}
