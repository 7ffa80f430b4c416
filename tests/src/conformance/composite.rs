//! Checks composite calls: size-discovering, shaped, fused, batched and asynchronous calls.

use ringleader::{BufferMut, Call, Communicator, Op, Result};

fn make_input(rank: usize, count: usize) -> Vec<i64> {
    (0..count).map(|index| (1_000_000 * rank + index) as i64).collect()
}

fn compute_expected_sums(comm: &Communicator, count: usize) -> Vec<i64> {
    let world_size = comm.size();
    (0..count).map(|index| (1_000_000 * (0..world_size).sum::<usize>() + world_size * index) as i64).collect()
}

pub fn check_composite_calls(comm: &Communicator) -> Result<()> {
    check_size_discovery(comm)?;
    check_all_gather_along(comm)?;
    check_all_reduce_many(comm)?;
    check_batch(comm)?;
    check_async_handles(comm)
}

fn check_size_discovery(comm: &Communicator) -> Result<()> {
    let (rank, world_size, root) = (comm.rank(), comm.size(), comm.size() - 1);
    let counts: Vec<_> = (0..world_size).map(|rank| (rank + 1) % 3 * 7001).collect();
    let (local_input, gathered) = (
        make_input(rank, counts[rank]),
        (0..world_size).flat_map(|rank| make_input(rank, counts[rank])).collect::<Vec<_>>(),
    );
    assert!(comm.all_gather_uneven(&local_input)? == (gathered.clone(), counts.clone()));
    let root_data = if rank == root { gathered.clone() } else { Vec::new() };
    assert!(comm.gather_uneven(&local_input, root)? == (root_data.clone(), counts.clone()));
    assert!(comm.scatter_uneven(&root_data, if rank == root { &counts } else { &[] }, root)? == local_input);

    let mut broadcast_buffer = root_data;
    comm.broadcast_uneven(&mut broadcast_buffer, root)?;
    assert!(broadcast_buffer == gathered);
    // Every rank sends block `r` of `gathered` to rank `r`.
    assert!(
        comm.all_to_all_uneven(&gathered, &counts)?
            == (local_input.repeat(world_size), vec![local_input.len(); world_size])
    );
    Ok(())
}

fn check_all_gather_along(comm: &Communicator) -> Result<()> {
    for shape in [[2, 3, 5], [3, 0, 2], [301, 2, 257], [2, 1, 150_001]] {
        let count = shape.iter().product();
        for dim in 0..shape.len() {
            let mut output = vec![0; count * comm.size()];
            comm.all_gather_along(&make_input(comm.rank(), count), &shape, dim, &mut output)?;
            let row_length: usize = shape[dim..].iter().product();
            let get_expected = |index: usize| {
                (1_000_000 * (index / row_length % comm.size())
                    + index / (row_length * comm.size()) * row_length
                    + index % row_length) as i64
            };
            assert!(
                output.iter().enumerate().all(|(index, &value)| value == get_expected(index)),
                "{shape:?} along {dim}"
            );
        }
    }
    Ok(())
}

fn check_all_reduce_many(comm: &Communicator) -> Result<()> {
    let counts: Vec<_> = (0..400).map(|index| if index == 7 { 100_000 } else { index * 37 % 1000 }).collect();
    let mut integers: Vec<_> = counts.iter().map(|&count| make_input(comm.rank(), count)).collect();
    let mut floats = [[1.5f32; 3], [-2.0; 3]];
    let [first, last] = floats.each_mut().map(BufferMut::from);
    comm.all_reduce_many(
        [first].into_iter().chain(integers.iter_mut().map(BufferMut::from)).chain([last]),
        Op::Sum,
    )?;
    assert!(integers.iter().zip(counts).all(|(tensor, count)| *tensor == compute_expected_sums(comm, count)));
    assert_eq!(floats, [1.5, -2.0].map(|value| [value * comm.size() as f32; 3]));
    comm.all_reduce_many(Vec::<BufferMut>::new(), Op::Sum)
}

fn check_batch(comm: &Communicator) -> Result<()> {
    let (rank, world_size) = (comm.rank(), comm.size());
    let (next_rank, previous_rank) = ((rank + 1) % world_size, (rank + world_size - 1) % world_size);
    let (send_buffer, mut receive_buffer, mut reduce_buffer, mut broadcast_buffer) =
        (make_input(rank, 100_000), vec![0i64; 100_000], make_input(rank, 5), [rank as u8]);
    comm.batch([
        Call::send(&send_buffer, next_rank, 9),
        Call::all_reduce(&mut reduce_buffer, Op::Sum),
        Call::broadcast(&mut broadcast_buffer, world_size - 1),
        Call::receive(&mut receive_buffer, previous_rank, 9),
    ])?;
    assert!(
        (receive_buffer, reduce_buffer, broadcast_buffer)
            == (make_input(previous_rank, 100_000), compute_expected_sums(comm, 5), [world_size as u8 - 1])
    );
    Ok(())
}

fn check_async_handles(comm: &Communicator) -> Result<()> {
    let start_all_reduce = |count| comm.all_reduce_async(make_input(comm.rank(), count), Op::Sum);
    let (polled, waited, awaited) = (start_all_reduce(70_000), start_all_reduce(3), start_all_reduce(500));
    drop(start_all_reduce(11));
    std::mem::forget(start_all_reduce(12));
    // A blocking call completes after all asynchronous calls that were started before it.
    let mut blocking_buffer = make_input(comm.rank(), 13);
    comm.all_reduce(&mut blocking_buffer, Op::Sum)?;
    assert!(polled.is_done());
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert!(
        [polled.wait()?, waited.wait()?, runtime.block_on(awaited)?, blocking_buffer]
            == [70_000, 3, 500, 13].map(|count| compute_expected_sums(comm, count))
    );
    assert!(runtime.block_on(start_all_reduce(300_000))? == compute_expected_sums(comm, 300_000));

    // An asynchronous call must complete in the background, without further calls from this thread.
    let background_call = start_all_reduce(300_000);
    crate::wait_until("an asynchronous call", || background_call.is_done().then_some(())).unwrap();
    assert!(background_call.wait()? == compute_expected_sums(comm, 300_000));
    comm.wait_all()
}
