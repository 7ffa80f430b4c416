//! Correctness tests of the collectives on every link type and host layout.

use anyhow::{Result, ensure};
use ringleader::{
    Backend, BufferMut, Call, Communicator, Config, DType, LinkKind, Op, Operation, Task, bf16, f16,
};
use ringleader_tests::conformance::{self, CollectiveCase, UnalignedHostMemory};
use ringleader_tests::{Cluster, assert_all_succeed, get_rank_arguments};

use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    let single_host_layouts: [&[usize]; 5] = [&[1], &[2], &[3], &[5], &[8]];
    let multi_host_layouts: [&[usize]; 6] = [&[1, 1], &[1; 3], &[1; 5], &[1; 8], &[2, 2], &[3, 1, 2]];
    tests.add_layout_tests(
        "buffers_larger_than_cache_are_transferred",
        &[&[2], &[3]],
        buffers_larger_than_cache_are_transferred,
    );
    tests.add_layout_tests(
        "collectives_compute_every_element",
        &[&single_host_layouts[..], &multi_host_layouts].concat(),
        collectives_compute_every_element,
    );
    tests.add_layout_tests(
        "conformance",
        &[&[1], &[2], &[5], &[1, 1], &[1; 3], &[3, 1, 2], &[2, 2]],
        conformance_suite_passes,
    );
    tests.add_layout_tests("bf16_is_rounded_once", &[&[16], &[1; 16]], bf16_is_rounded_once);
    tests.add_layout_tests(
        "f16_partial_sums_do_not_overflow",
        &[&[4], &[2, 2]],
        f16_partial_sums_do_not_overflow,
    );
    tests.add_layout_tests("memory_overhead_is_bounded_at_64_mib", &[&[8], &[1; 8], &[4, 4]], |layout| {
        assert_memory_overhead_is_bounded(layout, 64)
    });
    add_tests!(tests: conformance_passes_on_intra_host_quic, conformance_passes_on_custom_backend,
        conformance_passes_with_packet_loss, results_are_bit_identical_across_ranks_and_runs,
        reproducible_mode_ignores_size_offset_link_and_placement,
        two_ranks_share_one_process_and_tokio_runtime);
    tests.add_slow_test("memory_overhead_is_bounded_at_640_mib::8", || {
        assert_memory_overhead_is_bounded(&[8], 640)
    });
    tests.add_slow_test("memory_overhead_is_bounded_at_640_mib::4+4", || {
        assert_memory_overhead_is_bounded(&[4, 4], 640)
    });
    tests.add_slow_test("buffers_over_4_gib_are_transferred::2", || buffers_over_4_gib_are_transferred(&[2]));
    tests.add_slow_test("buffers_over_4_gib_are_transferred::1+1", || {
        buffers_over_4_gib_are_transferred(&[1, 1])
    });
}

/// Asserts that `comm` used shared memory iff its host has several ranks, and QUIC iff the job spans hosts.
fn assert_links(comm: &Communicator, layout: &[usize]) {
    let shares_host = layout[Cluster::assign_hosts(layout)[comm.rank()]] > 1;
    let expected =
        [shares_host.then_some(LinkKind::SharedMemory), (layout.len() > 1).then_some(LinkKind::Quic)];
    assert_eq!(comm.status().links, expected.into_iter().flatten().collect::<Vec<_>>());
}

