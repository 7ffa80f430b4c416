//! Values that NCCL's kernels would reduce differently from the host.

use anyhow::{Result, ensure};
use ringleader::{Call, DType, Op};
use ringleader_tests::conformance::{BufferMemory, UnalignedHostMemory};

use super::{GpuMemory, add_gpu_tests, join_with_gpu, run_on_both_backends};
use crate::TestRegistry;

pub fn register_tests(tests: &mut TestRegistry) {
    add_gpu_tests(tests, "nan_and_infinity_propagate", |gpus| {
        run_on_both_backends(gpus, run_non_finite_reductions)
    });
}

fn run_non_finite_reductions() -> Result<()> {
    let (comm, _, stream) = join_with_gpu()?;
    let memory = GpuMemory(&comm, stream);
    // The bits of 1 and of a NaN.
    let types = [
        (DType::F64, 1f64.to_bits(), f64::NAN.to_bits()),
        (DType::F32, 0x3f80_0000, 0x7fc0_0000),
        (DType::F16, 0x3c00, 0x7e00),
        (DType::Bf16, 0x3f80, 0x7fc0),
        (DType::F8E4M3, 0x38, 0x7f),
        (DType::F8E5M2, 0x3c, 0x7e),
    ];
    for (dtype, one, nan) in types {
        let [one, nan] = [one, nan].map(|bits| bits.to_le_bytes()[..dtype.size()].to_vec());
        let input = if comm.rank() == 0 { [&*one, &nan] } else { [&*nan, &one] }.concat();
        for op in [Op::Min, Op::Max] {
            check_matches_host(&memory, dtype, op, &input)?;
        }
    }
    // The largest finite value, whose sum overflows, and infinity.
    check_matches_host(&memory, DType::F8E5M2, Op::Sum, &[0x7b, 0x7c])?;
    Ok(comm.close()?)
}

/// Checks that each reducing call gives the same bits on the GPU as on the host. `input` has 2 elements.
fn check_matches_host(memory: &GpuMemory<'_>, dtype: DType, op: Op, input: &[u8]) -> Result<()> {
    let comm = memory.0;
    for name in ["all_reduce", "reduce", "reduce_scatter"] {
        let run_call = |memory: &dyn BufferMemory| {
            let mut output =
                input[..if name == "reduce_scatter" { dtype.size() } else { input.len() }].to_vec();
            memory.with_buffers(dtype, input, &mut output, &mut |input, output| match name {
                "all_reduce" => comm.all_reduce(output, op),
                "reduce" => comm.run(Call::reduce(output, op, 0)),
                _ => comm.run(Call::reduce_scatter(input, output, op)),
            })?;
            anyhow::Ok(output)
        };
        let (actual, expected) = (run_call(memory)?, run_call(&UnalignedHostMemory)?);
        ensure!(actual == expected, "{name} {op} of {dtype}: got {actual:x?}, expected {expected:x?}");
    }
    Ok(())
}
