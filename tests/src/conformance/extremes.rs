//! Checks reductions of each dtype's extreme values: integer limits, NaN, infinities and negative zero.

use ringleader::{Communicator, DType, Op, Result};
use strum::VariantArray;

use super::BufferMemory;
use super::reference::{make_integer, push_float_reduction, push_integer_reduction};

const FLOAT_VALUES: [f64; 6] = [f64::NAN, -f64::NAN, -0.0, 1.0, f64::INFINITY, f64::NEG_INFINITY];

/// Left-aligned bit patterns of the signed minimum, the signed maximum and the unsigned maximum.
const INTEGER_LIMITS: [u64; 3] = [1 << 63, u64::MAX >> 1, u64::MAX];

/// Returns the elements that result from reducing `ranks`. They cover each pair of `values` with each rank
/// as the one that holds the first value, while all other ranks hold the second.
fn reduce_value_pairs<T: Copy>(
    values: &[T],
    world_size: usize,
    ranks: &[usize],
    push_reduction: impl Fn(&mut Vec<u8>, Vec<T>),
) -> Vec<u8> {
    let mut bytes = Vec::new();
    for selected_rank in 0..world_size {
        for (first, second) in values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))) {
            let operands = ranks.iter().map(|&rank| if rank == selected_rank { first } else { second });
            push_reduction(&mut bytes, operands.collect());
        }
    }
    bytes
}

fn reduce_extreme_values(dtype: DType, op: Op, world_size: usize, ranks: &[usize]) -> Vec<u8> {
    if dtype.is_float() {
        // `F8E4M3` has no infinities. A single rank may either copy or canonicalize a negative NaN.
        let end = FLOAT_VALUES.len() - if dtype == DType::F8E4M3 { 2 } else { 0 };
        let values = &FLOAT_VALUES[usize::from(world_size == 1) * 2..end];
        reduce_value_pairs(values, world_size, ranks, |bytes, operands| {
            push_float_reduction(bytes, dtype, op, operands.into_iter())
        })
    } else {
        let values = [&[0, 1][..], &INTEGER_LIMITS.map(|bits| make_integer(dtype, bits))].concat();
        reduce_value_pairs(&values, world_size, ranks, |bytes, operands| {
            push_integer_reduction(bytes, dtype, op, operands.into_iter())
        })
    }
}

/// Checks all-reduce, reduce and reduce-scatter for every dtype and op. A NaN result must be the canonical
/// NaN, because all ranks must get the same bits.
pub fn check_extreme_values(comm: &Communicator, memory: &dyn BufferMemory) -> Result<()> {
    let (rank, world_size) = (comm.rank(), comm.size());
    let all_ranks = Vec::from_iter(0..world_size);
    for &dtype in DType::VARIANTS {
        for &op in Op::VARIANTS.iter().filter(|&&op| dtype.supports(op)) {
            let [input, expected] =
                [&[rank], &all_ranks[..]].map(|ranks| reduce_extreme_values(dtype, op, world_size, ranks));
            let assert_output = |name: &str, actual: &[u8], expected: &[u8]| {
                assert!(
                    actual == expected,
                    "{name} {op} of {dtype}: got {actual:x?}, expected {expected:x?}"
                );
            };

            let mut output = input.clone();
            memory.with_buffers(dtype, &[], &mut output, &mut |_, buffer| comm.all_reduce(buffer, op))?;
            assert_output("all_reduce", &output, &expected);

            let mut output = input.clone();
            memory.with_buffers(dtype, &[], &mut output, &mut |_, buffer| comm.reduce(buffer, op, 0))?;
            assert_output("reduce", &output, if rank == 0 { &expected } else { &input });

            let mut block = vec![0x55; input.len() / world_size];
            memory.with_buffers(dtype, &input, &mut block, &mut |input, output| {
                comm.reduce_scatter(input, output, op)
            })?;
            assert_output("reduce_scatter", &block, &expected[rank * block.len()..][..block.len()]);
        }
    }
    Ok(())
}
