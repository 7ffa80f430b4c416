//! Runs every schedule in memory and compares it with a serial computation.
//!
//! The simulated links are unbuffered: a send completes only when it is received. A schedule that
//! completes on them cannot deadlock on any link.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringleader_shared::call::{DType, Op};

use super::*;
use crate::reduce::Reduction;

enum Step<'a> {
    Send(usize, Source<'a>),
    Receive(usize, Target<'a>),
    Reduce(Target<'a>, Vec<Source<'a>>, Stage),
    Copy(Target<'a>, Source<'a>),
}

impl<'a> StepExecutor<'a> for VecDeque<Step<'a>> {
    fn start_send(&mut self, peer_rank: usize, data: Source<'a>) -> Result<()> {
        self.push_back(Step::Send(peer_rank, data));
        Ok(())
    }

    fn receive_message(&mut self, peer_rank: usize, target: Target<'a>) -> Result<()> {
        self.push_back(Step::Receive(peer_rank, target));
        Ok(())
    }

    fn reduce_sources(&mut self, target: Target<'a>, sources: &[Source<'a>], stage: Stage) -> Result<()> {
        self.push_back(Step::Reduce(target, sources.to_vec(), stage));
        Ok(())
    }

    fn copy_bytes(&mut self, target: Target<'a>, source: Source<'a>) -> Result<()> {
        self.push_back(Step::Copy(target, source));
        Ok(())
    }
}

/// An incomplete send. `dependency_mask` has one bit per rank that the sender causally depends on.
struct PendingSend<'a> {
    peer_rank: usize,
    data: Source<'a>,
    dependency_mask: u64,
}

fn execute_programs(mut programs: Vec<VecDeque<Step<'_>>>) {
    let world_size = programs.len();
    // The mean of integer values detects a wrong `Stage`, which would divide twice or not at all.
    let reduction = Reduction { dtype: DType::F32, op: Op::Mean, rank_count: world_size as u32 };
    let mut pending_sends: Vec<Vec<PendingSend>> = (0..world_size).map(|_| Vec::new()).collect();
    let mut dependency_masks: Vec<u64> = (0..world_size).map(|rank| 1 << rank).collect();
    while programs.iter().any(|program| !program.is_empty()) {
        let mut has_progressed = false;
        for rank in 0..world_size {
            while let Some(step) = programs[rank].front() {
                if let Step::Receive(_, target) | Step::Reduce(target, ..) | Step::Copy(target, _) = step
                    && pending_sends[rank].iter().any(|send| send.data.has_overlap(target.as_source()))
                {
                    break;
                }
                match *step {
                    Step::Send(peer_rank, data) => pending_sends[rank].push(PendingSend {
                        peer_rank,
                        data,
                        dependency_mask: dependency_masks[rank],
                    }),
                    Step::Receive(peer_rank, target) => {
                        let Some(index) =
                            pending_sends[peer_rank].iter().position(|send| send.peer_rank == rank)
                        else {
                            break;
                        };
                        let send = pending_sends[peer_rank].remove(index);
                        assert_eq!(
                            send.data.len(),
                            target.len(),
                            "length mismatch from rank {peer_rank} to rank {rank}"
                        );
                        target.copy_from(send.data);
                        dependency_masks[rank] |= send.dependency_mask;
                    }
                    Step::Reduce(target, ref sources, stage) => {
                        reduction.reduce_sources(target, sources, stage)
                    }
                    Step::Copy(target, source) => target.copy_from(source),
                }
                programs[rank].pop_front();
                has_progressed = true;
            }
        }
        assert!(has_progressed, "deadlock: a receive has no send");
    }
    assert!(pending_sends.iter().all(Vec::is_empty), "a send has no receive");
    assert!(
        dependency_masks.iter().all(|mask| mask.count_ones() as usize == world_size),
        "a signature was not compared"
    );
}

