//! Checks point-to-point sends and receives.

use ringleader::{Communicator, Receipt, Result};

/// Empty, small, the eager limit, the eager limit plus one, and larger than every internal buffer.
const ELEMENT_COUNTS: [usize; 5] = [0, 3, 16_384, 16_385, 700_001];

fn make_payload(source_rank: usize, tag: u64, count: usize) -> Vec<u32> {
    (0..count).map(|index| (source_rank << 28) as u32 ^ (tag as u32) << 22 ^ index as u32).collect()
}

pub fn check_point_to_point(comm: &Communicator) -> Result<()> {
    let (rank, world_size) = (comm.rank(), comm.size());
    let (next_rank, previous_rank) = ((rank + 1) % world_size, (rank + world_size - 1) % world_size);

    for count in ELEMENT_COUNTS {
        let mut receive_buffer = vec![7; count + 2];
        let receipt = comm.send_receive(
            &make_payload(rank, 1, count),
            next_rank,
            &mut receive_buffer,
            previous_rank,
            1,
        )?;
        assert_eq!(receipt, Receipt { from: previous_rank, count });
        assert!(receive_buffer == [make_payload(previous_rank, 1, count), vec![7, 7]].concat());
    }

    // Each rank sends to all ranks before any rank receives, and then receives in reverse tag order.
    let iter_counts_and_tags = || ELEMENT_COUNTS.into_iter().zip(0..);
    let sends: Vec<_> = (0..world_size)
        .flat_map(|destination_rank| {
            iter_counts_and_tags().map(move |(count, tag)| {
                comm.send_async(make_payload(rank, tag, count), destination_rank, tag)
            })
        })
        .collect();
    comm.barrier()?;
    for (count, tag) in iter_counts_and_tags().collect::<Vec<_>>().into_iter().rev() {
        let mut senders = Vec::new();
        for _ in 0..world_size {
            let (payload, receipt) = comm.receive_vec::<u32>(None, tag)?;
            assert!(payload == make_payload(receipt.from, tag, count));
            senders.push(receipt.from);
        }
        senders.sort_unstable();
        assert!(senders.into_iter().eq(0..world_size));
    }
    sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
    comm.barrier()?;

    // Messages with one tag stay in order, also when they exceed the receiver's credits or differ in size.
    let get_count = |index: usize| if index % 50 == 49 { 40_000 } else { 1000 + index };
    let sends: Vec<_> = (0..200)
        .map(|index| comm.send_async(make_payload(rank, 2, get_count(index)), next_rank, 2))
        .collect();
    let receives: Vec<_> =
        (0..200).map(|_| comm.receive_async(Vec::<u32>::new(), previous_rank, 2)).collect();
    for (index, receive) in receives.into_iter().enumerate() {
        assert!(receive.wait()?.0 == make_payload(previous_rank, 2, get_count(index)));
    }
    drop(sends);
    comm.wait_all()?;

    // Small blocking sends complete before the matching receives are posted.
    (0..20).try_for_each(|tag| comm.send(&make_payload(rank, tag, 2000), next_rank, 100 + tag))?;
    comm.barrier()?;
    for tag in (0..20).rev() {
        assert!(
            comm.receive_vec::<u32>(previous_rank, 100 + tag)?.0 == make_payload(previous_rank, tag, 2000)
        );
    }
    comm.barrier()
}