fn collectives_compute_every_element(layout: &[usize]) -> Result<()> {
    let cluster = Cluster::new(layout.len())?;
    assert_all_succeed(cluster.spawn_job(layout, layout, || {
        let comm = ringleader::join()?;
        let world_size = comm.size();
        for (seed, count) in (0..).zip([0, 1, world_size - 1, world_size + 1, 10_007, 16 << 20]) {
            let case =
                CollectiveCase { comm: &comm, memory: &UnalignedHostMemory, dtype: DType::F32, count, seed };
            case.check_all_reduce(Op::Sum)?;
            case.check_broadcast()?;
            let block_case = CollectiveCase { count: count.min((16 << 20) / world_size), ..case };
            block_case.check_all_gather()?;
            block_case.check_reduce_scatter(Op::Sum)?;
            comm.barrier()?;
        }
        assert_links(&comm, &get_rank_arguments::<Vec<_>>());
        Ok(())
    })?)?;
    for host in cluster.network.iter().flat_map(|network| &network.hosts) {
        ensure!(host.get_bytes_sent() > 64 << 20, "expected each host to send more than 64 MiB");
    }
    Ok(())
}

/// Covers outputs written with non-temporal stores over many rounds, with a partial last round.
fn buffers_larger_than_cache_are_transferred(layout: &[usize]) -> Result<()> {
    let cluster = Cluster::new(1)?;
    assert_all_succeed(cluster.spawn_job(layout, (), || {
        let comm = ringleader::join()?;
        let count = (6 << 20) / comm.size() + 1009;
        Ok(CollectiveCase { comm: &comm, memory: &UnalignedHostMemory, dtype: DType::F32, count, seed: 1 }
            .check_data_movement()?)
    })?)
    .map(drop)
}

fn run_conformance_suite() -> Result<()> {
    let comm = ringleader::join()?;
    conformance::check_all_operations(&comm)?;
    assert_links(&comm, &get_rank_arguments::<Vec<_>>());
    Ok(comm.close()?)
}

fn conformance_suite_passes(layout: &[usize]) -> Result<()> {
    assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, layout, run_conformance_suite)?)
        .map(drop)
}

fn conformance_passes_on_intra_host_quic() -> Result<()> {
    assert_all_succeed(Cluster::new(1)?.with_env("RINGLEADER_LINK", "quic").spawn_job(
        &[4],
        [1; 4],
        run_conformance_suite,
    )?)
    .map(drop)
}

fn conformance_passes_with_packet_loss() -> Result<()> {
    let cluster = Cluster::new(2)?;
    (0..2).try_for_each(|host| {
        cluster.get_host(host).drop_incoming_packets("meta l4proto udp numgen random mod 100 0")
    })?;
    assert_all_succeed(cluster.spawn_job(&[2, 1], [2, 1], run_conformance_suite)?).map(drop)
}

/// Implements broadcast with all-gather, and delegates all other operations to the native backend.
struct AllGatherBroadcastBackend {
    world_size: usize,
}

impl Backend for AllGatherBroadcastBackend {
    fn run(&mut self, task: &mut Task<'_, '_>) -> ringleader::Result<()> {
        let (Operation::Broadcast, Some(root)) = (task.operation(), task.root()) else {
            return task.run_native();
        };
        let (input, dtype) = (task.input().to_bytes(), task.input().dtype());
        let mut gathered = vec![0u8; input.len() * self.world_size];
        task.run_part(Call::all_gather(&input, &mut gathered))?;
        println!("all-gather-broadcast");
        task.output().copy_from(
            BufferMut::from_bytes(&mut gathered[root * input.len()..][..input.len()], dtype)?.as_buffer(),
        )
    }
}

fn conformance_passes_on_custom_backend() -> Result<()> {
    let outputs = assert_all_succeed(Cluster::new(1)?.spawn_job(&[3], (), || {
        let comm = Config::from_env()?
            .plug_in("all-gather-broadcast", |comm| {
                Ok(Box::new(AllGatherBroadcastBackend { world_size: comm.size() }))
            })
            .join()?;
        assert_eq!(comm.capabilities().backend, "all-gather-broadcast");
        Ok(conformance::check_all_operations(&comm)?)
    })?)?;
    ensure!(outputs.iter().all(|output| output.contains("all-gather-broadcast")));
    Ok(())
}