#[derive(Debug, Clone)]
struct TestCase {
    ring: Vec<usize>,
    scratch_bytes: usize,
    counts: Vec<usize>,
    root: usize,
}

fn generate_cases() -> impl Strategy<Value = TestCase> {
    (2..=64usize, prop_oneof![0..=1usize, 0..=20usize, 0..=400usize]).prop_flat_map(
        |(world_size, max_count)| {
            let max_count = max_count.min(2000 / world_size);
            let counts = prop_oneof![
                Just(vec![max_count; world_size]),
                prop::collection::vec(0..=max_count, world_size),
                (0..world_size).prop_map(move |owner| (0..world_size)
                    .map(|rank| if rank == owner { max_count * world_size } else { 0 })
                    .collect()),
            ];
            (Just((0..world_size).collect::<Vec<_>>()).prop_shuffle(), 0..4usize, counts, 0..world_size)
                .prop_map(move |(ring, scratch_shift, counts, root)| TestCase {
                    ring,
                    scratch_bytes: (16 * world_size).next_multiple_of(128) << scratch_shift,
                    counts,
                    root,
                })
        },
    )
}

fn make_input_value(rank: usize, index: usize) -> f32 {
    ((rank * 131 + index * 7) % 1009) as f32
}

impl TestCase {
    fn get_world_size(&self) -> usize {
        self.ring.len()
    }

