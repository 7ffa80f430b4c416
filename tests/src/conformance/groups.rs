//! Checks the rank order, naming and independence of groups.

use ringleader::{Communicator, DType, Op, Rank, Result};

use super::{CollectiveCase, UnalignedHostMemory};

/// All-gathers the global ranks of the members of `group`, and checks them against its `global_ranks`.
fn gather_global_ranks(comm: &Communicator, group: &Communicator) -> Result<Vec<usize>> {
    let mut ranks = vec![0u32; group.size()];
    group.all_gather(&[comm.rank() as u32], &mut ranks)?;
    assert!(ranks.iter().map(|&rank| Rank(rank)).eq(group.global_ranks().iter().copied()));
    assert_eq!(group.rank_of(Rank(comm.rank() as u32)), Some(group.rank()));
    Ok(ranks.into_iter().map(|rank| rank as usize).collect())
}

pub fn check_groups(comm: &Communicator) -> Result<()> {
    let (rank, world_size) = (comm.rank(), comm.size());

    // Rank 0 does not participate in creating this group.
    if rank > 0 {
        let reversed_group = comm.group("reversed", (1..world_size).rev())?.unwrap();
        assert!(gather_global_ranks(comm, &reversed_group)?.into_iter().eq((1..world_size).rev()));
        CollectiveCase {
            comm: &reversed_group,
            memory: &UnalignedHostMemory,
            dtype: DType::I32,
            count: 30_011,
            seed: 1,
        }
        .check_reductions(Op::Sum)?;
        assert!(comm.group("reversed", 1..world_size).is_err());
        assert_eq!(comm.groups(), ["world", "reversed"]);
        comm.find_group("reversed").unwrap().close()?;
        assert!(reversed_group.barrier().is_err());
    }
    assert!(comm.group("others", (0..world_size).filter(|&peer_rank| peer_rank != rank))?.is_none());
    assert_eq!(comm.groups(), ["world"]);

    let parity_group = comm.split("half", (rank != 1).then_some(rank as u64 % 2), -(rank as i64))?;
    assert_eq!(parity_group.is_none(), rank == 1);
    if let Some(parity_group) = parity_group {
        let expected = (0..world_size).rev().filter(|&peer_rank| peer_rank != 1 && peer_rank % 2 == rank % 2);
        assert!(gather_global_ranks(comm, &parity_group)?.into_iter().eq(expected));
        parity_group.close()?;
    }

    let tensor_size = if world_size % 2 == 0 { 2 } else { 1 };
    let grid = comm.grid(&[("data", world_size / tensor_size), ("pipeline", 1), ("tensor", tensor_size)])?;
    assert!(
        gather_global_ranks(comm, &grid["data"])?
            .into_iter()
            .eq((rank % tensor_size..world_size).step_by(tensor_size))
    );
    assert!(
        gather_global_ranks(comm, &grid["tensor"])?
            .into_iter()
            .eq(rank - rank % tensor_size..rank - rank % tensor_size + tensor_size)
    );
    assert_eq!(gather_global_ranks(comm, &grid["pipeline"])?, [rank]);
    ["data", "pipeline", "tensor"].iter().try_for_each(|axis| grid[axis].clone().close())?;

    check_group_independence(comm)
}

/// Checks that two groups make progress while a third has a large call that its last rank has not entered.
fn check_group_independence(comm: &Communicator) -> Result<()> {
    let [blocked_group, first_group, second_group] =
        ["blocked", "first", "second"].map(|name| comm.group(name, 0..comm.size()).unwrap().unwrap());
    let start_all_reduce = || blocked_group.all_reduce_async(vec![1u32; 3 << 20], Op::Sum);
    let pending_call = (comm.rank() + 1 < comm.size()).then(start_all_reduce);
    std::thread::scope(|scope| {
        for (seed, group) in [(1, &first_group), (2, &second_group)] {
            let make_case = move |count| CollectiveCase {
                comm: group,
                memory: &UnalignedHostMemory,
                dtype: DType::U16,
                count,
                seed,
            };
            scope.spawn(move || {
                (0..10).for_each(|iteration| make_case(iteration * 9001).check_all_reduce(Op::Sum).unwrap())
            });
        }
    });
    assert!(
        pending_call.unwrap_or_else(start_all_reduce).wait()?.iter().all(|&sum| sum as usize == comm.size())
    );
    [blocked_group, first_group, second_group].into_iter().try_for_each(Communicator::close)
}