fn bf16_is_rounded_once(layout: &[usize]) -> Result<()> {
    assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, (), || {
        let comm = ringleader::join()?;
        // Element i is 256 on rank i % 16 and 1 on the other ranks.
        for count in [16, 4001, 1_100_000] {
            let make_element =
                |index: usize| bf16::from_f32(if index % 16 == comm.rank() { 256.0 } else { 1.0 });
            let mut values: Vec<_> = (0..count).map(make_element).collect();
            comm.all_reduce(&mut values, Op::Sum)?;
            assert!(values.iter().all(|sum| sum.to_f32() == 272.0));
        }
        Ok(())
    })?)
    .map(drop)
}

fn f16_partial_sums_do_not_overflow(layout: &[usize]) -> Result<()> {
    assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, (), || {
        let comm = ringleader::join()?;
        for count in [1, 1_500_000] {
            let (mut means, mut sums) =
                (vec![f16::MAX; count], vec![[f16::MAX, -f16::MAX][comm.rank() % 2]; count]);
            comm.all_reduce(&mut means, Op::Mean)?;
            comm.all_reduce(&mut sums, Op::Sum)?;
            assert!(means.iter().all(|&mean| mean == f16::MAX) && sums.iter().all(|&sum| sum == f16::ZERO));
        }
        Ok(())
    })?)
    .map(drop)
}

/// Prints the bits of sums that depend on the summation order, for the same values at several buffer sizes
/// and offsets. If the program argument is `true`, all sizes and offsets must give identical bits.
fn run_order_sensitive_sums() -> Result<()> {
    let comm = ringleader::join()?;
    let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
    let values: Vec<f32> = (0..101).map(|_| (rng.f32() - 0.5) * 10f32.powi(rng.i32(-3..4))).collect();
    let mut results = Vec::new();
    for (offset, count) in [(0, 101), (5, 3000), (77_777, 100_000), (600_003, 2_000_000)] {
        let mut buffer = vec![0.0f32; count];
        buffer[offset..][..101].copy_from_slice(&values);
        comm.all_reduce(&mut buffer, Op::Sum)?;
        results.push(buffer[offset..][..101].iter().map(|sum| sum.to_bits()).collect::<Vec<_>>());
    }
    ensure!(
        !get_rank_arguments::<bool>() || results.iter().all(|bits| *bits == results[0]),
        "the result bits depend on the buffer size or offset"
    );
    println!("{results:x?}");
    Ok(())
}

fn results_are_bit_identical_across_ranks_and_runs() -> Result<()> {
    for layout in [&[1; 5][..], &[3, 1, 2]] {
        let cluster = Cluster::new(layout.len())?;
        let outputs = [
            assert_all_succeed(cluster.spawn_job(layout, false, run_order_sensitive_sums)?)?,
            assert_all_succeed(cluster.spawn_job(layout, false, run_order_sensitive_sums)?)?,
        ]
        .concat();
        ensure!(
            outputs.iter().all(|output| output.lines().last() == outputs[0].lines().last()),
            "{layout:?}"
        );
    }
    Ok(())
}

fn reproducible_mode_ignores_size_offset_link_and_placement() -> Result<()> {
    // Reproducible mode is the default on a single host.
    let mut outputs =
        assert_all_succeed(Cluster::new(1)?.spawn_job(&[5], true, run_order_sensitive_sums)?)?;
    for layout in [&[1; 5][..], &[3, 2]] {
        outputs.extend(assert_all_succeed(
            Cluster::new(layout.len())?.with_env("RINGLEADER_REPRODUCIBLE", 1).spawn_job(
                layout,
                true,
                run_order_sensitive_sums,
            )?,
        )?);
    }
    ensure!(outputs.iter().all(|output| output.lines().last() == outputs[0].lines().last()));
    Ok(())
}