    fn get_blocks(&self) -> Blocks<'static> {
        Blocks::from_counts(&self.counts, 4)
    }

    fn get_total_count(&self) -> usize {
        self.counts.iter().sum()
    }

    fn get_element_indices(&self, rank: usize) -> std::ops::Range<usize> {
        let block = self.get_blocks().get_range(rank);
        block.start / 4..block.end / 4
    }

    fn compute_mean(&self, index: usize) -> f32 {
        (0..self.get_world_size()).map(|rank| make_input_value(rank, index)).sum::<f32>()
            / self.get_world_size() as f32
    }

    /// Asserts that `schedule` turns `make_initial_output(rank)` into `make_expected_output(rank)`.
    fn assert_schedule_output(
        &self,
        input_count: usize,
        make_initial_output: impl Fn(usize) -> Vec<f32>,
        make_expected_output: impl Fn(usize) -> Vec<f32>,
        schedule: impl for<'a> Fn(&mut ScheduleContext<'a, '_>, Source<'a>, Target<'a>) -> Result<()>,
    ) {
        let make_input =
            |rank| (0..input_count).map(|index| make_input_value(rank, index)).collect::<Vec<_>>();
        let mut memory: Vec<_> = (0..self.get_world_size())
            .map(|rank| (make_input(rank), make_initial_output(rank), vec![0; self.scratch_bytes]))
            .collect();
        let programs = memory.iter_mut().enumerate().map(|(rank, (input, output, scratch))| {
            let mut steps = VecDeque::new();
            let ring_index = self.ring.iter().position(|&ring_rank| ring_rank == rank).unwrap();
            let mut context = ScheduleContext {
                ring: &self.ring,
                ring_index,
                scratch: scratch.as_mut_slice().into(),
                executor: &mut steps,
            };
            let (input, output) =
                (bytemuck::cast_slice::<_, u8>(input), bytemuck::cast_slice_mut::<_, u8>(output));
            schedule(&mut context, input.into(), output.into()).unwrap();
            steps
        });
        execute_programs(programs.collect());
        for (rank, (_, output, _)) in memory.iter().enumerate() {
            assert_eq!(*output, make_expected_output(rank), "rank {rank}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn all_reduce_matches_serial_mean(test_case in generate_cases(), in_place: bool) {
        let total_count = test_case.get_total_count();
        let means: Vec<_> = (0..total_count).map(|index| test_case.compute_mean(index)).collect();
        for algorithm in 0..3 {
            let make_initial_output = |rank| (0..total_count).map(|index| if in_place { make_input_value(rank, index) } else { -1.0 }).collect();
            test_case.assert_schedule_output(total_count, make_initial_output, |_| means.clone(), |context, input, output| {
                let input = if in_place { output.as_source() } else { input };
                match algorithm {
                    0 => ring::run_all_reduce(context, input, output),
                    1 => direct::run_all_reduce(context, input, output),
                    _ => log::run_reduce(context, input, 0..input.len(), output),
                }
            });
        }
    }

    #[test]
    fn reduce_scatter_and_reduce_match_serial_mean(test_case in generate_cases()) {
        let blocks = test_case.get_blocks();
        for algorithm in 0..3 {
            let make_expected_output = |rank| test_case.get_element_indices(rank).map(|index| test_case.compute_mean(index)).collect();
            test_case.assert_schedule_output(test_case.get_total_count(), |rank| vec![-1.0; test_case.counts[rank]], make_expected_output, |context, input, output| match algorithm {
                0 => ring::run_reduce_scatter(context, &blocks, input, output),
                1 => direct::run_reduce_scatter(context, &blocks, input, output),
                _ => log::run_reduce(context, input, blocks.get_range(context.get_rank()), output),
            });
        }
    }

    #[test]
    fn all_gather_and_broadcast_copy_every_block(test_case in generate_cases()) {
        let blocks = test_case.get_blocks();
        let owners: Vec<_> = (0..test_case.get_world_size()).flat_map(|rank| vec![rank; test_case.counts[rank]]).collect();
        let make_output = |known_rank: Option<usize>| {
            let make_element = |(index, &owner)| if known_rank.is_none_or(|rank| rank == owner) { make_input_value(owner, index) } else { -1.0 };
            owners.iter().enumerate().map(make_element).collect()
        };
        for schedule in [ring::run_all_gather, direct::run_all_gather, log::run_all_gather] {
            test_case.assert_schedule_output(0, |rank| make_output(Some(rank)), |_| make_output(None), |context, _, output| schedule(context, &blocks, output));
        }
    }

    #[test]
    fn gather_and_scatter_transfer_blocks_of_root(test_case in generate_cases()) {
        let (blocks, root) = (test_case.get_blocks(), test_case.root);
        let keep_if_root = |rank, values: Vec<f32>| if rank == root { values } else { Vec::new() };
        let make_gathered = || (0..test_case.get_world_size()).flat_map(|rank| (0..test_case.counts[rank]).map(move |index| make_input_value(rank, index))).collect();
        test_case.assert_schedule_output(test_case.get_total_count(), |rank| keep_if_root(rank, vec![-1.0; test_case.get_total_count()]), |rank| keep_if_root(rank, make_gathered()), |context, input, output| {
            direct::run_gather(context, root, &blocks, input.slice_range(0..blocks.get_range(context.get_rank()).len()), output)
        });
        let make_scattered = |rank| test_case.get_element_indices(rank).map(|index| make_input_value(root, index)).collect();
        test_case.assert_schedule_output(test_case.get_total_count(), |rank| vec![-1.0; test_case.counts[rank]], make_scattered, |context, input, output| {
            direct::run_scatter(context, root, &blocks, input, output)
        });
    }

    #[test]
    fn all_to_all_transposes_blocks(test_case in generate_cases()) {
        // Every rank sends `counts[r]` elements to rank r.
        let make_expected_output = |rank| (0..test_case.get_world_size()).flat_map(|peer_rank| test_case.get_element_indices(rank).map(move |index| make_input_value(peer_rank, index))).collect();
        test_case.assert_schedule_output(test_case.get_total_count(), |rank| vec![-1.0; test_case.counts[rank] * test_case.get_world_size()], make_expected_output, |context, input, output| {
            let receive_blocks = Blocks::Uniform { block_bytes: 4 * test_case.counts[context.get_rank()], total_bytes: output.len() };
            direct::run_all_to_all(context, (input, &test_case.get_blocks()), (output, &receive_blocks))
        });
    }
}
