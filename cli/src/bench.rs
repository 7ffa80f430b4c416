//! `ringleader bench`: measures the latency and bandwidth of collectives, and verifies their results.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use ringleader::{Communicator, Compression, DType, WorldSize};
use serde::Serialize;
use strum::VariantNames;

use crate::flags::SettingFlags;
use crate::output::print_line;
use crate::workload::{Operation, Workload};
use crate::{launch, timing};

#[derive(clap::Args)]
pub struct Args {
    /// Start this many ranks on this host. Without it, this process is one rank of a job.
    #[arg(short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    ranks: Option<u32>,
    /// The operations to measure, or `all`.
    #[arg(long, value_delimiter = ',', default_value = "all_reduce", value_parser = parse_operations)]
    op: Vec<&'static [Operation]>,
    /// The element types.
    #[arg(long, value_delimiter = ',', default_value = "f32", value_parser = parse_variant_name::<DType>)]
    dtype: Vec<DType>,
    /// The sizes in bytes of the larger of the input and output buffers. K, M and G are powers of 1024.
    #[arg(long, value_delimiter = ',', default_value = "8,64,512,8K,32K,256K,1M,4M,16M,64M", value_parser = parse_size)]
    sizes: Vec<usize>,
    /// The approximate measurement time for each size.
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = ringleader::parse_duration)]
    time: Duration,
    /// The device on which to allocate the buffers.
    #[arg(long, value_enum, default_value = "cpu", ignore_case = true)]
    device: Device,
    /// Compress f32 all_reduce traffic between hosts to this lossy format.
    #[arg(long, value_name = "bf16|int8", value_parser = parse_variant_name::<Compression>)]
    compress: Option<Compression>,
    /// Print each result row as a JSON object instead of a table.
    #[arg(long)]
    json: bool,
    /// Set on the rank processes that `-n` spawns, so that they do not launch ranks themselves.
    #[arg(long, hide = true)]
    launched: bool,
    #[command(flatten)]
    flags: SettingFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    Cpu,
    Cuda,
}

fn parse_operations(text: &str) -> Result<&'static [Operation], String> {
    let (operations, name) =
        (Operation::value_variants(), text.trim().to_lowercase().replace(['-', '_'], ""));
    let matched = operations
        .iter()
        .find(|operation| operation.to_string().replace('_', "") == name)
        .map(std::slice::from_ref);
    let list_names = || operations.iter().map(Operation::to_string).collect::<Vec<_>>().join(", ");
    matched
        .or((name == "all").then_some(operations))
        .ok_or_else(|| format!("expected `all` or one of {}, got {text:?}", list_names()))
}

fn parse_variant_name<T: std::str::FromStr + VariantNames>(text: &str) -> Result<T, String> {
    text.trim().parse().map_err(|_| format!("expected one of {}, got {text:?}", T::VARIANTS.join(", ")))
}

fn parse_size(text: &str) -> Result<usize, ringleader::ParseError> {
    ringleader::parse_size(text.trim())
}

/// One benchmark result. The field names are the `--json` keys. Bandwidths are in GB/s, as in nccl-tests.
#[derive(Serialize)]
struct ResultRow {
    op: String,
    dtype: String,
    bytes: usize,
    world: usize,
    time_us: f64,
    algbw_gbps: f64,
    busbw_gbps: f64,
    wrong: u64,
    links: Vec<String>,
}

/// `command_line` is this process's full command line, which `-n` re-executes for each rank.
pub fn main(args: &Args, mut command_line: Vec<OsString>) -> Result<u8> {
    let config = args.flags.build_config()?;
    let is_cpu_all_reduce = args.op == [[Operation::AllReduce]] && args.device == Device::Cpu;
    ensure!(
        args.compress.is_none() || is_cpu_all_reduce,
        "--compress requires --op all_reduce and --device cpu"
    );
    if let Some(ranks) = args.ranks.filter(|_| !args.launched) {
        command_line.push("--launched".into());
        let (ranks, flags) =
            (launch::RankCount::Explicit(WorldSize::Fixed(ranks)), SettingFlags(args.flags.0.clone()));
        return launch::main(launch::Args {
            ranks,
            nodes: None,
            raw_output: true,
            max_restarts: 0,
            grace_period: None,
            http: None,
            flags,
            program: command_line,
        });
    }
    let comm = config.join()?;
    let prints_table = comm.rank() == 0 && !args.json;
    if prints_table {
        print_line(format_args!("# {} ranks on {} host(s)", comm.size(), comm.capabilities().hosts))?;
        print_line(format_args!(
            "# {:>16} {:>7} {:>12} {:>12} {:>12} {:>12} {:>7}",
            "op", "type", "size (B)", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "#wrong"
        ))?;
    }
    let mut mismatch_count = 0;
    for &operation in args.op.iter().copied().flatten() {
        let ignores_size = operation == Operation::Barrier;
        let cases = args.dtype.iter().flat_map(|&dtype| args.sizes.iter().map(move |&bytes| (dtype, bytes)));
        for (dtype, bytes) in cases.take(if ignores_size { 1 } else { usize::MAX }) {
            let row = measure_operation(&comm, operation, dtype, bytes, args)?;
            mismatch_count += row.wrong;
            if prints_table {
                let ResultRow { op, dtype, bytes, time_us, algbw_gbps, busbw_gbps, wrong, .. } = row;
                print_line(format_args!(
                    "{op:>18} {dtype:>7} {bytes:>12} {time_us:>12.2} {algbw_gbps:>12.2} {busbw_gbps:>12.2} {wrong:>7}"
                ))?;
            } else if comm.rank() == 0 {
                print_line(serde_json::to_string(&row)?)?;
            }
        }
    }
    comm.close()?;
    ensure!(mismatch_count == 0, "{mismatch_count} result elements differ from their expected values");
    Ok(0)
}

fn measure_operation(
    comm: &Communicator,
    operation: Operation,
    dtype: DType,
    bytes: usize,
    args: &Args,
) -> Result<ResultRow> {
    let mut workload = Workload::new(operation, dtype, bytes, comm)?.with_compression(args.compress);
    if args.device == Device::Cuda {
        workload = workload.with_device_buffers(comm)?;
    }
    let (seconds, mismatch_count) =
        timing::measure_workload(comm, &mut workload, operation.has_root(), args.time)?;

    let status = comm.status();
    let algbw_gbps = workload.get_byte_count() as f64 / seconds / 1e9;
    Ok(ResultRow {
        op: operation.to_string(),
        dtype: dtype.to_string(),
        bytes: workload.get_byte_count(),
        world: comm.size(),
        time_us: seconds * 1e6,
        algbw_gbps,
        busbw_gbps: algbw_gbps * operation.get_bus_bandwidth_factor(comm.size()),
        wrong: mismatch_count,
        links: status
            .links
            .iter()
            .map(ToString::to_string)
            .chain(status.uses_nccl.then(|| "nccl".into()))
            .collect(),
    })
}