fn two_ranks_share_one_process_and_tokio_runtime() -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_WORLD_SIZE", 4);
    let run_two_ranks = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let join_task = tokio::task::spawn_blocking(ringleader::join);
            // This call blocks the runtime's only worker thread.
            let ranks = [ringleader::join()?, join_task.await??];
            let [first, second] =
                ranks.each_ref().map(|comm| comm.all_reduce_async(vec![1 << comm.rank()], Op::Sum));
            assert_eq!((first.await?, second.await?), (vec![15u8], vec![15u8]));
            Ok(())
        })
    };
    assert_all_succeed(
        [(); 2].map(|()| {
            cluster.spawn_command(0, ringleader_tests::make_rank_command(run_two_ranks, ())).unwrap()
        }),
    )
    .map(drop)
}

fn read_process_status_kib(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse().ok())
        .unwrap()
}

/// Checks the peak resident set size (`VmHWM`), which includes all pages shared with other ranks.
fn assert_memory_overhead_is_bounded(layout: &[usize], buffer_mib: usize) -> Result<()> {
    let outputs = assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, buffer_mib, || {
        let count = get_rank_arguments::<usize>() << 18;
        let (mut full_buffer, mut output, mut shard) =
            (vec![1.0f32; count], vec![1.0f32; count], vec![1.0f32; count / 8]);
        std::hint::black_box((&mut full_buffer, &mut output, &mut shard));
        let initial_rss_kib = read_process_status_kib("VmRSS:");
        let comm = ringleader::join()?;
        comm.all_reduce(&mut full_buffer, Op::Sum)?;
        comm.reduce_scatter(&full_buffer, &mut shard, Op::Sum)?;
        comm.all_gather(&shard, &mut full_buffer)?;
        comm.broadcast(&mut full_buffer, 3)?;
        comm.all_to_all(&full_buffer, &mut output)?;
        assert!(output.iter().all(|&value| value == 64.0));
        let extra_mib = (read_process_status_kib("VmHWM:") - initial_rss_kib) as f64 / 1024.0;
        println!("{extra_mib:.1} MiB");
        ensure!(extra_mib < 32.0);
        Ok(())
    })?)?;
    let max_extra_mib = outputs
        .iter()
        .filter_map(|output| output.lines().last()?.strip_suffix(" MiB")?.parse().ok())
        .fold(0.0, f64::max);
    println!("extra memory for {buffer_mib} MiB at {layout:?}: at most {max_extra_mib} MiB");
    Ok(())
}

fn buffers_over_4_gib_are_transferred(layout: &[usize]) -> Result<()> {
    assert_all_succeed(Cluster::new(layout.len())?.spawn_job(layout, (), || {
        let comm = ringleader::join()?;
        let make_byte =
            |rank: usize, index: usize| (index ^ index >> 13 ^ index >> 27) as u8 ^ (77 * rank) as u8;
        let mut bytes: Vec<u8> = (0..(1 << 32) + 4099).map(|index| make_byte(comm.rank(), index)).collect();
        let has_expected_bytes = |bytes: &[u8], get_expected_byte: &dyn Fn(usize) -> u8| {
            bytes.iter().enumerate().all(|(index, &byte)| byte == get_expected_byte(index))
        };
        let compute_sum = |index| make_byte(0, index).wrapping_add(make_byte(1, index));
        comm.all_reduce(&mut bytes, Op::Sum)?;
        assert!(has_expected_bytes(&bytes, &compute_sum));
        for is_broadcast in [true, false] {
            if comm.rank() == 0 {
                bytes.fill(0);
            }
            match (is_broadcast, comm.rank()) {
                (true, _) => comm.broadcast(&mut bytes, 1)?,
                (false, 0) => assert_eq!(comm.receive(&mut bytes, 1, 0)?.count, (1 << 32) + 4099),
                (false, _) => comm.send(&bytes, 0, 0)?,
            }
            assert!(has_expected_bytes(&bytes, &compute_sum));
        }
        Ok(())
    })?)
    .map(drop)
}
